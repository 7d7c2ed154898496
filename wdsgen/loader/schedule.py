"""One rank's steps: the plan, in terms of the sets' rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.loader.items import Items
from wdsgen.loader.mixture import Mixture
from wdsgen.loader.summary import BucketSummary, Summary
from wdsgen.plan.epoch import PLAN_VERSION, Bucket, Plan, Share, apportion
from wdsgen.plan.hashing import derive
from wdsgen.plan.lanes import block_length, cell_length
from wdsgen.plan.slices import BatchSplitter, RankSlice
from wdsgen.runtime.arguments import Size, counted
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.batching import Batching, BucketKey

_LARGEST_BATCH = 1 << 22
_GROUP_BITS = 24
"""A sample's slot is its group's slot, and then its place in the group."""


class Step(NamedTuple):
    """The samples of one batch."""

    epoch: int
    number: int
    key: int
    bucket_key: BucketKey
    rows: np.ndarray
    slots: np.ndarray
    repeats: np.ndarray
    """As in `RankSlice`."""
    sets: np.ndarray | None = None
    """In a mixture, which set each row is of."""
    copies: np.ndarray | None = None
    """In a mixture, which of the epoch's passes through its set each row is of."""


class Schedule:
    """Joins the sets' buckets into one plan, and turns its items into the rows that a rank reads."""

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
        self._counts = mixture.counts(sizes) if mixture and any(sizes) else sizes
        shares: dict[BucketKey, list[Share]] = {}
        for items, start, count in zip(sets, self._starts, self._counts, strict=False):
            bucket_keys = sorted(items.buckets, key=_order)
            parts = _spread(count, [len(items.buckets[bucket_key]) for bucket_key in bucket_keys])
            for bucket_key, part in zip(bucket_keys, parts, strict=True):
                members = items.buckets[bucket_key] + start if start else items.buckets[bucket_key]
                shares.setdefault(bucket_key, []).append(Share(members, part))
        self._bucket_keys = [
            bucket_key
            for bucket_key in sorted(shares, key=_order)
            if any(s.count for s in shares[bucket_key])
        ]
        buckets = [self._bucket(bucket_key, shares[bucket_key]) for bucket_key in self._bucket_keys]
        self._sizes = Counter((key.crop, key.grid) for key in self._bucket_keys)
        drop = batching.tail == "drop"
        self._plan = Plan(buckets, int(self._starts[-1]), seed=seed, shuffle=bool(shuffle), drop=drop)
        self._length = len(self._plan)
        self._check()

    def __len__(self) -> int:
        return self._length

    @property
    def largest_batch(self) -> float:
        """About how many samples a rank gets in a step, at most."""
        items = max(bucket.slots for bucket in self._plan.buckets) * self._batching.copies / self.world_size
        return items * max(one.samples_per_item for one in self._sets)

    def identity(self) -> dict[str, Any]:
        """All that a saved position depends on."""
        sizes = [bucket.slots * self._batching.copies for bucket in self._plan.buckets]
        data = [items.table.fingerprint for items in self._sets]
        return {
            "plan_version": PLAN_VERSION,
            "data": f"{derive(*data, *self._counts):016x}",
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batching": self._batching.identity(),
            "global_batch_size": sizes[0] if len(set(sizes)) == 1 else " ".join(map(str, sizes)),
        }

    def steps(self, rank: int, epoch: int, start: int) -> Iterator[Step]:
        batching = self._batching
        splitter = BatchSplitter(
            rank, self.world_size, batching.tail == "short", batching.copies, batching.scatters
        )
        for number, (bucket, items) in enumerate(self._plan.walk(epoch, start), start):
            key = derive(self._seed, epoch, "step", number)
            own = splitter.split_batch(items, self._plan.buckets[bucket].slots, key)
            yield Step(epoch, number, key, self._bucket_keys[bucket], *self._samples(own))

    def summary(self) -> Summary:
        batching, rows = self._batching, []
        for bucket_key, bucket, steps in zip(
            self._bucket_keys, self._plan.buckets, self._plan.steps, strict=True
        ):
            rest = bucket.count % bucket.slots
            dealt = rest * (batching.copies if batching.scatters else 1)
            padding = {"pad": bucket.slots - rest, "short": max(self.world_size - dealt, 0), "drop": 0}
            rows.append(
                BucketSummary(
                    name=self._name(bucket_key),
                    samples=bucket.count,
                    batch_size=bucket.slots * batching.copies // self.world_size,
                    steps=steps,
                    padded=padding[batching.tail] if rest else 0,
                    dropped=rest if batching.tail == "drop" else 0,
                )
            )
        outliers = sum(items.outliers for items in self._sets)
        return Summary(len(self), self.world_size, rows, batching.unit, outliers)

    def _name(self, key: BucketKey) -> str:
        """With its tensors' shapes only where those tell it from another bucket."""
        is_shared = self._sizes[key.crop, key.grid] > 1
        return str(key if is_shared else key._replace(shapes=()))

    def _bucket(self, bucket_key: BucketKey, shares: list[Share]) -> Bucket:
        slots = self._batching.slots(bucket_key, self.world_size)
        if slots * self._batching.copies // self.world_size > _LARGEST_BATCH:
            raise WdsgenError(
                f"A batch may have up to {_LARGEST_BATCH:,} samples for each rank. Lower its size."
            )
        # The rows of a stacked group lie together, so a block of them would be a batch of one prompt.
        has_rows = self._batching.unit == "samples" and any(s.table.is_stacked for s in self._sets)
        if self._shuffle == "full" or has_rows:
            return Bucket(shares, slots)
        item_bytes = max(items.sample_bytes * items.samples_per_item for items in self._sets)
        block = block_length(sum(share.count for share in shares), slots, item_bytes)
        return Bucket(shares, slots, block, cell_length(item_bytes))

    def _samples(self, own: RankSlice) -> tuple[Any, ...]:
        """The last five fields of a `Step`."""
        items, slots, repeats = own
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
        return rows, slots << _GROUP_BITS | within, repeats, *((sets, copies) if self._is_mixture else ())

    def _check(self) -> None:
        batching, unit = self._batching, self._batching.unit
        pairs = zip(self._bucket_keys, self._plan.buckets, strict=True)
        small = [(bucket_key, bucket) for bucket_key, bucket in pairs if bucket.count < bucket.slots]
        sizes = [
            f"{'the set' if key == BucketKey() else self._name(key)} has {counted(bucket.count, unit[:-1])}, "
            f"and a step takes {bucket.slots:,}"
            for key, bucket in small
        ]
        listed = "; ".join(sizes[:5]) + (f"; and {len(small) - 5} more" if len(small) > 5 else "")
        if not self._plan.buckets:
            raise WdsgenError("An epoch would have no batches: no image fits an aspect bucket. Add buckets.")
        if not len(self):
            raise WdsgenError(
                f"An epoch would have no batches, for there are too few {unit}: {listed}. "
                f'Lower the batch size{", raise k," if batching.copies > 1 else ""} or pass tail="pad".'
            )
        if small:
            fate = {
                "pad": "is padded with repeats",
                "drop": "is never trained on",
                "short": "gives a short batch",
            }
            warn(f"A bucket that is smaller than one global batch {fate[batching.tail]}: {listed}.")


def _order(bucket_key: BucketKey) -> tuple[Size, Size, Any]:
    return bucket_key.crop or (0, 0), bucket_key.grid or (0, 0), bucket_key.shapes


def _spread(count: int, sizes: list[int]) -> list[int]:
    """Share a set's `count` among its buckets by their sizes, and leave none out if possible."""
    copies, rest = divmod(count, sum(sizes) or 1)
    if not rest:
        return [copies * size for size in sizes]
    least = int(not copies and rest >= len(sizes))
    extra = apportion(rest - least * len(sizes), [size - least for size in sizes])
    return [copies * size + least + more for size, more in zip(sizes, extra, strict=True)]
