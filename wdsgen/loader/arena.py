"""Memory that a worker process fills and the trainer reads, so that a batch crosses without a copy."""

import io
import math
import mmap
import os
import pickle
import tempfile
from bisect import bisect
from typing import Any, NamedTuple

import numpy as np

from wdsgen.loader.memory import SMALL, Blocks, Leases


class SharedBatch(NamedTuple):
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
    """The worker's side."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._address = _address(self._memory)
        self.blocks = Blocks(self._memory, "MADV_REMOVE")
        self._fresh: list[tuple[int, int]] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """If the trainer holds all of the arena, from ordinary memory, which is copied across."""
        if not (block := self.blocks.take(math.prod(shape) * dtype.itemsize)):
            return np.empty(shape, dtype)
        self._fresh.append(block)
        return np.ndarray(shape, dtype, self._memory, block[0])

    def pack(self, value: Any) -> SharedBatch:
        blocks, self._fresh = sorted(self._fresh), []
        buffers = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            offset = _address(raw) - self._address if raw.nbytes >= SMALL else -1
            if not 0 <= offset < len(self._memory):
                return True
            block = bisect(blocks, (offset, math.inf)) - 1
            buffers.append((block, offset - blocks[block][0], raw.nbytes))
            return False

        file = io.BytesIO()
        pickler = pickle.Pickler(file, 5, buffer_callback=is_copied)
        pickler.fast = True  # a batch has no cycles, and remembering each key would double the cost
        pickler.dump(value)
        return SharedBatch(file.getvalue(), blocks, buffers)


class Receiver(Leases):
    """The trainer's side."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(mmap.mmap(descriptor, 0))

    def unpack(self, shared: SharedBatch) -> Any:
        blocks = [self.lend(*block) for block in shared.blocks]
        buffers = [blocks[block][start : start + size] for block, start, size in shared.buffers]
        return pickle.loads(shared.pickled, buffers=buffers)


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
