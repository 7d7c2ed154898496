"""Bytes that may be too many to hold in memory, such as a film's."""

import os
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import accumulate
from threading import Lock
from weakref import finalize

from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.storage.blob import Blob, local_path
from wdsgen.storage.location import Location

LARGE = 8 << 20
"""A file of more bytes than this is not read into memory."""
BLOCK = 2 << 20


class LargeBytes:
    """Bytes that are read as they are needed. A slice of them is `bytes`. Safe for threads.

    Args:
        read: Gives the bytes from a start to a stop, which both lie within `size`.
        identity: Is equal only for equal bytes. None if there is no such name for them.
    """

    def __init__(self, size: int, read: Callable[[int, int], bytes], identity: Hashable = None) -> None:
        self._size, self._read, self.identity = size, read, identity

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return self._read(start, stop) if stop > start else b""

    def __bytes__(self) -> bytes:
        return self[:]

    @cached_property
    def checksum(self) -> int:
        digest = xxh3_64()
        for block in blocks(self):
            digest.update(block)
        return digest.intdigest()


AnyBytes = bytes | LargeBytes


def blocks(data: AnyBytes, size: int = BLOCK) -> Iterator[bytes]:
    """All of `data`, `size` bytes at a time."""
    return (data[start : start + size] for start in range(0, len(data), size))


def checksum(data: AnyBytes) -> int:
    return data.checksum if isinstance(data, LargeBytes) else xxh3_64_intdigest(data)


def joined(pieces: Sequence[AnyBytes]) -> AnyBytes:
    """The pieces one after another. The result is `bytes` if they all are."""
    try:
        return b"".join(pieces)  # type: ignore[arg-type]
    except TypeError:
        starts = list(accumulate(map(len, pieces), initial=0))
        return LargeBytes(starts[-1], partial(_read_joined, pieces, starts))


def _read_joined(pieces: Sequence[AnyBytes], starts: Sequence[int], start: int, stop: int) -> bytes:
    numbers = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
    return b"".join(pieces[n][max(start - starts[n], 0) : stop - starts[n]] for n in numbers)


def large_file(location: Location, size: int) -> LargeBytes:
    """A file's bytes. A remote file is downloaded to a temporary file when they are first read."""
    return LargeBytes(size, _LocalCopy(location, size).read)


def temporary_file(path: str) -> LargeBytes:
    """The bytes of a local file, which is deleted once they are no longer in use."""
    size = os.path.getsize(path)
    copy = _LocalCopy(Location(path), size)
    finalize(copy, os.remove, path)
    return LargeBytes(size, copy.read)


class _LocalCopy:
    def __init__(self, location: Location, size: int) -> None:
        self._location, self._size = location, size
        self._blob: Blob | None = None
        self._lock = Lock()

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            if self._blob is None:
                download = ExitStack()
                finalize(self, download.close)
                path = download.enter_context(local_path(self._location))
                place = self._location if self._location.is_local else Location(path)
                self._blob = Blob(place, self._size, "")
        return self._blob.read(start, stop)
