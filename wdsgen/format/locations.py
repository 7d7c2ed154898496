"""The locations: the part of the index that says where each sample's bytes lie.

They are read a page at a time, so that a rank reads only the pages of its own samples.
"""

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wdsgen.format.fragments import Fragment, Layout, Shard
from wdsgen.format.sidefiles import SideFile, SideFileReader
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location
from wdsgen.storage.ranges import plan_ranges

PAGE_ROWS = 1024
_CACHED_BYTES = 80 << 20
_PAGES_AT_ONCE = 16


def location_dtype(layout: Layout) -> np.dtype:
    count = len(layout.fields)
    own = [("row", "<u4"), ("row_start", "<u4"), ("row_size", "<u4"), ("row_checksum", "<u8")]
    return np.dtype(
        [
            *[("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8")],
            *[("group", "<i8"), ("cls", "<i8"), ("text_length", "<u4")],
            *[("start", "<u4", (count,)), ("bytes", "<u4", (count,))],
            *([("member_checksum", "<u8", (count,))] if layout.index_format > 1 else []),
            *(own if layout.stacked else []),
            *([("key", f"S{layout.key_size}")] if layout.key_size else []),
        ]
    )


class Records(NamedTuple):
    """Where some samples' records lie, in column groups that have the same fields."""

    layout: Layout
    places: np.ndarray
    """Which of the rows that were asked for they are."""
    locations: np.ndarray
    """`shard` is a number in `Locator.shards`, and `start` is 0 for a member that a later group replaces."""


