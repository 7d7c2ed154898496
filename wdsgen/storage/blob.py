"""One version of one file, read by range or as a stream."""

import io
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO, Any

from wdsgen.runtime.errors import DamagedError
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.cache import Cache
from wdsgen.storage.http import Version
from wdsgen.storage.location import Location

_STREAM_RANGE = 8 << 20
_RANGELESS_RANGE = 128 << 20
"""A large step, since a server that ignores Range sends the file from its start for each request."""


@dataclass(frozen=True)
class Blob:
    location: Location
    size: int
    content: str
    """An id of the file's bytes, which is its key in the cache."""
    cache: Cache | None = None
    tag: str | None = None
    """The ETag that every answer must have. Files that we hold checksums for need none."""
    has_ranges: bool = True
    owner: Location | None = None
    """The set that it belongs to, under which the cache lists it. By default, the file itself."""

    @classmethod
    def current(cls, location: Location, cache: Cache | None = None) -> "Blob":
        """The file as it is now. A later read notices if it has been replaced."""
        version = Version()
        location.read(0, 1, version)
        size = len(location.read()) if version.size is None else version.size
        # The whole URL, since a query can choose the file. It is only ever stored as a hash.
        content = f"{location.url} {size} {version.tag}"
        if cache:  # or it would keep what has been erased from the file
            cache.keep_only(location.address, [content])
        return cls(location, size, content, cache if version.tag else None, version.tag, version.has_ranges)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if stop <= start:
            return b""
        if self.cache and not self.location.is_local:
            owner = (self.owner or self.location).address
            return self.cache.read(self.content, self.size, start, stop, self._fetch, owner)
        return self._fetch(start, stop)

    def read_into(self, start: int, memory: memoryview) -> None:
        """Fill `memory`, from a range that lies within the file."""
        if self.cache:
            memory[:] = self.read(start, start + len(memory))
            return
        rest = memory

        def write(piece: bytes) -> None:
            nonlocal rest
            rest[: len(piece)], rest = piece, rest[len(piece) :]

        self.location.read_to(write, start, start + len(memory), Version(self.size, self.tag, self.content))
        if rest:
            raise self._cut()

    def read_checked(self, start: int, stop: int, check: Callable[[bytes], None]) -> bytes:
        """Read a range that `check` must accept. It gets a second try, in case the fault was on the way."""
        for last_try in (False, True):
            data = self.read(start, stop)
            try:
                check(data)
                break
            except DamagedError:
                if self.cache:
                    self.cache.forget(self.content)
                if last_try:
                    raise
        return data

    def _fetch(self, start: int, stop: int) -> bytes:
        data = self.location.read(start, stop, Version(self.size, self.tag, self.content))
        if len(data) != stop - start:
            raise self._cut()
        return data

    def _cut(self) -> DamagedError:
        return DamagedError(f"{self.location} is cut: it should have {self.size:,} bytes. Restore the file.")


class RangeFile(io.RawIOBase):
    """A seekable file over a function that reads ranges."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        stop = min(self._position + len(view), self._size)
        data = self._read(self._position, stop) if stop > self._position else b""
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Stream(io.RawIOBase):
    def __init__(self, pieces: Generator[bytes, None, None]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def open_file(location: Location, buffer: int = 1 << 20) -> io.BufferedReader:
    """Open a file for reads anywhere in it."""
    if location.is_local:
        with location.explaining("read"):
            return open(location.url, "rb")
    blob = Blob.current(location)
    return io.BufferedReader(RangeFile(blob.read, blob.size), buffer)


@contextmanager
def open_stream(location: Location, cache: Cache | None = None) -> Iterator[io.BufferedReader]:
    """Open a file to be read from start to end. A remote file is fetched ahead, several ranges at a time."""
    if location.is_local:
        with open_file(location) as file:
            yield file
        return
    blob = Blob.current(location, cache)
    step, threads = (_STREAM_RANGE, 4) if blob.has_ranges else (_RANGELESS_RANGE, 1)
    starts = range(0, blob.size, step)
    pieces = ordered_map(lambda start: blob.read(start, start + step), starts, threads=threads, ahead=threads)
    with closing(pieces):
        yield io.BufferedReader(_Stream(pieces), 1 << 16)


@contextmanager
def local_path(location: Location) -> Iterator[str]:
    """A path to the file, for libraries that need a path. A remote file is downloaded for the block."""
    if location.is_local:
        yield location.url
        return
    copy: IO[bytes]
    with tempfile.NamedTemporaryFile(prefix="wdsgen-") as copy:
        with location.explaining("download"), open_stream(location) as stream:
            shutil.copyfileobj(stream, copy, 1 << 20)
            copy.flush()
        yield copy.name
