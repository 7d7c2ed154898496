"""The locations: the part of the index that says where each sample's bytes lie.

A rank reads only the stretches of them that its own samples lie in.
"""

import threading
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from wdsgen.format.fragments import ColumnGroup, Fragment, Layout, Shard
from wdsgen.format.location_rows import location_dtype, read_rows
from wdsgen.format.sidefiles import SideFile, SideFileReader
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location
from wdsgen.storage.ranges import plan_ranges

_CACHED_BYTES = 80 << 20
_MOST_SLOTS = 1 << 14
_FEWEST_CACHED_ROWS = 8
_ROWS_AT_ONCE = 1 << 14
_BYTES_AT_ONCE = 4 << 20
"""Pages are copied on their way into the cache, and a worker keeps the memory that it has once used."""


class Access(NamedTuple):
    """How a reader goes through a set. That decides how much of a large index is worth reading at once."""

    streams: float = 1
    """How many places it is reading on from at any time."""
    run: float = float("inf")
    """About how many adjacent rows each of those goes through before it jumps."""


class Records(NamedTuple):
    """Where some samples' records lie, in column groups that have the same fields."""

    layout: Layout
    places: np.ndarray
    """Which of the rows that were asked for they are."""
    locations: np.ndarray
    """`shard` is a number in `Locator.shards`, and `start` is 0 for a member that a later group replaces."""


