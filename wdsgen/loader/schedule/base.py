"""One rank's steps: the plan, in terms of the sets' rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from wdsgen.format.locations import Access
from wdsgen.loader.schedule.absent import packed
from wdsgen.loader.schedule.items import Items
from wdsgen.loader.schedule.progress import ByBucket, Progress
from wdsgen.loader.schedule.shapes import OUTLIER, TOO_SHORT, UNASKED
from wdsgen.loader.schedule.summary import BucketSummary, Summary
from wdsgen.loader.state import PLAN_VERSION, SORTED_BLOCKS
from wdsgen.loader.versions import described
from wdsgen.plan.hashing import derive
from wdsgen.plan.ranges import NOTHING, Ranges
from wdsgen.plan.shares import Share, rotating_counts
from wdsgen.plan.slices import RankSlice
from wdsgen.stages.base import Context
from wdsgen.stages.batching.buckets import BucketKey, bucket_order

_GROUP_BITS = 24
"""A sample's slot is its group's slot, and then its place in the group."""


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` has left out of a step."""

    key: str
    epoch: int
    step: int
    error: str


class Step(NamedTuple):
    """The samples of one batch."""

    epoch: int
    number: int
    key: int
    epoch_key: int
    bucket_key: BucketKey
    rows: np.ndarray
    slots: np.ndarray
    repeats: np.ndarray
    """-1 for a real sample. Padding is numbered from 0, as in `RankSlice`."""
    sets: np.ndarray | None = None
    """In a mixture, the number of each row's set."""
    copies: np.ndarray | None = None
    """In a mixture, the number of the epoch's pass through its set that each row belongs to."""
    skipped: tuple[Skipped, ...] = ()
    first: int = 0
    """The number of the first step of its segment of the epoch."""

    @property
    def context(self) -> Context:
        return Context(self.key, self.slots, epoch_key=self.epoch_key)

    @property
    def items(self) -> np.ndarray:
        """Where a batch is made of whole groups, a number that the samples of each have in common."""
        return self.slots >> _GROUP_BITS

    def take(self, places: np.ndarray | list[int]) -> "Step":
        """The same step with only the samples at these places."""
        arrays = {name: one[places] for name, one in self._asdict().items() if isinstance(one, np.ndarray)}
        return self._replace(**arrays)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Terms:
    """What decides a plan, apart from its sets and its batching stage."""

    seed: int
    shuffle: bool | str
    world_size: int
    counts: list[int]
    """How many items a whole epoch takes of each set."""
    mixture: str | None
    """The identity of the mixture that gave those. None for a single set."""
    sorts_blocks: bool = False
    """Sort a single set's blocks however many they are, because a saved state has that order."""
    small_blocks: bool | None = None
    """Whether blocks are made small, for a set in class order. None leaves that to the sets."""
    saved: Mapping[str, Any] | None = None
    """A saved segment that is planned again. Its batch sizes take the place of the stage's."""
    keys: Sequence[BucketKey] | None = None
    """The order of the buckets, where sets that are absent have some."""

    @classmethod
    def of_record(cls, record: Mapping[str, Any], own: "Terms") -> "Terms":
        """A saved segment's. `own` are the Loader's."""
        return replace(
            own,
            world_size=record["world_size"] or 1,
            counts=record["counts"],
            mixture=record["mixture"],
            sorts_blocks=record["plan_version"] == SORTED_BLOCKS,
            small_blocks=bool(record["small_blocks"]),
            saved=record,
        )


