"""The set that the page shows: its versions, and the arrays that are kept of them."""

import math
import time
from collections.abc import Callable, Hashable
from threading import Lock
from typing import Any

from cachetools import LRUCache
from xxhash import xxh3_64_intdigest

from wdsgen.browser.samples import Samples, release_freed_memory
from wdsgen.editing.opened import OpenedSet
from wdsgen.format.locations import Access
from wdsgen.format.manifest import Manifest
from wdsgen.format.versions import read_manifest
from wdsgen.read.table import Table
from wdsgen.runtime.errors import ConflictError, DeniedError, WdsgenError
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url

MOST_SAMPLES = 20_000_000
"""In one split. Searching and sorting hold some arrays with a value for each."""
_KEPT_BYTES_A_SAMPLE, _LEAST_KEPT_BYTES = 72, 72 << 20
_OTHER_BYTES = 64 << 10
"""What a small value counts for, such as some histograms."""
_SCATTERED = Access(streams=math.inf, run=1)
"""A sorted page or a selection has rows from all over the index."""
_OPEN_SPLITS = 4
_TRUSTED_SECONDS = 1
"""For so long, a picture is read without asking whether its sample has been erased."""


class BrowsedSet:
    """Safe for threads.

    Attributes:
        id: A hash of the set's address, so it is the same in every run.
        changing: Is held during a change, so that the page's own changes never conflict.
        generation: Rises when what a version holds has changed, as it does in an erasure.
    """

    def __init__(self, url: Url, storage_options: Options, read_only: bool) -> None:
        self.root, self.read_only = Confined(url, storage_options), read_only
        self.id = xxh3_64_intdigest(ascii(self.root.address).encode())
        self.changing, self._looking, self._lock = Lock(), Lock(), Lock()
        self.generation = 0
        self._newest, self._looked = read_manifest(self.root), time.monotonic()
        self._forget()

    def newest(self) -> Manifest:
        with self._looking:
            known, newest = self._newest, read_manifest(self.root)
            is_remade = newest.version <= known.version and newest != known
            with self._lock:
                self._newest, self._looked = newest, time.monotonic()
                if is_remade or (newest.erasures, newest.oldest) != (known.erasures, known.oldest):
                    self.generation += 1
                    self._forget()
        return newest

    def require_generation(self, generation: int) -> None:
        """Refuse the numbers of samples that were listed in another generation."""
        self.newest()
        if generation != self.generation:
            raise ConflictError(
                "Samples or versions have been deleted since this list was made. Reload the page."
            )

    def manifest(self, version: int | None) -> Manifest:
        """That version, or the newest."""
        return read_manifest(self.root, version, self.newest())

    def samples(self, split: str, version: int | None) -> Samples:
        """A split at that version, or at the newest."""
        if version is None or time.monotonic() > self._looked + _TRUSTED_SECONDS:
            newest = self.newest()
            version = version or newest.version
        with self._lock:
            if (found := self._open.get((split, version))) is not None:
                return found
            opened, kept, newest = self._open, self._kept, self._newest
        table = Table(self.root, read_manifest(self.root, version, newest), split)
        if table.split.rows > MOST_SAMPLES:
            raise WdsgenError(
                f"The {split} split has {table.split.rows:,} samples, and browse shows up to "
                f"{MOST_SAMPLES:,}. Use `wdsgen ls` and `wdsgen preview`."
            )

        table.expect(_SCATTERED)

        def keep(what: Hashable, make: Callable[[], Any]) -> Any:
            return kept.get((split, version, what), make)

        with self._lock:
            return opened.setdefault((split, version), Samples(table, keep))

    def open_for_change(self) -> OpenedSet:
        """The newest version. Every change starts here."""
        if self.read_only:
            raise DeniedError(
                "This page is read-only. Run `wdsgen browse` without --read-only to change the set."
            )
        opened = OpenedSet(self.root, None)
        opened.access = _SCATTERED
        return opened

    def _forget(self) -> None:
        rows = max(split.rows for split in self._newest.splits.values())
        self._open: LRUCache[tuple[str, int], Samples] = LRUCache(_OPEN_SPLITS)
        self._kept = _Kept(max(_KEPT_BYTES_A_SAMPLE * rows, _LEAST_KEPT_BYTES))


class _Kept:
    """The arrays that were used last, up to so many bytes."""

    def __init__(self, size: int) -> None:
        self._values: LRUCache[Hashable, Any] = LRUCache(
            size, lambda value: max(getattr(value, "nbytes", 0), _OTHER_BYTES)
        )
        self._lock = Lock()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._values:
                return self._values[key]
        value = make()
        release_freed_memory()
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
        return value
