"""A video file that is checked once and stored once, however many samples are spans of it."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tags.strip import strip_video
from wdsgen.codecs.video.facts import Scan
from wdsgen.codecs.video.pages import page_checksums
from wdsgen.codecs.video.remux import playable
from wdsgen.codecs.video.scan import scan_video
from wdsgen.codecs.video.shots import ShotFinder, Shots
from wdsgen.codecs.video.signatures import stored_suffix
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.storage.large import AnyBytes, LargeBytes


class Examined(NamedTuple):
    """What decoding a film has shown."""

    file: AnyBytes
    """The film in a container that clips can be read from."""
    scan: Scan
    shots: Shots


class FilmFile(NamedTuple):
    """A film as a set stores it."""

    name: str
    """It follows from the content, and has the size: "HASH-SIZE.mp4"."""
    data: AnyBytes
    checksums: Callable[[], np.ndarray]
    """Gives the checksum of each page."""
    home: str = ""
    """The URL of the set that it was read from, if any."""


class Film(LargeBytes):
    """A video file's bytes as they were given, with what has been found out about them. Safe for threads.

    Args:
        suffix: That of its container once it is stored, such as "mp4", unless a copy needs another.
        stored: Where the film lies in a set, if it was read from one.
    """

    def __init__(self, data: AnyBytes, suffix: str, stored: FilmFile | None = None) -> None:
        super().__init__(len(data), self._slice, stored and stored.name)
        self._data, self.suffix, self._stored = data, suffix, stored
        self._examined: Examined | WdsgenError | None = None
        self._files: dict[bool, FilmFile] = {}
        self._notes: list[str] = []
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Film, (self._data, self.suffix, self._stored)

    @property
    def readable(self) -> AnyBytes:
        """The bytes to read clips from. The film must come from a set, or have been examined."""
        return self._examined.file if isinstance(self._examined, Examined) else self._data

    @property
    def is_remuxed(self) -> bool:
        """Whether examining the film has copied it into another container."""
        return self.readable is not self._data

    def examined(self, limits: Limits) -> Examined:
        """Decode the whole film, the first time that this is called."""
        with self._lock:
            if self._examined is None:
                try:
                    finder = ShotFinder()
                    # The times of a set's spans are those of the film as it is stored.
                    data = self._data if self._stored else playable(self._data, limits, self._notes)
                    scan = scan_video(data, limits, self._notes, finder.watch)
                    self._examined = Examined(data, scan, finder.finish(scan.times))
                except StorageError:
                    raise
                except WdsgenError as error:
                    self._examined = error
        if isinstance(self._examined, WdsgenError):
            raise type(self._examined)(str(self._examined))
        return self._examined

    def take_notes(self) -> list[str]:
        """What a summary should count about the file. Only the first of its samples to ask gets them."""
        with self._lock:
            notes, self._notes = self._notes, []
        return notes

    def file(self, strips_tags: bool) -> FilmFile:
        with self._lock:
            if strips_tags not in self._files:
                data = without_tags(self.readable, self._notes) if strips_tags else self.readable
                is_as_stored = self._stored and data is self._data
                suffix = str(stored_suffix(data)) if self.is_remuxed else self.suffix
                self._files[strips_tags] = (is_as_stored and self._stored) or _named(data, suffix)
            return self._files[strips_tags]

    def _slice(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]


def without_tags(data: AnyBytes, notes: list[str]) -> AnyBytes:
    """For a video that is known to play."""
    stripped = strip_video(data, notes)
    if stripped is None:
        raise WdsgenError(
            "the video plays, but its container is too damaged to remove position and owner tags "
            "from; repair it with `ffmpeg -i IN -c copy OUT`, or pass --keep-metadata"
        )
    return stripped


def film_name(checksums: bytes, size: int, suffix: str) -> str:
    return f"{xxh3_128_hexdigest(checksums)}-{size}.{suffix}"


def _named(data: AnyBytes, suffix: str) -> FilmFile:
    checksums = page_checksums(data)
    return FilmFile(film_name(checksums.tobytes(), len(data), suffix), data, checksums.copy)


class Films:
    """The films that were used last, so that the spans of one file share a `Film`. A copy starts empty."""

    def __init__(self, count: int = 16) -> None:
        self._count, self._lock = count, Lock()
        self._films: OrderedDict[Hashable, Film] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Films, (self._count,)

    def get(self, name: Hashable, make: Callable[[], Film]) -> Film:
        with self._lock:
            if name not in self._films:
                self._films[name] = make()
            self._films.move_to_end(name)
            if len(self._films) > self._count:
                self._films.popitem(last=False)
            return self._films[name]
