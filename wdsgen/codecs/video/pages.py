"""Reading a part of a stored video, and checking it by the checksums of its pages."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.storage.large import AnyBytes, LargeBytes, blocks

PAGE_SIZE = 1 << 18
_KEPT_PAGES = 4


class Unread(NamedTuple):
    """A stored video's place. Nothing of it can be trusted without the checksums of its pages."""

    size: int
    read: Callable[[int, int, Callable[[bytes], bool]], bytes]
    """Takes a start, a stop, and a test that the bytes must pass."""
    identity: Hashable = None


def page_checksums(data: AnyBytes) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, blocks(data, PAGE_SIZE)), "<u8")


def checked(video: Unread, page_size: int, checksums: Sequence[int] | np.ndarray) -> LargeBytes:
    return LargeBytes(video.size, _Pages(video, page_size, checksums).read, video.identity)


class _Pages:
    """Keeps the last few pages, since a demuxer reads little at a time."""

    def __init__(self, video: Unread, size: int, checksums: Sequence[int] | np.ndarray) -> None:
        self._video, self._size, self._checksums = video, size, checksums
        self._kept: list[tuple[int, bytes]] = []

    def read(self, start: int, stop: int) -> bytes:
        size = self._size
        numbers = range(start // size, (stop - 1) // size + 1)
        return b"".join(self._page(n)[max(start - n * size, 0) : stop - n * size] for n in numbers)

    def _page(self, number: int) -> bytes:
        kept = self._kept
        if page := next((page for known, page in kept if known == number), None):
            return page
        start, checksum = number * self._size, int(self._checksums[number])
        stop = min(start + self._size, self._video.size)
        page = self._video.read(start, stop, lambda data: xxh3_64_intdigest(data) == checksum)
        self._kept = [(number, page), *kept[: _KEPT_PAGES - 1]]
        return page
