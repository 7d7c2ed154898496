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
        self._kept: dict[int, bytes] = {}

    def read(self, start: int, stop: int) -> bytes:
        size, pages = self._size, self._kept
        numbers = range(start // size, (stop - 1) // size + 1)
        if missing := [number for number in numbers if number not in pages]:
            pages = pages | self._fetch(range(missing[0], missing[-1] + 1))
            self._kept = dict(list(pages.items())[-_KEPT_PAGES:])  # replaced whole, as threads share it
        return b"".join(pages[n][max(start - n * size, 0) : stop - n * size] for n in numbers)

    def _fetch(self, numbers: range) -> dict[int, bytes]:
        size, expected = self._size, [int(self._checksums[number]) for number in numbers]

        def is_sound(data: bytes) -> bool:
            return list(map(xxh3_64_intdigest, blocks(data, size))) == expected

        data = self._video.read(numbers.start * size, min(numbers.stop * size, self._video.size), is_sound)
        return dict(zip(numbers, blocks(data, size), strict=True))
