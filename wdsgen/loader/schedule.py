"""One rank's steps: the plan, in terms of the sets' rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.loader.items import Items
from wdsgen.loader.mixture import Mixture
from wdsgen.loader.summary import BucketSummary, Summary
from wdsgen.plan.deal import Dealer, Hand
from wdsgen.plan.epoch import PLAN_VERSION, Bucket, Plan, Share, apportion
from wdsgen.plan.hashing import derive
from wdsgen.plan.lanes import block_length, cell_length
from wdsgen.runtime.arguments import Size, counted
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.batching import Batching, Label

_GROUP_BITS = 24
"""A sample's slot is its group's slot, and then its place in the group."""


class Step(NamedTuple):
    """The samples of one batch."""

    epoch: int
    number: int
    key: int
    label: Label
    rows: np.ndarray
    slots: np.ndarray
    repeats: np.ndarray
    """As in `Hand`."""
    sets: np.ndarray | None = None
    """In a mixture, which set each row is of."""
    copies: np.ndarray | None = None
    """In a mixture, which of the epoch's passes through its set each row is of."""


class Schedule:
    def __init__(
        self,
        sets: Sequence[Items],
        mixture: Mixture | None,
        batching: Batching,
        *,
        world_size: int,
        seed: int,
        shuffle: bool | str,
    ) -> None:
        self.world_size = world_size
        self._sets, self._is_mixture, self._batching = sets, mixture is not None, batching
        self._seed, self._shuffle = seed, shuffle
        self._starts = np.cumsum([0, *(items.count for items in sets)])
        sizes = [items.count - items.outliers for items in sets]
        self._counts = mixture._counts(sizes) if mixture and any(sizes) else sizes
        shares: dict[Label, list[Share]] = {}
        for items, start, count in zip(sets, self._starts, self._counts, strict=False):
            labels = sorted(items.buckets, key=_order)
            parts = _spread(count, [len(items.buckets[label]) for label in labels])
            for label, part in zip(labels, parts, strict=True):
                members = items.buckets[label] + start if start else items.buckets[label]
                shares.setdefault(label, []).append(Share(members, part))
        self._labels = [label for label in sorted(shares, key=_order) if any(s.count for s in shares[label])]
        buckets = [self._bucket(label, shares[label]) for label in self._labels]
        drop = batching._tail == "drop"
        self._plan = Plan(buckets, int(self._starts[-1]), seed=seed, shuffle=bool(shuffle), drop=drop)
        self._length = len(self._plan)
        self._check()

    def __len__(self) -> int:
        return self._length

    @property
    def largest_batch(self) -> float:
        """About how many samples a rank gets in a step, at most."""
        items = max(bucket.slots for bucket in self._plan.buckets) * self._batching._copies / self.world_size
        return items * max(one.samples_per_item for one in self._sets)

    def identity(self) -> dict[str, Any]:
        """All that a saved position depends on."""
        sizes = [bucket.slots * self._batching._copies for bucket in self._plan.buckets]
        data = [items.dataset._fingerprint for items in self._sets]
        return {
            "plan_version": PLAN_VERSION,
            "data": f"{derive(*data, *self._counts):016x}",
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batching": self._batching._identity(),
            "global_batch_size": sizes[0] if len(set(sizes)) == 1 else " ".join(map(str, sizes)),
        }

    def steps(self, rank: int, epoch: int, start: int) -> Iterator[Step]:
        batching = self._batching
        dealer = Dealer(
            rank, self.world_size, batching._tail == "short", batching._copies, batching._scatters
        )
        for number, (bucket, items) in enumerate(self._plan.walk(epoch, start), start):
            key = derive(self._seed, epoch, "step", number)
            hand = dealer.deal(items, self._plan.buckets[bucket].slots, key)
            yield Step(epoch, number, key, self._labels[bucket], *self._samples(hand))

    def summary(self) -> Summary:
        batching, rows = self._batching, []
        for label, bucket, steps in zip(self._labels, self._plan.buckets, self._plan.steps, strict=True):
            rest = bucket.count % bucket.slots
            dealt = rest * (batching._copies if batching._scatters else 1)
            padding = {"pad": bucket.slots - rest, "short": max(self.world_size - dealt, 0), "drop": 0}
            rows.append(
                BucketSummary(
                    name=str(label),
                    samples=bucket.count,
                    batch_size=bucket.slots * batching._copies // self.world_size,
                    steps=steps,
                    padded=padding[batching._tail] if rest else 0,
                    dropped=rest if batching._tail == "drop" else 0,
                )
            )
        outliers = sum(items.outliers for items in self._sets)
        return Summary(len(self), self.world_size, rows, batching._unit, outliers)

    def _bucket(self, label: Label, shares: list[Share]) -> Bucket:
        slots = self._batching._slots(label, self.world_size)
        # The rows of a stacked group lie together, so a block of them would be a batch of one prompt.
        has_rows = self._batching._unit == "samples" and any(s.dataset._entry.stacked for s in self._sets)
        if self._shuffle == "full" or has_rows:
            return Bucket(shares, slots)
        item_bytes = max(items.sample_bytes * items.samples_per_item for items in self._sets)
        block = block_length(sum(share.count for share in shares), slots, item_bytes)
        return Bucket(shares, slots, block, cell_length(item_bytes))

    def _samples(self, hand: Hand) -> tuple[Any, ...]:
        """The last five fields of a `Step`."""
        items, slots, repeats = hand
        if not self._is_mixture and not self._batching._whole_groups:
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
        return rows, slots << _GROUP_BITS | within, repeats, *((sets, copies) if self._is_mixture else ())

    def _check(self) -> None:
        batching, unit = self._batching, self._batching._unit
        pairs = zip(self._labels, self._plan.buckets, strict=True)
        small = [(label, bucket) for label, bucket in pairs if bucket.count < bucket.slots]
        sizes = [
            f"{'the set' if label == Label() else label} has {counted(bucket.count, unit[:-1])}, "
            f"and a step takes {bucket.slots:,}"
            for label, bucket in small
        ]
        listed = "; ".join(sizes[:5]) + (f"; and {len(small) - 5} more" if len(small) > 5 else "")
        if not self._plan.buckets:
            raise WdsgenError("An epoch would have no batches: no image fits an aspect bucket. Add buckets.")
        if not len(self):
            raise WdsgenError(
                f"An epoch would have no batches, for there are too few {unit}: {listed}. "
                f'Lower the batch size{", raise k," if batching._copies > 1 else ""} or pass tail="pad".'
            )
        if small:
            fate = {
                "pad": "is padded with repeats",
                "drop": "is never trained on",
                "short": "gives a short batch",
            }
            warn(f"A bucket that is smaller than one global batch {fate[batching._tail]}: {listed}.")


def _order(label: Label) -> tuple[Size, Size]:
    return label.crop or (0, 0), label.grid or (0, 0)


def _spread(count: int, sizes: list[int]) -> list[int]:
    """Share a set's `count` among its buckets by their sizes, and leave none out if possible."""
    copies, rest = divmod(count, sum(sizes) or 1)
    if not rest:
        return [copies * size for size in sizes]
    least = int(not copies and rest >= len(sizes))
    extra = apportion(rest - least * len(sizes), [size - least for size in sizes])
    return [copies * size + least + more for size, more in zip(sizes, extra, strict=True)]
