"""The local shards that this process keeps open, within one limit for all its sets and threads."""

import os
import random
import resource
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from wdsgen.format.shard_file import ShardFile
from wdsgen.storage.blob import Blob
from wdsgen.storage.ranges import plan_ranges

_MOST = 400
_LONGEST_ADVICE = 1 << 20
"""Linux cuts longer advice short, at about the size of the disk's largest request."""
_chooser = random.Random(0)
_kept: "list[tuple[weakref.ref[OpenFiles], int]]" = []
"""Every open file's set and shard. It has no lock, because a forked child could find a lock held."""


class OpenFile:
    """A descriptor that closes when its last user drops it, so no thread loses it in the middle of a read."""

    descriptor = -1

    def __init__(self, blob: Blob) -> None:
        self.descriptor = os.open(blob.location.url, os.O_RDONLY)
        if os.fstat(self.descriptor).st_size != blob.size:
            raise OSError

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


class OpenFiles(dict[int, OpenFile]):
    """One set's open files, by shard number. A file is opened when it is first looked up."""

    def __init__(self, shard_file: Callable[[int], ShardFile]) -> None:
        self._shard_file = shard_file

    def __missing__(self, shard: int) -> OpenFile:
        while len(_kept) >= _limit():
            # Close a random file: reads cycle through the shards, so the oldest is the next to be wanted.
            with suppress(IndexError):  # another thread has just emptied the list
                owner, other = _kept.pop(_chooser.randrange(len(_kept)))
                if files := owner():
                    files.pop(other, None)
        file = self[shard] = OpenFile(self._shard_file(shard).blob)
        _kept.append((weakref.ref(self), shard))
        return file

    def read_ahead(self, shards: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> None:
        """If these ascending ranges seem to be out of the page cache, have the disk fetch them all at once.

        A disk serves many requests at a time far faster than it serves one after another.
        """
        if len(shards) < 2 or not hasattr(os, "posix_fadvise"):
            return
        with suppress(OSError):  # the read that follows tells what is wrong
            probed = {0, len(shards) // 2, len(shards) - 1}
            if all(_is_cached(self[int(shards[i])], int(offsets[i] + sizes[i]) - 1) for i in probed):
                return
            stops = offsets + sizes
            firsts, ends = plan_ranges(
                offsets, stops, apart=shards[1:] != shards[:-1], longest=_LONGEST_ADVICE
            )
            runs = (shards[firsts].tolist(), offsets[firsts].tolist(), stops[ends - 1].tolist())
            for shard, start, stop in zip(*runs, strict=True):
                file = self[shard]
                os.posix_fadvise(file.descriptor, start, stop - start, os.POSIX_FADV_WILLNEED)


def _is_cached(file: OpenFile, offset: int) -> bool:
    """False also if the file system cannot tell."""
    try:
        return os.preadv(file.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except OSError:
        return False


def _limit() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if allowed == resource.RLIM_INFINITY else max(min(allowed * 2 // 5, _MOST), 1)
