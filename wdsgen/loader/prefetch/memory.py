"""Memory that is used again, since faulting in fresh pages costs more than filling them."""

import math
import mmap
import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

SMALL = 1 << 14
"""Arrays of fewer bytes than this are left to numpy's allocator."""
_SLACK = 1 << 29
"""Unused memory at the end is cut back to this, once there is twice as much."""


class Blocks:
    """Which parts of a mapping are taken."""

    def __init__(self, memory: mmap.mmap, discard: str) -> None:
        """`discard` names the advice that gives this kind of memory back to the system."""
        self._memory, self._discard = memory, discard
        self._taken: list[tuple[int, int]] = []
        self._reach = 0

    @property
    def is_empty(self) -> bool:
        return not self._taken

    def take(self, count: int) -> tuple[int, int] | None:
        """The offset and size of a block in the first gap that fits, or None if no gap fits."""
        size, start, place = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE, 0, 0
        for offset, end in self._taken:
            if offset - start >= size:
                break
            start, place = end, place + 1
        if count < SMALL or start + size > len(self._memory):
            return None
        self._taken.insert(place, (start, start + size))
        self._reach = max(self._reach, start + size)
        return start, size

    def release(self, offsets: Iterable[int], slack: int = _SLACK) -> None:
        for offset in offsets:
            del self._taken[bisect_left(self._taken, (offset, 0))]
        end = (self._taken[-1][1] if self._taken else 0) + slack
        if self._reach > end + slack:
            with suppress(AttributeError, OSError):
                self._memory.madvise(getattr(mmap, self._discard), end, self._reach - end)
            self._reach = end


class Leases:
    """Lends blocks of a mapping as arrays, and notes when no array or tensor refers to one any more."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._returned: deque[int] = deque()

    def lend(self, offset: int, size: int) -> np.ndarray:
        block = np.frombuffer(self._memory, np.uint8, size, offset)
        weakref.finalize(block, self._returned.append, offset)
        return block

    def returned(self) -> list[int]:
        return [self._returned.popleft() for _ in range(len(self._returned))]


class MemoryPool:
    """Allocates arrays for the threads of one process. Only the pages that are written take memory."""

    def __init__(self, size: int) -> None:
        try:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except OSError:  # address space is limited, and the usual allocator will have to do
            memory = mmap.mmap(-1, 1)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._blocks, self._leases = Blocks(memory, "MADV_DONTNEED"), Leases(memory)
        self._lock = threading.Lock()
        self._slack = max(size // 3, _SLACK)  # so that what a remote epoch has fetched into serves the next

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        with self._lock:
            self._blocks.release(self._leases.returned(), self._slack)
            block = self._blocks.take(math.prod(shape) * dtype.itemsize)
        return np.ndarray(shape, dtype, self._leases.lend(*block)) if block else np.empty(shape, dtype)

    def trim(self) -> bool:
        """Give all unused memory at the end back to the system. Returns whether that was all of it."""
        with self._lock:
            self._blocks.release(self._leases.returned(), slack=0)
            return self._blocks.is_empty
