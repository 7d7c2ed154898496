"""The pages of locations and the files that readers keep, once for all the views of a split."""

import os
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakValueDictionary

from wdsgen.format.films import SetFilms
from wdsgen.format.locations import Access, Locator
from wdsgen.format.shard_file import ShardFile
from wdsgen.read.gather import Gatherer
from wdsgen.read.open_files import OpenFiles
from wdsgen.read.shared import SharedSplit
from wdsgen.storage.cache import Cache


class OpenShards:
    """One split's shards, open in one process. Threads may share it, but it has locks, so processes may not.

    Attributes:
        shard_file: Gives a shard's file, by the number that the locator has for it.
    """

    def __init__(self, split: SharedSplit, cache: Cache | None, access: Access) -> None:
        root, manifest = split.root, split.manifest
        self.locator = locator = Locator(root, split.stored_fragments, cache, access)
        self.is_local, self.films = split.is_local, SetFilms(root, cache)
        files: dict[int, ShardFile] = {}

        def shard_file(number: int) -> ShardFile:  # a reference to `self` would delay the closing of files
            return files.get(number) or files.setdefault(
                number, ShardFile(root, manifest, locator.shards[number], cache)
            )

        self.shard_file = shard_file
        self._open_files = OpenFiles(shard_file) if self.is_local else None
        self._thread = threading.local()

    @property
    def gatherer(self) -> Gatherer:
        """The calling thread's gatherer."""
        if not hasattr(self._thread, "gatherer"):
            self._thread.gatherer = Gatherer(self.shard_file, self._open_files)
        return self._thread.gatherer


class ShardPool:
    """Tables that have one pool share their open shards, which close with the last of those tables.

    All Datasets have one pool, and each Loader has another, so that its files and pages go when it does.
    """

    def __init__(self) -> None:
        self._open: WeakValueDictionary[Hashable, OpenShards] = WeakValueDictionary()
        self._opening: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardPool, ()

    def shards(self, split: SharedSplit, cache: Cache | None, access: Access) -> OpenShards:
        key = (os.getpid(), split, split.renewals, access)
        # With many fragments, opening is too slow for each thread to do. A forked child has other keys.
        lock = self._opening.setdefault(key, threading.Lock())
        with lock:
            return self._open.get(key) or self._open.setdefault(key, OpenShards(split, cache, access))
