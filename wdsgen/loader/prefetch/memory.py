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
SLACK = 1 << 29
"""Unused memory at the end is cut back to this, once there is twice as much."""
_BLOCKS = 4
"""A new mapping holds this many blocks like the one that it is made for, and at least doubles the pool."""
_HUGE_PAGE = 2 << 20


class Blocks:
    """Which parts of a mapping are taken."""

    def __init__(self, memory: mmap.mmap, discard: str) -> None:
        """`discard` names the advice that gives this kind of memory back to the system."""
        self._memory, self._discard = memory, discard
        self._taken: list[tuple[int, int]] = []
        self.reach = 0
        """Up to where the mapping may have been written."""

    @property
    def spare(self) -> int:
        """The bytes after the last block that still take memory."""
        return self.reach - (self._taken[-1][1] if self._taken else 0)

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
        self.reach = max(self.reach, start + size)
        return start, size

    def release(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            del self._taken[bisect_left(self._taken, (offset, 0))]

    def cut(self, slack: int) -> None:
        """Give the spare memory back to the system, but for `slack` bytes."""
        if (excess := (self.spare - slack) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            self.reach -= excess
            with suppress(AttributeError, OSError):
                self._memory.madvise(getattr(mmap, self._discard), self.reach, excess)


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


class _Region:
    """One mapping of a pool."""

    def __init__(self, size: int) -> None:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.size, self.blocks, self.leases = size, Blocks(memory, "MADV_DONTNEED"), Leases(memory)

    def lend(self, count: int) -> np.ndarray | None:
        block = self.blocks.take(count)
        return self.leases.lend(*block) if block else None


class MemoryPool:
    """Allocates arrays for the threads of one process. Beyond `limit` bytes, it leaves them to numpy.

    It maps memory as it needs it. Pages that are never written cost no memory, but they count towards
    `ulimit -v`, and Linux refuses to fork a process whose adjacent mappings exceed the machine's memory.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._regions: list[_Region] = []
        self._lock = threading.Lock()
        self._slack = max(limit // 3, SLACK)  # so that what a remote epoch has fetched into serves the next

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = math.prod(shape) * dtype.itemsize
        with self._lock:
            self._release(self._slack)
            block = self._lend(count) if count >= SMALL else None
        return np.empty(shape, dtype) if block is None else np.ndarray(shape, dtype, block)

    def trim(self) -> bool:
        """Give unused memory back to the system. Returns whether that was all of it."""
        with self._lock:
            self._release(slack=0)
            return not self._regions

    def _release(self, slack: int) -> None:
        for region in self._regions:
            region.blocks.release(region.leases.returned())
        if not slack or sum(region.blocks.spare for region in self._regions) > 2 * slack:
            for region in self._regions:
                region.blocks.cut(slack)
                slack = max(slack - region.blocks.spare, 0)
            self._regions = [region for region in self._regions if region.blocks.reach]

    def _lend(self, count: int) -> np.ndarray | None:
        for region in self._regions:
            if (block := region.lend(count)) is not None:
                return block
        mapped = sum(region.size for region in self._regions)
        size = min(-(-max(_BLOCKS * count, mapped) // _HUGE_PAGE) * _HUGE_PAGE, self._limit - mapped)
        if size < count + mmap.PAGESIZE:
            return None
        try:
            self._regions.append(_Region(size))
        except OSError:  # address space is limited
            return None
        return self._regions[-1].lend(count)