class Schedule:
    """Turns a plan's items into the rows that a rank reads. A subclass makes the plan.

    Args:
        owed: For each set, the items that are left of an epoch. By default, every epoch is planned whole.
        segment: With `owed`, which of its epoch's segments this is.
    """

    _plan: Any

    def __init__(
        self,
        sets: Sequence[Items],
        batching: Any,
        terms: Terms,
        owed: Sequence[ByBucket] | None = None,
        segment: int = 0,
    ) -> None:
        self.terms, self.world_size = terms, terms.world_size
        self._sets, self._is_mixture, self._batching = sets, terms.mixture is not None, batching
        self._seed = derive(terms.seed, "segment", segment) if segment else terms.seed
        self._shuffle, self._counts, self._owed = terms.shuffle, terms.counts, owed
        self._starts = np.cumsum([0, *(items.count for items in sets)])
        self._keys = terms.keys or sorted({key for items in sets for key in items.buckets}, key=bucket_order)
        self._length = self._make_plan() if owed is None or any(any(one.values()) for one in owed) else 0

    def with_terms(self, terms: Terms) -> Self:
        return self if terms == self.terms else type(self)(self._sets, self._batching, terms)

    def of_rest(self, terms: Terms, owed: Sequence[ByBucket], segment: int) -> Self:
        """The schedule of the same sets and stages for what is left of an epoch."""
        return type(self)(self._sets, self._batching, terms, owed, segment)

    def check(self) -> None:
        """Refuse a whole epoch that cannot be trained on, and warn of what a user would not expect."""

    def __len__(self) -> int:
        return self._length

    @property
    def samples(self) -> float:
        """About how many samples a rank gets in an epoch."""
        pairs = zip(self._sets, self._counts, strict=True)
        total = sum(count * items.samples_per_item for items, count in pairs)
        return total * self._batching.copies / self.world_size

    def batch_sizes(self) -> dict[BucketKey, float]:
        """For each bucket, about how many samples a rank gets in a step."""
        raise NotImplementedError

    @property
    def access(self) -> Access:
        """How a rank goes through the sets."""
        return Access(math.inf, 1)

    def identity(self) -> dict[str, Any]:
        """All that a saved position in a whole epoch depends on."""
        data = [items.table.fingerprint for items in self._sets]
        order = {"data": f"{derive(*data, *self._counts):016x}", "seed": self._seed, "shuffle": self._shuffle}
        return order | self.settings()

    def settings(self) -> dict[str, Any]:
        """How it makes batches, under the keys in `state.SETTINGS`."""
        return {"plan_version": PLAN_VERSION, "batching": self._batching.identity()}

    def record(self) -> dict[str, Any]:
        """All that it takes to make this plan again, given the Loader's seed, shuffle, stages and sets."""
        return self._record

    def planned(self, epoch: int) -> list[Progress]:
        """Each set's progress before the first step of a whole epoch."""
        members = self._plan.members(epoch)
        owed = self._by_set((one.share, one.image(Ranges.below(len(one)))) for one in members)
        earlier = self._by_set((one.share, one.earlier) for one in members)
        return [Progress(items, {}, *parts) for items, *parts in zip(self._sets, owed, earlier, strict=True)]

    def used(self, epoch: int, steps: int) -> list[dict[BucketKey, Ranges]]:
        """For each set, the items that the first steps take, on all ranks together."""
        return self._by_set(self._plan.used(epoch, steps) if steps else ())

    def steps(self, rank: int, epoch: int, start: int, first: int = 0) -> Iterator[Step]:
        """From its own step `start` on. Its step 0 is the epoch's step `first`."""
        epoch_key = derive(self.terms.seed, epoch, "epoch")
        for number, (bucket_key, part) in enumerate(self._slices(rank, epoch, start), start):
            key = self._step_key(epoch, number)
            step = Step(epoch, first + number, key, epoch_key, bucket_key, *self._samples(part))
            yield step._replace(first=first) if first else step

    def summary(self, epoch: int) -> Summary:
        left_out = sum((items.left_out for items in self._sets), Counter[str]())
        counts = (left_out[OUTLIER], left_out[TOO_SHORT], left_out[UNASKED])
        return Summary(len(self), self.world_size, self._summary_rows(epoch), self._batching.unit, *counts)

    def _make_plan(self) -> int:
        """Make the plan, and return the number of steps in an epoch."""
        raise NotImplementedError

    def _slices(self, rank: int, epoch: int, start: int) -> Iterator[tuple[BucketKey, RankSlice]]:
        raise NotImplementedError

    def _summary_rows(self, epoch: int) -> list[BucketSummary]:
        raise NotImplementedError

    def _step_key(self, epoch: int, number: int) -> int:
        return derive(self._seed, epoch, "step", number)

    def _tokens_in_outline(self) -> list[int]:
        return [0] * len(self._keys)

    @cached_property
    def _record(self) -> dict[str, Any]:
        sets = {"sets": [described(items.table) for items in self._sets], "counts": self._counts}
        outline = packed(self._outline()) if len(self._sets) > 1 else None
        return self.settings() | sets | {"mixture": self.terms.mixture, "outline": outline}

    def _outline(self) -> list[Any]:
        """What `with_absent` needs to stand in for any of the sets."""
        numbers, outlines = {key: number for number, key in enumerate(self._keys)}, []
        for number, items in enumerate(self._sets):
            keys = sorted(items.buckets, key=numbers.__getitem__)
            if self._owed is None:
                sizes = [len(items.buckets[key]) for key in keys]
            else:
                sizes = [self._owed[number].get(key, NOTHING).total for key in keys]
            gaps = np.diff([numbers[key] for key in keys], prepend=0).tolist()
            outlines.append([items.count, items.item_bytes, items.has_rows, gaps, sizes])
        return [self._tokens_in_outline(), outlines]

    def _by_set(self, parts: Iterable[tuple[Share, Ranges]]) -> list[dict[BucketKey, Ranges]]:
        found: list[dict[BucketKey, Ranges]] = [{} for _ in self._sets]
        for share, places in parts:
            number, key = share.name
            found[number][key] = places
        return found

    def _shares(self) -> dict[BucketKey, list[Share]]:
        """What the sets give to each bucket that ever gets anything, in the buckets' order."""
        shares: dict[BucketKey, list[Share]] = {key: [] for key in self._keys}
        order = {key: number for number, key in enumerate(self._keys)}
        for number, (items, start) in enumerate(zip(self._sets, self._starts.tolist(), strict=False)):
            keys = sorted(items.buckets, key=order.__getitem__)
            if self._owed is not None:
                for key in (key for key in keys if self._owed[number].get(key)):
                    chosen = self._owed[number][key]
                    shares[key].append(
                        Share(items.buckets[key], [chosen.total], start, chosen, (number, key))
                    )
            elif keys:
                counts = rotating_counts(self._counts[number], [len(items.buckets[key]) for key in keys])
                for key, own in zip(keys, counts, strict=True):
                    shares[key].append(Share(items.buckets[key], own, start, name=(number, key)))
        return {key: own for key, own in shares.items() if any(np.any(share.counts) for share in own)}

    def _samples(self, part: RankSlice) -> tuple[Any, ...]:
        """The fields of a `Step` from `rows` to `copies`."""
        items, slots, repeats = part
        if not self._is_mixture and not self._batching.takes_whole_groups:
            return self._sets[0].rows(items), slots, repeats
        copies, items = np.divmod(items.astype(np.int64), self._starts[-1])
        sets = np.searchsorted(self._starts, items, "right") - 1
        items, sizes = items - self._starts[sets], np.empty(len(items), np.int64)
        for number in set(sets.tolist()):
            sizes[sets == number] = self._sets[number].sizes(items[sets == number])
        items, slots, repeats, sets, copies = np.repeat([items, slots, repeats, sets, copies], sizes, axis=1)
        within = np.arange(len(items)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        rows = np.empty(len(items), np.int64)
        for number in set(sets.tolist()):
            rows[sets == number] = self._sets[number].rows(items[sets == number], within[sets == number])
        slots = slots << _GROUP_BITS | within
        if self._is_mixture:
            return rows, slots, repeats, sets, copies
        return rows, slots, repeats
