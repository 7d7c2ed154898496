"""One rank's steps: the plan, in terms of the sets' rows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.format.locations import Access
from wdsgen.loader.mixture import Mixture
from wdsgen.loader.position import PLAN_VERSION
from wdsgen.loader.schedule.items import Items
from wdsgen.loader.schedule.shapes import OUTLIER, TOO_SHORT, UNASKED
from wdsgen.loader.schedule.summary import BucketSummary, Summary
from wdsgen.plan.hashing import derive
from wdsgen.plan.shares import Share, rotating_counts
from wdsgen.plan.slices import RankSlice
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import Context
from wdsgen.stages.batching.buckets import BucketKey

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


class Schedule:
    """Turns a plan's items into the rows that a rank reads. A subclass makes the plan.

    Args:
        sorts_blocks: Sort a single set's blocks however many they are, because a saved state has that order.
    """

    def __init__(
        self,
        sets: Sequence[Items],
        mixture: Mixture | None,
        batching: Any,
        *,
        world_size: int,
        seed: int,
        shuffle: bool | str,
        sorts_blocks: bool = False,
    ) -> None:
        self.world_size = world_size
        self._sets, self._is_mixture, self._batching = sets, mixture is not None, batching
        self._seed, self._shuffle, self._sorts_blocks = seed, shuffle, sorts_blocks
        self._starts = np.cumsum([0, *(items.count for items in sets)])
        self._left_out = sum((items.left_out for items in sets), Counter[str]())
        sizes = [items.count - items.left_out.total() for items in sets]
        if not any(sizes):
            if OUTLIER in self._left_out:
                cause = "no sample fits an aspect bucket. Add buckets"
            else:
                cause = "every video is too short. Lower decode's frames"
            raise WdsgenError(f"An epoch would have no batches: {cause}.")
        self._counts = mixture.counts(sizes) if mixture else sizes
        self._length = self._make_plan()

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
        """All that a saved position depends on."""
        data = [items.table.fingerprint for items in self._sets]
        return {
            "plan_version": PLAN_VERSION,
            "data": f"{derive(*data, *self._counts):016x}",
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batching": self._batching.identity(),
        }

    def steps(self, rank: int, epoch: int, start: int) -> Iterator[Step]:
        epoch_key = derive(self._seed, epoch, "epoch")
        for number, (bucket_key, part) in enumerate(self._slices(rank, epoch, start), start):
            yield Step(
                epoch, number, self._step_key(epoch, number), epoch_key, bucket_key, *self._samples(part)
            )

    def summary(self, epoch: int) -> Summary:
        left_out = self._left_out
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

    def _shares(self) -> dict[BucketKey, list[Share]]:
        """What the sets give to each bucket that ever gets anything, in the buckets' order."""
        shares: dict[BucketKey, list[Share]] = {}
        for items, start, count in zip(self._sets, self._starts.tolist(), self._counts, strict=False):
            bucket_keys = sorted(items.buckets, key=_order)
            sizes = [len(items.buckets[bucket_key]) for bucket_key in bucket_keys]
            if not sizes:
                continue
            for bucket_key, counts in zip(bucket_keys, rotating_counts(count, sizes), strict=True):
                shares.setdefault(bucket_key, []).append(Share(items.buckets[bucket_key], counts, start))
        used = (key for key in shares if any(np.any(share.counts) for share in shares[key]))
        return {key: shares[key] for key in sorted(used, key=_order)}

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


def _order(key: BucketKey) -> tuple[Any, ...]:
    return key.crop or (0, 0), key.grid or (0, 0), key.shapes, key.clip or 0
