"""Memory that a helper process fills and the trainer reads, so that a batch crosses without a copy."""

import io
import math
import mmap
import os
import pickle
import tempfile
import weakref
from bisect import bisect
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

_SMALL = 1 << 14
"""Less than this is copied."""
_SLACK = 1 << 28
"""How much unused memory is kept at the end, so that it need not be faulted in again."""


class Parcel(NamedTuple):
    pickled: bytes
    blocks: list[tuple[int, int]]
    """The offset and size of all that was allocated for it."""
    buffers: list[tuple[int, int, int]]
    """For each array that lies in a block: which block, where in it, and its size."""


def open_arena(size: int) -> int:
    """A file that takes memory only where it is written. A container's limit on /dev/shm spares it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("wdsgen")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Sender:
    """The helper's side."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._address = _address(self._memory)
        self._taken: dict[int, int] = {}
        self._fresh: list[tuple[int, int]] = []
        self._reach = 0

    def release(self, offsets: list[int]) -> None:
        for offset in offsets:
            del self._taken[offset]
        end = max((offset + size for offset, size in self._taken.items()), default=0) + _SLACK
        if self._reach > end + _SLACK:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_REMOVE, end, self._reach - end)
            self._reach = end

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """From the first gap that fits. If the trainer holds all of the arena, from ordinary memory."""
        count = math.prod(shape) * dtype.itemsize
        if count < _SMALL:
            return np.empty(shape, dtype)
        size, start = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE, 0
        for offset in sorted(self._taken):
            if offset - start >= size:
                break
            start = offset + self._taken[offset]
        if start + size > len(self._memory):
            return np.empty(shape, dtype)
        self._taken[start] = size
        self._fresh.append((start, size))
        self._reach = max(self._reach, start + size)
        return np.ndarray(shape, dtype, self._memory, start)

    def pack(self, value: Any) -> Parcel:
        blocks, self._fresh = sorted(self._fresh), []
        buffers = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            offset = _address(raw) - self._address if raw.nbytes >= _SMALL else -1
            if not 0 <= offset < len(self._memory):
                return True
            block = bisect(blocks, (offset, math.inf)) - 1
            buffers.append((block, offset - blocks[block][0], raw.nbytes))
            return False

        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5, buffer_callback=is_copied)
        pickler.fast = True  # a batch has no cycles, and remembering each key would double the cost
        pickler.dump(value)
        return Parcel(file.getvalue(), blocks, buffers)


class Receiver:
    """The trainer's side. A block is the helper's again once no array or tensor refers to it."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._released: deque[int] = deque()

    def released(self) -> list[int]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def unpack(self, parcel: Parcel) -> Any:
        blocks = [np.frombuffer(self._memory, np.uint8, size, offset) for offset, size in parcel.blocks]
        for block, (offset, _) in zip(blocks, parcel.blocks, strict=True):
            weakref.finalize(block, self._released.append, offset)
        buffers = [blocks[block][start : start + size] for block, start, size in parcel.buffers]
        return pickle.loads(parcel.pickled, buffers=buffers)


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