class Locator:
    """The locations of some fragments as one table, with the rows of their `Catalog`. Safe for threads."""

    def __init__(
        self, root: Location, fragments: Sequence[Fragment], cache: Cache | None, access: Access
    ) -> None:
        self.shards: list[Shard] = []
        self._starts = np.cumsum([0, *(fragment.rows for fragment in fragments)])
        pages: dict[tuple[object, ...], _Pages] = {}
        self._patches: dict[_Pages, _Patches] = {}
        known: dict[tuple[int, int, int, bool], _Pages] = {}  # spares most groups a look into their layout
        for number, fragment in enumerate(fragments):
            for depth, group in enumerate(fragment.groups):
                if not (file := group.locations):
                    continue
                layout, is_patch = group.layout, group.rows is not None
                form = (id(layout), depth, file.page_size, is_patch)
                if (layer := known.get(form)) is None:
                    kind = (layout.keys, layout.stacked, location_dtype(layout), *form[1:])
                    if kind not in pages:
                        pages[kind] = _Pages(root, cache, layout, file.page_size, depth)
                    layer = known[form] = pages[kind]
                layer.add(number, file, len(self.shards))
                if is_patch:
                    self._patches.setdefault(layer, _Patches(root, cache)).add(self._starts[number], group)
                self.shards += group.shards
        self._layers = sorted(pages.values(), key=lambda one: -one.depth)
        for one in self._layers:
            one.measure(len(fragments))
        total = sum(one.size for one in self._layers)
        for one in self._layers:
            one.start_cache(_CACHED_BYTES * one.size // total, access)

    def locate(self, rows: np.ndarray, keys: Collection[str] | None = None) -> list[Records]:
        """The records of each row's first group, and of the others that have any of these batch keys."""
        numbers = np.searchsorted(self._starts, rows, "right") - 1
        within = rows - self._starts[numbers]
        found: list[Records] = []
        given: dict[str, np.ndarray] = {}
        for layer in self._layers:
            layout = layer.layout
            if layer.depth and keys is not None and not any(key in keys for key in layout.keys):
                continue
            if layer in self._patches:
                entries = self._patches[layer].entries(rows)
            else:
                places = np.flatnonzero(layer.file_numbers[numbers] >= 0)
                entries = [(places, within[places])] if len(places) else []
            for places, own in entries:
                locations = layer.read(numbers[places], own)
                if "group" not in layout.keys and len(self._starts) > 2:  # each sample is a group of its own
                    locations["group"] = rows[places]
                found.append(Records(layout, places, locations))
                if given or layer.depth:
                    _hide_replaced(found[-1], given, len(rows))
        return found


def _hide_replaced(records: Records, given: dict[str, np.ndarray], count: int) -> None:
    """A later record's member replaces the field with all its variants.

    Args:
        given: By batch key, which samples have it from a later record. These records are added to it.
    """
    layout, places, locations = records
    starts = locations["start"]
    for i, key in enumerate(layout.plain_keys):
        if key in given:
            starts[given[key][places], i] = 0
    if layout.key_size:  # a fragment's first group, which hides nothing
        return
    for i, key in enumerate(layout.keys):
        if key == layout.plain_keys[i]:
            given.setdefault(key, np.zeros(count, bool))[places[starts[:, i] > 0]] = True


class _Patches:
    """Which entries the patches of one layer have for which rows. It reads that when it is first asked."""

    def __init__(self, root: Location, cache: Cache | None) -> None:
        self._root, self._cache = root, cache
        self._groups: list[tuple[int, ColumnGroup]] = []

    def add(self, first_row: int, group: ColumnGroup) -> None:
        self._groups.append((first_row, group))

    def entries(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Places among `rows` with the latest entry of each, then with the entry before that, and so on."""
        patched, numbers = self._sorted
        ends, places, found = np.searchsorted(patched, rows, "right") - 1, np.arange(len(rows)), []
        while (is_hit := (ends >= 0) & (patched[ends] == rows[places])).any():
            ends, places = ends[is_hit], places[is_hit]
            found.append((places, numbers[ends]))
            ends = ends - 1
        return found

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The patched rows in ascending order, and the number of each one's entry in its patch."""
        parts = [
            group.patched_rows(self._root, self._cache).astype(np.int64) + first
            for first, group in self._groups
        ]
        rows, numbers = np.concatenate(parts), np.concatenate([np.arange(len(part)) for part in parts])
        order = np.argsort(rows, kind="stable")
        return rows[order], numbers[order]


class _Pages:
    """The locations of all column groups that have one form of row, and a cache of their pages.

    A page is the one that the manifest has a checksum for, unless the cache could not keep one of those for
    each stream. Then it is shorter, down to single rows that are not kept.
    """

    def __init__(
        self, root: Location, cache: Cache | None, layout: Layout, page_size: int, depth: int
    ) -> None:
        self.layout, self.depth = layout, depth
        self._root, self._cache = root, cache
        self._dtype = location_dtype(layout)
        # As opaque bytes, since numpy copies a structured row field by field.
        self._opaque = np.dtype(f"V{self._dtype.itemsize}")
        self._stored_rows = page_size // self._dtype.itemsize
        self._fragments: list[int] = []
        self._shards_before: list[int] = []
        self._files: list[SideFile] = []
        self._readers: dict[int, SideFileReader] = {}

    def add(self, fragment: int, file: SideFile, first_shard: int) -> None:
        self._fragments.append(fragment)
        self._files.append(file)
        self._shards_before.append(first_shard)

    def measure(self, fragments: int) -> None:
        """Call it when all files have been added, with the number of the split's fragments."""
        numbers, itemsize = np.array(self._fragments), self._dtype.itemsize
        self.file_numbers = np.full(fragments, -1)
        """For each fragment, the number of its file, or -1 if it has no such group."""
        self.file_numbers[numbers] = np.arange(len(numbers))
        self._first_shards = np.zeros(fragments, np.uint32)
        self._first_shards[numbers] = self._shards_before
        self._lengths = np.array([file.size for file in self._files]) // itemsize
        # After many small appends, whole pages would be nearly all padding.
        self._stored_rows = min(self._stored_rows, max(int(self._lengths.max()), _FEWEST_CACHED_ROWS))
        self._page_rows = self._stored_rows
        self.size = int((-(-self._lengths // self._page_rows)).sum()) * self._page_rows * itemsize

    def start_cache(self, size: int, access: Access) -> None:
        itemsize = self._dtype.itemsize
        if size < self.size and self.layout.has_full_index:
            # From a disk, rows that nobody wants cost more than further reads do.
            most = min(size / itemsize / access.streams / 2, 2 * access.run if self._root.is_local else size)
            is_worth_keeping = most >= _FEWEST_CACHED_ROWS and 2 * access.streams <= _MOST_SLOTS
            self._page_rows = min(int(most), self._stored_rows) if is_worth_keeping else 1
        self._edges = np.concatenate([[0], np.cumsum(-(-self._lengths // self._page_rows))])
        """The number of each file's first page among all these."""
        slots = min(max(size // (self._page_rows * itemsize), 1), self._edges[-1])
        slots = slots if self._page_rows == self._stored_rows else min(slots, _MOST_SLOTS)
        self._memory = np.empty((slots, self._page_rows), self._opaque)
        self._page_in_slot = np.full(slots, -1)
        self._sort_slots()
        self._last_use = np.zeros(slots, np.int64)
        self._clock = 0
        self._lock = threading.Lock()

    def read(self, fragments: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A copy of these rows, each numbered within its fragment."""
        pages, within = np.divmod(rows, self._page_rows)
        pages += self._edges[self.file_numbers[fragments]]
        if self._page_rows == 1:
            distinct, places = np.unique(pages, return_inverse=True)
            found = self._fetch(distinct)[places, 0]
        else:
            with self._lock:
                found = self._read_through_cache(pages, within)
        locations = found.view(self._dtype)
        locations["shard"] += self._first_shards[fragments]
        return locations

    def _read_through_cache(self, pages: np.ndarray, within: np.ndarray) -> np.ndarray:
        slots = self._slots_of(pages)
        if slots.min() >= 0:
            self._touch(slots)
            return self._memory[slots, within]
        found, distinct = np.empty(len(pages), self._opaque), np.unique(pages)
        for first in range(0, len(distinct), len(self._memory)):  # as many as the cache holds at once
            some = distinct[first : first + len(self._memory)]
            slots = self._slots_of(some)
            self._touch(slots[slots >= 0])
            self._load(some[slots < 0])
            chosen = (pages >= some[0]) & (pages <= some[-1])
            found[chosen] = self._memory[self._slots_of(pages[chosen]), within[chosen]]
        return found

    def _slots_of(self, pages: np.ndarray) -> np.ndarray:
        """-1 for a page that is not kept. A table with a place for each page would grow with the set."""
        if len(self._memory) == self._edges[-1]:
            return self._page_in_slot[pages]
        places = np.searchsorted(self._sorted_pages, pages, "right") - 1
        return np.where(self._sorted_pages[places] == pages, self._sorted_slots[places], -1)

    def _sort_slots(self) -> None:
        if len(self._memory) < self._edges[-1]:
            self._sorted_slots = np.argsort(self._page_in_slot)
            self._sorted_pages = self._page_in_slot[self._sorted_slots]

    def _touch(self, slots: np.ndarray) -> None:
        self._clock += 1
        self._last_use[slots] = self._clock

    def _load(self, pages: np.ndarray) -> None:
        """Into the slots that have gone unused the longest. With room for all, each has its own."""
        if not len(pages):
            return
        slots = pages
        if len(self._memory) < self._edges[-1]:
            slots = np.argpartition(self._last_use, len(pages) - 1)[: len(pages)]
        self._page_in_slot[slots] = -1  # in case a read fails half way
        self._sort_slots()
        count = max(_BYTES_AT_ONCE // self._memory[0].nbytes, 1)
        for first in range(0, len(pages), count):
            self._memory[slots[first : first + count]] = self._fetch(pages[first : first + count])
        self._page_in_slot[slots], self._last_use[slots] = pages, self._clock
        self._sort_slots()

    def _fetch(self, pages: np.ndarray) -> np.ndarray:
        """[pages, rows] of these pages, which are ascending. A file's last page is filled only in part."""
        length, files = self._page_rows, np.searchsorted(self._edges, pages, "right") - 1
        firsts, ends = plan_ranges(
            pages, pages + 1, apart=np.diff(files) != 0, longest=max(_ROWS_AT_ONCE // length, 1)
        )
        files = files[firsts]
        starts = (pages[firsts] - self._edges[files]) * length
        stops = np.minimum(starts + (ends - firsts) * length, self._lengths[files])
        runs = map(_Run, files.tolist(), firsts.tolist(), map(range, starts.tolist(), stops.tolist()))
        # A local file is opened once for all its runs, and remote runs are requested side by side.
        is_local = self._root.is_local
        jobs = [list(own) for _, own in groupby(runs, lambda run: run.file if is_local else run.place)]
        found = np.empty((len(pages), length), self._opaque)
        results = ordered_map(self._read, jobs, threads=0 if is_local or len(jobs) < 2 else 16, ahead=32)
        for job, rows in zip(jobs, results, strict=True):
            found.reshape(-1)[job[0].place * length :][: len(rows)] = rows
        return found

    def _read(self, runs: Sequence["_Run"]) -> np.ndarray:
        """Read some runs of one file."""
        number, size = runs[0].file, self._dtype.itemsize
        if number not in self._readers:
            self._readers[number] = SideFileReader(self._root, self._files[number], self._cache)
        file = self._readers[number]
        if self._page_rows == self._stored_rows:
            data = b"".join(file.read(run.rows.start * size, run.rows.stop * size) for run in runs)
        else:
            data = read_rows(file, self._dtype, [run.rows for run in runs])
        return np.frombuffer(data, self._opaque)


class _Run(NamedTuple):
    """Adjacent pages of one file."""

    file: int
    place: int
    """The place of its first page among the pages that are fetched."""
    rows: range
