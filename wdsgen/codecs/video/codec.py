"""Videos: stored without re-encoding, and read as bytes or, when asked for, as clips."""

import io
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Column, Description, RowError, StoreOptions
from wdsgen.codecs.image.crops import fit_image
from wdsgen.codecs.opaque import BytesCodec
from wdsgen.codecs.tags.strip import strip_video
from wdsgen.codecs.video import clips
from wdsgen.codecs.video.clips import VideoFacts
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError
from wdsgen.storage.blob import RangeFile

SUFFIXES = ("mp4", "webm", "mov", "mkv")
VIDEO_KEYS = frozenset(f"{stem}{suffix}" for stem in ("", "video.") for suffix in SUFFIXES)
"""A video's batch key is its member's name, under which it comes as bytes."""
PAGES = "video.pages"
"""The member that describes a video, with a checksum for each page, so that a part can be checked alone."""
PAGE_SIZE = 1 << 18
CLIP_KEYS = VIDEO_KEYS | {"image", PAGES}
"""The batch keys that a clip can be made from."""
UNCHECKED = "videos stored unchecked, for lack of PyAV"


def is_video_key(key: str) -> bool:
    return key in VIDEO_KEYS


class Unread(NamedTuple):
    """Stands in for a long video's bytes, which are read page by page as they are needed."""

    size: int
    read: Callable[[int, int, Callable[[bytes], bool]], bytes]
    """Takes a start, a stop, and a test that the bytes must pass."""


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
        if options.checks_videos and not clips.has_av():
            about.notes.append(UNCHECKED)
        elif options.checks_videos:
            facts = clips.check_video(data, options.limits, about.notes)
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


def _describe(data: bytes, facts: VideoFacts) -> bytes:
    view = memoryview(data)
    checksums = [xxh3_64_hexdigest(view[at : at + PAGE_SIZE]) for at in range(0, len(view), PAGE_SIZE)]
    return json.dumps(facts._asdict() | {"page_size": PAGE_SIZE, "checksums": checksums}).encode()


def facts_of(video: Any, pages: bytes | None) -> VideoFacts:
    """A video's size and timing: from its `pages` member, or measured now if it has none."""
    if pages is None:
        if not isinstance(video, bytes):
            raise WdsgenError(f"a video must be its file's bytes, not {type(video).__name__}")
        return clips.measure_video(video)
    described = json.loads(pages)
    return VideoFacts(tuple(described["size"]), *(described[name] for name in VideoFacts._fields[1:]))


class ClipColumn(ArrayColumn):
    """Makes `video`, from whichever of `CLIP_KEYS` a sample has. A picture is a clip of one frame."""

    cure = "Clips of different shapes need bucket_batch right before decode, and a size or an aspect"

    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self._members: dict[int, dict[str, Any]] = {}

    def put_member(self, key: str, row: int, value: Any) -> None:
        self._members.setdefault(row, {})["video" if key in VIDEO_KEYS else key] = value

    def finish(self, columns: Mapping[str, Column]) -> np.ndarray:
        for row in sorted(self._members):
            try:
                self._decode(row, self._members.pop(row))
            except (StorageError, DamagedError):
                raise
            except WdsgenError as error:
                raise RowError(row, error) from None
        return self.values

    def _decode(self, row: int, members: dict[str, Any]) -> None:
        batch, view, video = self.batch, self.batch.view(row), members.get("video")
        if video is None:
            self.put(row, fit_image(members.get("image"), batch.size, view, batch.exact).pixels[:, None])
            return
        facts = facts_of(video, members.get(PAGES))
        length = int(clips.clip_lengths(facts.frames, facts.duration, batch.frames, batch.fps))
        if not length:
            raise clips.too_short(facts, min(set(batch.frames) - {1}), batch.fps)
        width, height = batch.size or facts.size
        shape, dtype = (3, length, height, width), np.dtype(np.uint8)
        out = self.array(shape, dtype)[row]
        self.check_fit(np.broadcast_to(np.uint8(0), shape), out)
        faults: list[BaseException] = []
        file = _paged(video, members[PAGES], faults) if isinstance(video, Unread) else video
        try:
            clips.read_clip(file, length, batch.fps, batch.size, view, batch.exact, facts=facts, out=out)
        finally:
            if faults:
                raise faults[0]


def _paged(video: Unread, pages: bytes, faults: list[BaseException]) -> IO[bytes]:
    """A file that reads and checks the pages that are asked for.

    FFmpeg may take a failed read for the file's end, so a failure is appended to `faults` and not raised.
    """
    described = json.loads(pages)
    size, checksums = described["page_size"], described["checksums"]

    @lru_cache(16)
    def page(number: int) -> bytes:
        stop = min((number + 1) * size, video.size)
        return video.read(number * size, stop, lambda data: xxh3_64_hexdigest(data) == checksums[number])

    def read(start: int, stop: int) -> bytes:
        number, within = divmod(start, size)
        try:
            return b"" if faults else page(number)[within : within + stop - start]
        except BaseException as error:
            faults.append(error)
            return b""

    return io.BufferedReader(RangeFile(read, video.size), 1)
