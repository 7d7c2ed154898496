"""What a plan orders: the samples or prompt groups of the sets, sorted into buckets on the index alone."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from wdsgen.loader.schedule.shapes import CHUNK, OUTLIER, TOO_SHORT, UNASKED, Shapes, Wanted
from wdsgen.plan.hashing import derive, uniform
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sequences import Numbers, Runs
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey, warn_of_short_videos

_SPOTS, _LAG = 16, 16
"""To tell whether a set is in class order, it is looked at in so many places, at samples so far apart."""


class Items:
    """One set's items, numbered in the order of their places, or in the source's order if `in_source_order`.

    A sample's place is its row, unless it was written anew and has that of its predecessor.

    Attributes:
        buckets: Each bucket's items, ascending.
        left_out: How many items are in no bucket, by the reason.
    """

    def __init__(self, table: Table, batching: Batching, wanted: Wanted, in_source_order: bool) -> None:
        if not len(table):
            raise WdsgenError(f"{table} has no samples that pass its `where`. Loosen the condition.")
        self.table, self.wanted = table, wanted
        self._takes_whole_groups, self._unit = batching.takes_whole_groups, batching.unit
        self.left_out: Counter[str] = Counter()
        self._firsts: np.ndarray | None = None
        """The number of each item's first sample, or None where the items are just the samples."""
        self._counts: np.ndarray | None = None
        """How many samples each item's group has, where the items are groups."""
        if batching.unit == "prompts" and (groups := table.index.column("group")) is not None:
            self._firsts, self._counts = _runs(groups)
            if len(np.unique(groups[self._firsts])) < len(self._firsts):
                raise WdsgenError(
                    f"The samples of a prompt group lie apart in {table}. "
                    "Write each group's samples together, in one shard."
                )
        if in_source_order and (positions := table.index.column("position")) is not None:
            self._rearrange(np.argsort(self._of_items(positions)))
        elif table.catalog.has_places:
            self._rearrange(np.argsort(self._of_items(table.selected(table.catalog.places())), kind="stable"))
        if (repeats := table.index.column("repeats")) is not None:
            self._rearrange(_passes(np.nan_to_num(self._of_items(repeats), nan=1).astype(np.int64)))
        self.count = len(table) if self._firsts is None else len(self._firsts)
        self.buckets = self._sorted_into_buckets(batching, Shapes(table, batching, wanted))

    @property
    def size(self) -> int:
        """How many items are in buckets."""
        return self.count - self.left_out.total()

    @cached_property
    def sample_bytes(self) -> float:
        """The mean bytes read for a sample. A stacked row also needs the fields that its group shares."""
        if self.table.schema.is_stacked:
            return int(self.table.reader.locate(np.zeros(1, np.int64)).extents()[:, 2].sum())
        return self.table.split.size / self.table.split.rows

    @property
    def samples_per_item(self) -> float:
        if self._counts is None or not self._takes_whole_groups:
            return 1
        return int(self._counts.sum()) / self.count

    @property
    def item_bytes(self) -> float:
        """The bytes that plans take an item to have. A correction of samples does not change them."""
        planned = self.table.split.planned_as
        return (planned.sample_bytes if planned else self.sample_bytes) * self.samples_per_item

    @property
    def has_rows(self) -> bool:
        """Whether the items are the rows of stacked records, so that neighbours have one prompt."""
        return self._unit == "samples" and (self.table.split.planned_as or self.table.schema).is_stacked

    @cached_property
    def is_in_class_order(self) -> bool:
        """Whether neighbours have one class far more often than others do, going by a few places."""
        table = self.table
        is_shuffled = table.manifest.provenance.get("options", {}).get("shuffle") and table.name == "train"
        fragments = table.split.planned_as.fragments if table.split.planned_as else len(table.fragments)
        if "cls" not in table.schema.fields or (is_shuffled and fragments == 1):
            return False
        spots = (np.arange(_SPOTS) + uniform(derive("spots"), np.arange(_SPOTS))) * self.count / _SPOTS
        items = (spots.astype(np.int64)[:, None] + np.arange(2 * _LAG)) % self.count
        classes = table.reader.locate(self.rows(items.ravel()), ["cls"]).classes.reshape(items.shape)
        near = np.mean(classes[:, :_LAG] == classes[:, _LAG:])
        far = np.mean([classes == np.roll(classes, shift, axis=0) for shift in range(1, _SPOTS)])
        return bool(near - far > (1 - far) / 2 > 0)

    def sizes(self, items: np.ndarray) -> np.ndarray:
        """How many samples each item has."""
        if self._counts is None or not self._takes_whole_groups:
            return np.ones(len(items), np.int64)
        return self._counts[items]

    def rows_at(self, places: Mapping[BucketKey, Ranges]) -> Ranges:
        """The rows of the items at these places of their buckets. A prompt has all rows of its group."""
        samples = Ranges.sum(Runs.of(self.buckets[key]).image(own) for key, own in places.items() if own)
        if self._firsts is not None:
            items = samples.written_out()
            firsts = self._firsts[items]
            samples = Ranges.of(firsts, firsts + (1 if self._counts is None else self._counts[items]))
        return self.table.row_runs().image(samples)

    def places_of(self, rows: Ranges) -> dict[BucketKey, Ranges]:
        """By bucket, the places of the items that have these rows. A sample's repeats share its times."""
        items = self.table.row_runs().places_of(rows)
        if items and self._firsts is not None:
            times = items.times(np.arange(len(self.table)))
            distinct, owners, repeats = np.unique(self._firsts, return_inverse=True, return_counts=True)
            order = np.argsort(owners, kind="stable")
            turns = np.empty(self.count, np.int64)
            turns[order] = np.arange(self.count) - np.repeat(np.cumsum(repeats) - repeats, repeats)
            times = times[distinct] if self._counts is None else np.maximum.reduceat(times, distinct)
            own = (times[owners] - turns + repeats[owners] - 1) // repeats[owners]
            items = Ranges.each(np.repeat(np.arange(self.count), own))
        return (
            {key: Runs.of(members).places_of(items) for key, members in self.buckets.items()} if items else {}
        )

    def rows(self, items: np.ndarray, within: np.ndarray | int = 0) -> np.ndarray:
        """The index's row for the sample `within` each item."""
        return self.table.rows_of((items if self._firsts is None else self._firsts[items]) + within)

    def origin(self, item: int) -> str:
        return self.table.catalog.cell("origin", int(self.rows(np.array([item]))[0]))

    def _rearrange(self, order: np.ndarray) -> None:
        self._firsts = order if self._firsts is None else self._firsts[order]
        self._counts = None if self._counts is None else self._counts[order]

    def _of_items(self, column: np.ndarray) -> np.ndarray:
        return column if self._firsts is None else column[self._firsts]

    def _sorted_into_buckets(self, batching: Batching, shapes: Shapes) -> dict[BucketKey, Numbers]:
        runs = shapes.runs() if self._firsts is None else None
        columns = map(self._of_items, shapes.columns()) if runs is None else iter(runs.T[1:].astype(np.int32))
        combinations, codes = _combinations(columns, self.count if runs is None else len(runs))
        keys = list(map(shapes.key_of, combinations))
        distinct = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        places = _places_of_each(codes, np.array([distinct[key] for key in keys]))
        del codes
        firsts = None if runs is None else np.cumsum(runs[:, 0]) - runs[:, 0]
        buckets: dict[BucketKey, Numbers] = {}
        for key, number in distinct.items():
            members = np.concatenate(places.pop(number))
            if isinstance(key, BucketKey):
                if runs is None or firsts is None:
                    buckets[key] = members
                else:
                    buckets[key] = Runs(firsts[members], runs[members, 0])
                continue
            self.left_out[key] = len(members)
            if key == TOO_SHORT:
                warn_of_short_videos(len(members), self.origin(members[0]))
            elif key == UNASKED:
                warn(
                    f"{counted(len(members), 'video')} of {self.table}, such as {self.origin(members[0])}, "
                    "are left out, since only pictures are decoded. For clips too, give decode frames=."
                )
        if batching.aspect and shapes.is_outlier is not None:
            is_outlier = self._of_items(shapes.is_outlier)
            if count := int(is_outlier.sum()):
                batching.aspect.warn_of_outliers(count, self.origin(int(is_outlier.argmax())))
        return buckets


