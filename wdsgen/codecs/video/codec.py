"""Videos: stored without re-encoding, and read as bytes or, when asked for, as clips."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import BatchOptions, Column, Description, StoreOptions
from wdsgen.codecs.limits import ANY_STORED, Limits
from wdsgen.codecs.opaque import BytesCodec
from wdsgen.codecs.tags.strip import strip_video
from wdsgen.codecs.tensor.npy import Buffer
from wdsgen.codecs.video import container
from wdsgen.codecs.video.facts import ROUNDING, Scan, Video, VideoFacts, facts_in, scan_of_frames
from wdsgen.codecs.video.films import Film, without_tags
from wdsgen.codecs.video.pages import PAGE_SIZE, Unread, checked, page_checksums
from wdsgen.codecs.video.remux import playable
from wdsgen.codecs.video.scan import measure_video, scan_video
from wdsgen.codecs.video.signatures import stored_suffix
from wdsgen.codecs.video.spans import (
    FILM,
    SPAN,
    Span,
    describe_span,
    film_of,
    is_span_json,
    is_span_name,
    read_span,
)
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes

SUFFIXES = ("mp4", "webm", "mov", "mkv")
VIDEO_KEYS = frozenset(f"{stem}{suffix}" for stem in ("", "video.") for suffix in SUFFIXES) | {SPAN}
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

    def decode(self, name: str, data: Buffer) -> Any:
        return data if isinstance(data, Span) else bytes(data)

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> Any:
        data: AnyBytes
        if is_span_name(name):
            data, facts = stored_span(key, value, about, options)
            _note(facts, about)
            about.scan = lambda: scanned(value, options.limits, [])[1]
            return data
        if not isinstance(value, AnyBytes):
            value = super().encode(name, key, value, about, options)
        if not (options.checks_videos and container.has_av()):
            if options.checks_videos:
                about.notes.append(UNCHECKED)
            return (strip_video(value, about.notes) if options.strips_tags else None) or value
        (data, facts), scan = scanned(value, options.limits, about.notes, is_stored=options.in_place)
        about.scan = lambda: scan
        if isinstance(value, Film):
            about.notes += value.take_notes()
        is_copy = value.is_remuxed if isinstance(value, Film) else data is not value
        if is_copy:
            about.renamed[name] = f"{name.removesuffix(name.rpartition('.')[2])}{stored_suffix(data)}"
        if options.strips_tags:
            data = without_tags(data, about.notes)
        _note(facts, about)
        about.further_members[PAGES] = _describe(data, facts)
        return data

    def column(self, key: str, batch: BatchOptions) -> Column:
        return _FileColumn(key, batch)


class _FileColumn(Column):
    """The files' bytes, with None for a sample whose video has another container."""

    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        self.put(rows[0], None)
        return True


def stored_span(key: str, span: Any, about: Description, options: StoreOptions) -> tuple[bytes, VideoFacts]:
    """A span's member and its facts. Its film is noted in `about`, to be stored with the record."""
    film, (_, facts) = film_of(span), read_span(span)
    if not options.stores_films:
        raise WdsgenError("it is a span of a video file, which only `convert` and a Writer can store")
    file = film.file(options.strips_tags)
    about.films.append(file)
    about.notes += film.take_notes()
    about.columns[FILM + key] = file.name
    return describe_span(file.name, facts), facts


def _note(facts: VideoFacts, about: Description) -> None:
    about.image_size = facts.size
    about.columns.update(width=facts.size[0], height=facts.size[1], frames=facts.frames)
    about.columns.update(fps=facts.fps, duration=facts.duration)


def _describe(data: AnyBytes, facts: VideoFacts) -> bytes:
    checksums = [f"{one:016x}" for one in page_checksums(data).tolist()]
    return json.dumps(facts._asdict() | {"page_size": PAGE_SIZE, "checksums": checksums}).encode()


def scanned(value: Any, limits: Limits, notes: list[str], is_stored: bool = False) -> tuple[Video, Scan]:
    """The video in a sample's member, checked by decoding its whole file. A `Film` is decoded only once.

    Args:
        is_stored: The file must stay as it is. Otherwise it is copied into a seekable container if need be.
    """
    if isinstance(value, Span) or is_span_json(value):
        (file, whole, _), facts = film_of(value).examined(limits), read_span(value)[1]
        first = int(np.searchsorted(whole.times, facts.first_time - ROUNDING))
        return Video(file, facts), scan_of_frames(whole, range(first, first + facts.frames))
    if isinstance(value, Film):
        file, scan, _ = value.examined(limits)
    elif isinstance(value, AnyBytes):
        file = value if is_stored else playable(value, limits, notes)
        scan = scan_video(file, limits, notes)
    else:
        raise WdsgenError(f"a video must be its file's bytes, not {type(value).__name__}")
    return Video(file, scan.facts), scan


def video_of(value: Any, pages: bytes | None = None) -> Video:
    """The video in a sample's member. `pages` is its `PAGES` member, without which it is measured now."""
    if isinstance(value, Span) or is_span_json(value):
        return Video(film_of(value).readable, read_span(value)[1])
    if isinstance(value, Film):
        file, scan, _ = value.examined(ANY_STORED)
        return Video(file, scan.facts)
    if pages is None:
        if not isinstance(value, AnyBytes):
            raise WdsgenError(f"a video must be its file's bytes, not {type(value).__name__}")
        return Video(value, measure_video(value))
    described = json.loads(pages)
    if isinstance(value, Unread):
        checksums = np.frombuffer(bytes.fromhex("".join(described["checksums"])), ">u8")
        value = checked(value, described["page_size"], checksums)
    return Video(value, facts_in(described))
