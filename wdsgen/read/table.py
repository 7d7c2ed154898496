"""One split at one version, as the rest of the package sees it. `Dataset` is its public face."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from xxhash import xxh3_64

from wdsgen.format.catalog import Catalog
from wdsgen.format.fragments import Fragment
from wdsgen.format.locations import Access
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null
from wdsgen.format.shard_file import NOT_THERE
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sequences import Runs
from wdsgen.plan.sketch import sketch_of
from wdsgen.read.index import Index
from wdsgen.read.marks import Marks
from wdsgen.read.open_shards import ShardPool
from wdsgen.read.reader import SampleReader
from wdsgen.read.schema import Schema
from wdsgen.read.selection import Kept, Selection
from wdsgen.read.shared import SharedSplit, open_split
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

T = TypeVar("T")

_PICKLED = (
    "root",
    "manifest",
    "name",
    "cache",
    "split",
    "schema",
    "_selection",
    "_access",
    "less",
    "shared",
    "_pool",
)


class Table:
    """Where a split is stored, and which of its rows are selected.

    Three parts do the rest: `schema` lists the fields, `index` answers from the catalog, and `reader` reads
    samples. No part refers back to the table, so dropping a table closes its files at once. Tables that
    differ only in their selection are *views*, and have one index in `shared`.

    A *row* is a number among all the split's stored samples. A *sample's number* counts only selected rows.
    A table is safe for threads and across forks, and reads the index only as far as it is asked to.

    Args:
        select: Takes the table of all samples that are not deleted, and gives a mask of the samples to keep.
        resolution: Which of the resolutions that `encode` stored to read. By default, the largest.
        shared, pool: What it has in common with other views. By default it shares nothing.
    """

    def __init__(
        self,
        root: Location,
        manifest: Manifest,
        split: str,
        cache: Cache | None = None,
        select: "Callable[[Table], np.ndarray] | None" = None,
        resolution: int | None = None,
        *,
        shared: SharedSplit | None = None,
        pool: ShardPool | None = None,
    ) -> None:
        self.shared, self._pool = shared or SharedSplit(root, manifest, split, cache), pool or ShardPool()
        self.root, self.manifest, self.name, self.cache = root, manifest, split, cache
        self.split = manifest.splits[split]
        self.select = select
        self.schema = Schema(manifest, split, resolution)
        if resolution is not None and resolution not in self.schema.resolutions:
            stored = ", ".join(map(str, self.schema.resolutions))
            cure = (
                f"Pass one that it has: {stored}" if stored else "`wdsgen encode --resolutions` stores them"
            )
            raise WdsgenError(f"{root} has no resolution {resolution!r}. {cure}.")
        self._selection: Selection = self.shared.live
        self._access = Access()
        self.less: int | None = None
        """A later version, if the samples that it lacks are left out."""
        self._readers: dict[tuple[int, int], SampleReader] = {}
        if select:
            self.shared.expect_where()
        if select and not (mask := select(self)).all():
            self._selection = Kept(self.rows_of(np.flatnonzero(mask)))
            # The parts that `select` used were made for the wider selection.
            vars(self).pop("index", None)
            self._readers = {}

    @classmethod
    def view(
        cls,
        shared: SharedSplit,
        cache: Cache | None,
        pool: ShardPool,
        select: "Callable[[Table], np.ndarray] | None" = None,
        resolution: int | None = None,
    ) -> "Table":
        """A table that shares its index, and its open shards with the other tables of `pool`."""
        return cls(
            shared.root, shared.manifest, shared.name, cache, select, resolution, shared=shared, pool=pool
        )

    def __len__(self) -> int:
        return self._selection.samples

    def __str__(self) -> str:
        return f"Dataset({str(self.root)!r}, {self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        select = _refuse_lost_where if self.select else None  # a lambda cannot be pickled
        return {name: getattr(self, name) for name in _PICKLED} | {"select": select, "_readers": {}}

    def narrowed(self, is_kept: np.ndarray) -> "Table":
        """A copy with those of the selected samples for which `is_kept` is true."""
        other = self.with_cache(self.cache)
        other._selection = Kept(self.rows_of(np.flatnonzero(is_kept)))
        return other

    def among(self, rows: np.ndarray) -> "Table":
        """A copy with the selected samples that have these rows, which ascend."""
        numbers = self._selection.count_before(rows)
        other = self.with_cache(self.cache)
        other._selection = Kept(rows[self._selection.count_before(rows + 1) > numbers])
        return other

    def without(self, rows: Ranges, version: int | None) -> "Table":
        """A copy without these rows, which that later version lacks. Itself if it has none of them."""
        selection = self._selection.without(rows)
        if selection.samples == len(self):
            return self
        other = self.with_cache(self.cache)
        other._selection, other.less = selection, version
        return other

    def at(self, version: int) -> "Table":
        """The same split, `where` and resolution at a version of the set, with no later removal applied."""
        shared = self.shared
        if version != self.manifest.version:
            shared = open_split(self.root, version, self.name, self.cache)
        return Table.view(shared, self.cache, self._pool, self.select, self.schema.resolution)

    def reopened(self) -> "Table":
        """As `at` for the table's own version, as the erasures so far have left that."""
        shared = open_split(self.root, self.manifest.version, self.name, self.cache)
        return Table.view(shared, self.cache, self._pool, self.select, self.schema.resolution)

    def on(self, shared: SharedSplit) -> "Table":
        """A table of all the samples of `shared`. It keeps this one's `where`, and does not apply it."""
        other = Table.view(shared, self.cache, self._pool, None, self.schema.resolution)
        other.select = self.select
        return other

    def whole(self, version: int | None = None) -> "Table":
        """The split without any `where`, at this version or at the table's own."""
        shared = self.shared if version is None else open_split(self.root, version, self.name, self.cache)
        return Table.view(shared, self.cache, self._pool)

    def with_cache(self, cache: Cache | None, pool: ShardPool | None = None) -> "Table":
        """A copy that reads through this cache, and that keeps its open shards in `pool` if one is given."""
        other = object.__new__(Table)
        vars(other).update(self.__getstate__(), cache=cache, select=self.select)
        other.shared, other._pool = self.shared.with_cache(cache), pool or self._pool
        return other

    @property
    def fragments(self) -> list[Fragment]:
        return self.shared.fragments

    @property
    def catalog(self) -> Catalog:
        return self.shared.catalog

    @cached_property
    def index(self) -> Index:
        return Index(self.split, self.fragments, self.catalog, self.schema, self._selection, self.marks)

    @property
    def marks(self) -> Marks:
        return self.shared.marks

    @property
    def reader(self) -> SampleReader:
        """This process's reader. A forked child cannot use its parent's, whose locks may be held for ever."""
        key = os.getpid(), self.shared.renewals
        if (reader := self._readers.get(key)) is None:
            self._readers = {own: one for own, one in self._readers.copy().items() if own[1] == key[1]}
            reader = self._readers.setdefault(key, self._new_reader())
        return reader

    def read_left(self, rows: np.ndarray, read: Callable[[np.ndarray], list[T]]) -> list[T]:
        """What `read` gives for those of these rows that have not been erased since the opening."""
        shared = self.shared
        while True:
            known, left = (shared.erased.count, shared.renewals), rows[~shared.erased.has(rows)]
            try:
                return read(left) if len(left) else []
            except NOT_THERE:
                if not shared.renew() or known == (shared.erased.count, shared.renewals):
                    raise

    def expect(self, access: Access) -> None:
        """Say in what order the rows will be read, so that the reader keeps the right parts of the index."""
        if access != self._access:
            self._access = access
            self._readers = {}

    @property
    def is_local(self) -> bool:
        return self.shared.is_local

    @property
    def null(self) -> Null:
        return self.shared.null

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the selected samples by their content, wherever the set is stored."""
        digest = self._digest_of_fragments()
        digest.update(self._selection.identity())
        return digest.hexdigest()

    @cached_property
    def sketch(self) -> bytes:
        return sketch_of(self.selected_rows())

    @cached_property
    def whole_fingerprint(self) -> str:
        """Identifies the stored samples, whichever of them are selected."""
        return self._digest_of_fragments().hexdigest()

    @property
    def train_stats(self) -> dict[str, dict[str, float]]:
        """The scores' statistics over the whole train split, or over this split in a set without one."""
        if self.shared.train_stats is None:
            name = "train" if "train" in self.manifest.splits else self.name
            self.shared.train_stats = Table(self.root, self.manifest, name, self.cache).index.stats
        return self.shared.train_stats

    @property
    def has_every_row(self) -> bool:
        return len(self) == self.split.rows

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        """The rows of the samples with these numbers."""
        return self._selection.rows_of(numbers)

    def numbers_of(self, rows: np.ndarray) -> np.ndarray:
        """The numbers of the selected samples that have these rows."""
        return self._selection.count_before(rows)

    def row_runs(self) -> Runs:
        """The selected rows, without a value for each."""
        return self._selection.runs()

    def selected_rows(self) -> np.ndarray:
        return self.rows_of(np.arange(len(self)))

    def selected(self, column: np.ndarray) -> np.ndarray:
        """The selected samples' values, out of a column with a value for every row."""
        return self._selection.of(column)

    def _digest_of_fragments(self) -> xxh3_64:
        digest = xxh3_64(self.schema.resolution_tag.encode())
        for fragment in self.fragments:
            for group in fragment.groups:
                digest.update(group.content.encode())
                if group.rows:
                    digest.update(group.rows.checksums.encode())
        return digest

    def _new_reader(self) -> SampleReader:
        shards = self._pool.shards(self.shared, self.cache, self._access)
        return SampleReader(self.split, self.schema, self._selection, shards)


def _refuse_lost_where(table: Table) -> np.ndarray:
    raise WdsgenError(
        f"{table} was pickled, so its `where` cannot be applied to another version. "
        f"Open it again with version={table.manifest.version}."
    )