def require_samples(sets: Sequence[Items]) -> None:
    if not any(one.size for one in sets):
        cause = "every video is too short. Lower decode's frames"
        if any(OUTLIER in one.left_out for one in sets):
            cause = "no sample fits an aspect bucket. Add buckets"
        raise WdsgenError(f"An epoch would have no batches: {cause}.")


def _places_of_each(codes: np.ndarray, numbers: np.ndarray) -> dict[int, list[np.ndarray]]:
    """For each value of `numbers[codes]`, where it occurs, ascending and in parts."""
    numbers = numbers.astype(np.min_scalar_type(len(numbers)))  # numpy sorts small integers by radix
    kind = np.int32 if len(codes) < 2**31 else np.int64
    places: dict[int, list[np.ndarray]] = {}
    for start in range(0, len(codes), CHUNK):
        part = numbers[codes[start : start + CHUNK]]
        order = np.argsort(part, kind="stable")
        firsts, _ = _runs(part[order])
        for first, own in zip(firsts, np.split((order + start).astype(kind), firsts[1:]), strict=True):
            places.setdefault(int(part[order[first]]), []).append(own)
    return places


def _combinations(columns: Iterator[np.ndarray], count: int) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The distinct rows of some int32 columns, and the number of each row among the distinct rows.

    Only two columns are in memory at a time.
    """
    codes = next(columns, None)
    if codes is None:
        return [()], np.zeros(count, np.int32)
    combinations: list[tuple[int, ...]] | None = None  # so far, a code is the first column's own value
    for column in columns:
        pairs = _number_pairs(codes, column)
        combinations = [(*(combinations[code] if combinations else [code]), value) for code, value in pairs]
    return combinations or [(code,) for code, _ in _number_pairs(codes, codes)], codes


def _number_pairs(codes: np.ndarray, column: np.ndarray) -> list[tuple[int, int]]:
    """Replace each code with a number for its pair with the column's value. Returns the pairs."""
    numbers: dict[int, int] = {}
    for start in range(0, len(codes), CHUNK):
        part = slice(start, start + CHUNK)
        pairs = codes[part].astype(np.int64) << 32 | column[part]
        firsts, counts = _runs(pairs)
        distinct, which = np.unique(pairs[firsts], return_inverse=True)
        found = np.array([numbers.setdefault(pair, len(numbers)) for pair in distinct.tolist()])
        codes[part] = np.repeat(found[which], counts)
    return [divmod(pair, 1 << 32) for pair in numbers]


def _passes(repeats: np.ndarray) -> np.ndarray:
    """Every item, then the items with two repeats or more, and so on. That keeps an item's repeats apart."""
    items = np.repeat(np.arange(len(repeats)), repeats)
    passes = np.arange(len(items)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    return items[np.argsort(passes, kind="stable")]


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its length."""
    firsts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    return firsts, np.diff(firsts, append=len(values))