class Locator:
    """The locations of some fragments as one table, with the rows of their `Catalog`. Safe for threads."""

    def __init__(self, root: Location, fragments: Sequence[Fragment], cache: Cache | None = None) -> None:
        self.shards: list[Shard] = []
        self._starts = np.cumsum([0, *(fragment.rows for fragment in fragments)])
        pages: dict[tuple[object, ...], _Pages] = {}
        dtypes: dict[int, np.dtype] = {}
        for number, fragment in enumerate(fragments):
            for depth, group in enumerate(fragment.groups):
                if not group.locations:
                    continue
                layout = group.layout
                if id(layout) not in dtypes:
                    dtypes[id(layout)] = location_dtype(layout)
                kind = (depth, layout.keys, layout.stacked, dtypes[id(layout)], group.locations.page_size)
                if kind not in pages:
                    pages[kind] = _Pages(
                        root, cache, layout, group.locations.page_size, depth, len(fragments)
                    )
                pages[kind].add(number, group.locations, len(self.shards))
                self.shards += group.shards
        self._layers = sorted(pages.values(), key=lambda one: -one.depth)
        self._is_layered = self._layers[0].depth > 0
        total = sum(one.size for one in self._layers)
        for one in self._layers:
            one.start_cache(_CACHED_BYTES * one.size // total)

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
            places = np.flatnonzero(layer.first_pages[numbers] >= 0)
            if not len(places):
                continue
            locations = layer.read(numbers[places], within[places])
            if "group" not in layout.keys and len(self._starts) > 2:  # each sample is a group of its own
                locations["group"] = rows[places]
            for i, key in enumerate(layout.keys) if self._is_layered else ():
                is_given = given.setdefault(key, np.zeros(len(rows), bool))
                locations["start"][is_given[places], i] = 0
                is_given[places] |= locations["start"][:, i] > 0
            found.append(Records(layout, places, locations))
        return found


class _Pages:
    """The locations of all column groups that have one form of row, and a cache of their pages."""

    def __init__(
        self, root: Location, cache: Cache | None, layout: Layout, page_size: int, depth: int, fragments: int
    ) -> None:
        self.layout, self.depth, self.size = layout, depth, 0
        self.first_pages = np.full(fragments, -1)
        """For each fragment, the number of its first page among all these, or -1 if it has no such group."""
        self._root, self._cache = root, cache
        self._dtype = location_dtype(layout)
        self._page_size = page_size
        self._page_rows = self._page_size // self._dtype.itemsize
        self._first_shards = np.zeros(fragments, np.uint32)
        self._files: list[SideFile] = []
        self._edges = [0]

    def add(self, fragment: int, file: SideFile, first_shard: int) -> None:
        pages = -(-file.size // self._page_size)
        self.first_pages[fragment], self._first_shards[fragment] = self._edges[-1], first_shard
        self._files.append(file)
        self._edges.append(self._edges[-1] + pages)
        self.size += pages * self._page_size

    def start_cache(self, size: int) -> None:
        slots = min(max(size // self._page_size, 1), self._edges[-1])
        # As opaque bytes, since numpy copies a structured row field by field.
        self._memory = np.empty((slots, self._page_rows), f"V{self._dtype.itemsize}")
        self._slot_of_page = np.full(self._edges[-1], -1, np.int32)
        self._page_in_slot = np.full(slots, -1)
        self._last_use = np.zeros(slots, np.int64)
        self._clock = 0
        self._lock = threading.Lock()

    def read(self, fragments: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A copy of these rows, each numbered within its fragment."""
        pages, within = np.divmod(rows, self._page_rows)
        pages += self.first_pages[fragments]
        with self._lock:
            slots = self._slot_of_page[pages]
            if slots.min() >= 0:
                self._touch(slots)
                found = self._memory[slots, within]
            else:
                found = self._read_uncached(pages, within)
        locations = found.view(self._dtype)
        locations["shard"] += self._first_shards[fragments]
        return locations

    def _read_uncached(self, pages: np.ndarray, within: np.ndarray) -> np.ndarray:
        found = np.empty(len(pages), self._memory.dtype)
        distinct = np.unique(pages)
        for first in range(0, len(distinct), len(self._memory)):  # as many as the cache holds at once
            some = distinct[first : first + len(self._memory)]
            slots = self._slot_of_page[some]
            self._touch(slots[slots >= 0])
            self._load(some[slots < 0])
            chosen = (pages >= some[0]) & (pages <= some[-1])
            found[chosen] = self._memory[self._slot_of_page[pages[chosen]], within[chosen]]
        return found

    def _touch(self, slots: np.ndarray) -> None:
        self._clock += 1
        self._last_use[slots] = self._clock

    def _load(self, pages: np.ndarray) -> None:
        """Read these pages into the slots that have gone unused the longest."""
        slots = np.argsort(self._last_use, kind="stable")[: len(pages)]
        evicted = self._page_in_slot[slots]
        self._slot_of_page[evicted[evicted >= 0]] = -1
        self._page_in_slot[slots] = -1
        for page, slot, rows in zip(pages.tolist(), slots.tolist(), self._fetch(pages), strict=True):
            self._memory[slot, : len(rows)] = rows
            self._slot_of_page[page], self._page_in_slot[slot] = slot, page
            self._last_use[slot] = self._clock

    def _fetch(self, pages: np.ndarray) -> Iterator[np.ndarray]:
        groups = np.searchsorted(self._edges, pages, "right") - 1
        firsts, ends = plan_ranges(pages, pages + 1, apart=np.diff(groups) != 0, longest=_PAGES_AT_ONCE)

        def read(run: tuple[int, int]) -> np.ndarray:
            group = int(groups[run[0]])
            file, first = self._files[group], int(pages[run[0]]) - self._edges[group]
            data = SideFileReader(self._root, file, self._cache).pages(first, first + run[1] - run[0])
            return np.frombuffer(data, self._memory.dtype)

        runs = list(zip(firsts.tolist(), ends.tolist(), strict=True))
        for rows in ordered_map(
            read, runs, threads=0 if self._root.is_local or len(runs) < 2 else 16, ahead=32
        ):
            yield from (rows[at : at + self._page_rows] for at in range(0, len(rows), self._page_rows))
