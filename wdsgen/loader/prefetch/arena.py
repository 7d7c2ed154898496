"""Memory that a worker process fills and the trainer reads, so that a batch crosses without a copy."""

import io
import math
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.loader.prefetch.memory import SLACK, SMALL, Blocks, Leases
from wdsgen.runtime.errors import WdsgenError


class SharedBatch(NamedTuple):
    pickled: bytes
    blocks: list[tuple[int, int]]
    """The offset and size of all that was allocated for it."""
    buffers: list[tuple[int, int, int]]
    """For each array that lies in a block: which block, where in it, and its size."""


def open_arena(size: int) -> int:
    """A file that takes memory only where it is written. A container's /dev/shm limit does not apply."""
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
    """The worker's side of an arena: it allocates arrays there, and packs batches that refer to them."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._address = _address(self._memory)
        self._blocks = Blocks(self._memory, "MADV_REMOVE")
        self._fresh: list[tuple[int, int]] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array in the arena. If the arena is full, an ordinary array, which is then copied across."""
        if not (block := self._blocks.take(math.prod(shape) * dtype.itemsize)):
            return np.empty(shape, dtype)
        self._fresh.append(block)
        return np.ndarray(shape, dtype, self._memory, block[0])

    def release(self, offsets: list[int]) -> None:
        self._blocks.release(offsets)
        if self._blocks.spare > 2 * SLACK:
            self._blocks.cut(SLACK)

    def pack(self, value: Any) -> SharedBatch:
        found: list[tuple[int, int]] = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            offset = _address(raw) - self._address if raw.nbytes >= SMALL else -1
            if not 0 <= offset < len(self._memory):
                return True
            found.append((offset, raw.nbytes))
            return False

        file = io.BytesIO()
        pickler = _Pickler(file, 5, buffer_callback=is_copied)
        pickler.moved = self._moved
        pickler.dump(value)
        blocks, self._fresh = sorted(self._fresh), []
        places = [bisect(blocks, (offset, math.inf)) - 1 for offset, _ in found]
        buffers = [(i, offset - blocks[i][0], size) for i, (offset, size) in zip(places, found, strict=True)]
        return SharedBatch(file.getvalue(), blocks, buffers)

    def _moved(self, array: np.ndarray) -> np.ndarray:
        copy = self.allocate(array.shape, array.dtype)
        copy[...] = array
        return copy


class JoinedKeys:
    """Is unpickled as the list of keys. One text crosses several times as fast as many."""

    def __init__(self, keys: list[str]) -> None:
        self._text = "\0".join(keys)  # no name in a tar has this character

    def __reduce__(self) -> tuple[Any, ...]:
        return str.split, (self._text, "\0")


class _Pickler(pickle.Pickler):
    """Sends the tensors that `map_batch` makes as arrays, since torch's pickling makes three copies."""

    moved: Callable[[np.ndarray], np.ndarray]

    def reducer_override(self, value: Any) -> Any:
        if npy.is_tensor(value):
            with suppress(WdsgenError):  # numpy lacks this kind of tensor, so torch pickles it
                return npy.to_tensor, (self.moved(npy.to_array(value)),)
        return NotImplemented


class Receiver(Leases):
    """The trainer's side of an arena: it unpacks batches, and reports which blocks are free again.

    A forked child shares this memory, and does not get a copy as of ordinary memory. So the blocks that are
    lent at a fork are not used again until that child has ended.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(mmap.mmap(descriptor, 0))
        self._lent: set[int] = set()
        self._held: list[int] = []
        self._children: list[tuple[_Child, set[int]]] = []
        _receivers.add(self)

    def lend(self, offset: int, size: int) -> np.ndarray:
        self._lent.add(offset)
        return super().lend(offset, size)

    def returned(self) -> list[int]:
        self._held += super().returned()
        for entry in [entry for entry in self._children if entry[0].has_ended()]:
            self._children.remove(entry)
        inherited = set().union(*(blocks for _, blocks in self._children))
        free = [offset for offset in self._held if offset not in inherited]
        self._held = [offset for offset in self._held if offset in inherited]
        self._lent.difference_update(free)
        return free

    def hold_for(self, child: "_Child") -> None:
        self._children.append((child, self._lent.copy().difference(self._held)))

    def unpack(self, shared: SharedBatch) -> Any:
        blocks = [self.lend(*block) for block in shared.blocks]
        buffers = [blocks[block][start : start + size] for block, start, size in shared.buffers]
        return pickle.loads(shared.pickled, buffers=buffers)


class _Child:
    """Tells when a forked child and its descendants have ended, by a pipe that only they hold open."""

    def __init__(self) -> None:
        self._ours, self.theirs = os.pipe()
        os.set_blocking(self._ours, False)
        weakref.finalize(self, os.close, self._ours)

    def has_ended(self) -> bool:
        try:
            return not os.read(self._ours, 1)
        except BlockingIOError:
            return False


_receivers: "weakref.WeakSet[Receiver]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    receivers = list(_receivers)
    _forking.child = _Child() if receivers else None
    for receiver in receivers:
        receiver.hold_for(_forking.child)


def _after_fork() -> None:
    if child := vars(_forking).pop("child", None):
        os.close(child.theirs)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)


def _address(buffer: Any) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]
