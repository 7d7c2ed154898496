"""Videos: stored without re-encoding, and read as bytes or, when asked for, as clips."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import BatchOptions, Column, Description, StoreOptions
from wdsgen.codecs.opaque import BytesCodec
from wdsgen.codecs.tags.strip import strip_video
from wdsgen.codecs.video import container
from wdsgen.codecs.video.facts import Video, VideoFacts, facts_in
from wdsgen.codecs.video.pages import PAGE_SIZE, Unread, checked, page_checksums
from wdsgen.codecs.video.scan import measure_video, scan_video
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes

SUFFIXES = ("mp4", "webm", "mov", "mkv")
VIDEO_KEYS = frozenset(f"{stem}{suffix}" for stem in ("", "video.") for suffix in SUFFIXES)
"""A video's batch key is its member's name, under which it comes as bytes."""
PAGES = "video.pages"
"""The member that describes a video, with a checksum for each page, so that a part can be checked alone."""
CLIP_KEYS = VIDEO_KEYS | {"image", PAGES}
"""The batch keys that a clip can be made from."""
UNCHECKED = "videos stored unchecked, for lack of PyAV"


def is_video_key(key: str) -> bool:
    return key in VIDEO_KEYS


class VideoCodec(BytesCodec):
    kind = "video"

    def batch_key(self, stem: str, suffix: str) -> str | None:
        name = f"{stem}.{suffix}".removeprefix(".")
        return name if name in VIDEO_KEYS else None

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        if not isinstance(value, bytes):
            value = super().encode(name, key, value, about, options)
        stripped = strip_video(value, about.notes) if options.strips_tags else value
        data = value if stripped is None else stripped
        if options.checks_videos and not container.has_av():
            about.notes.append(UNCHECKED)
        elif options.checks_videos:
            facts = scan_video(data, options.limits, about.notes).facts
            if stripped is None:
                raise WdsgenError(
                    "the video plays, but its container is too damaged to remove position and owner tags "
                    "from; repair it with `ffmpeg -i IN -c copy OUT`, or pass --keep-metadata"
                )
            about.image_size = facts.size
            about.columns.update(width=facts.size[0], height=facts.size[1], frames=facts.frames)
            about.columns.update(fps=facts.fps, duration=facts.duration)
            about.further_members[PAGES] = _describe(data, facts)
        return data

    def column(self, key: str, batch: BatchOptions) -> Column:
        return _FileColumn(key, batch)


class _FileColumn(Column):
    """The files' bytes, with None for a sample whose video has another container."""

    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        self.put(rows[0], None)
        return True


def _describe(data: AnyBytes, facts: VideoFacts) -> bytes:
    checksums = [f"{one:016x}" for one in page_checksums(data).tolist()]
    return json.dumps(facts._asdict() | {"page_size": PAGE_SIZE, "checksums": checksums}).encode()


def video_of(value: Any, pages: bytes | None = None) -> Video:
    """The video in a sample's member. `pages` is its `PAGES` member, without which it is measured now."""
    if pages is None:
        if not isinstance(value, AnyBytes):
            raise WdsgenError(f"a video must be its file's bytes, not {type(value).__name__}")
        return Video(value, measure_video(value))
    described = json.loads(pages)
    if isinstance(value, Unread):
        checksums = np.frombuffer(bytes.fromhex("".join(described["checksums"])), ">u8")
        value = checked(value, described["page_size"], checksums)
    return Video(value, facts_in(described))
