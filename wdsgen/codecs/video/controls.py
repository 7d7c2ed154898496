"""Control videos: aligned further fields that are videos, stored as NAME@aligned.mp4."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.base import Description, StoreOptions
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.image.further import aligned_name
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video import clips
from wdsgen.codecs.video.codec import CLIP_KEYS, PAGES, SUFFIXES, VideoCodec, is_video_key, scanned, video_of
from wdsgen.codecs.video.facts import Scan, Video
from wdsgen.codecs.video.pairing import Pairing, paired
from wdsgen.codecs.video.spans import FILM, Span, is_span_json, is_span_name
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

BESIDE_A_PICTURE = "it is a video, and its target is a picture. Give a picture for it"
_PAGES = "pages"


def control_of(key: str) -> str | None:
    """The NAME of a control video's batch key, or of its pages' key. None for any other key.

    As with a target video, the key is the member's name, so that samples may have different containers.
    """
    name, _, suffix = key.partition("@aligned.")
    return name if suffix in SUFFIXES or suffix in (_PAGES, "span") else None


def pages_key(key: str) -> str:
    """The batch key of the member that describes this target video or control video."""
    return aligned_name(name, _PAGES) if (name := control_of(key)) else PAGES


def is_pages(key: str) -> bool:
    return key == pages_key(key)


def is_control(key: str) -> bool:
    """Whether this is the batch key of a control video's file."""
    return control_of(key) is not None and not is_pages(key)


def holds_video(key: str) -> bool:
    return is_video_key(key) or is_control(key)


def clip_key(key: str) -> str:
    """The batch key that a field goes into when clips are decoded."""
    return "video" if key in CLIP_KEYS else control_of(key) or key


class ControlCodec(VideoCodec):
    """Checks and stores a control like a target video. Its pages also say how its frames pair up."""

    kind = "aligned"

    def batch_key(self, stem: str, suffix: str) -> str | None:
        name = f"{stem}.{suffix}"
        return name if control_of(name) else None

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> Any:
        if is_pages(key):
            return value
        own = Description(notes=about.notes, films=about.films, renamed=about.renamed)
        try:
            if about.image_size and not about.scan:
                raise WdsgenError(BESIDE_A_PICTURE)
            data = super().encode(name, key, value, own, options)
            if not own.scan:
                return data
            if not about.scan:
                raise WdsgenError("it is a video, and its sample has no target video. Give it one")
            if is_span_name(name):
                about.columns[FILM + key] = own.columns[FILM + key]
                return with_pairing(data, pairing_in(value))
            pairing = paired(about.scan(), own.scan())
            about.further_members[pages_key(key)] = with_pairing(own.further_members[PAGES], pairing)
        except WdsgenError as error:
            raise WdsgenError(f"{control_of(key)}: {error}") from None
        return data


class Control(NamedTuple):
    video: Video
    pairing: Pairing

    def read_clip(
        self,
        target: Size,
        shown: Sequence[float],
        size: Size,
        view: View,
        exact: bool,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """uint8 [3,T,H,W]: what goes with the frames at the times `shown` of a video of the size `target`."""
        # Taken for a video of its target's size, it gets exactly the same crop.
        video = self.video._replace(facts=self.video.facts._replace(size=target))
        return clips.read_frames(video, self.pairing.moments(shown), size, view, exact, out=out)


def control_in(
    value: Any, pages: bytes | None, target: Callable[[], Scan], limits: Limits, notes: list[str]
) -> Control:
    """The control in a sample's member. Unless a set has paired it, it is decoded whole and paired now."""
    if isinstance(value, Span) or is_span_json(value):
        return Control(video_of(value), pairing_in(value))
    if pages is not None:
        return Control(video_of(value, pages), pairing_in(pages))
    video, scan = scanned(value, limits, notes)
    return Control(video, paired(target(), scan))


def with_pairing(described: bytes, pairing: Pairing) -> bytes:
    """A control's pages or span, which are JSON, with its pairing."""
    return json.dumps(json.loads(described) | {"pairing": pairing}).encode()


def pairing_in(described: bytes) -> Pairing:
    try:
        return Pairing(*json.loads(described)["pairing"])
    except (ValueError, KeyError, TypeError):
        raise WdsgenError(
            "nothing pairs its frames with its target's. Give the whole control video"
        ) from None
