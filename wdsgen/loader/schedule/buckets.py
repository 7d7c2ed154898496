"""The schedule of batches that each come from one bucket."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.format import format_1
from wdsgen.format.locations import Access
from wdsgen.loader.schedule.absent import OTHER_BUCKETS
from wdsgen.loader.schedule.base import Schedule
from wdsgen.loader.schedule.summary import BucketSummary
from wdsgen.loader.state import SORTED_BLOCKS
from wdsgen.plan.epoch import Bucket, Plan, is_huge
from wdsgen.plan.lanes import block_length, cell_length
from wdsgen.plan.sequences import mean_run
from wdsgen.plan.shares import Share
from wdsgen.plan.slices import RankSlice
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey

_LARGEST_BATCH = 1 << 22
_MIXED_LANES = 64
"""In a set in class order, a lane's cell is cut into blocks until a step draws from about this many."""


class BucketSchedule(Schedule):
    _batching: Batching
    _plan: Plan

    def batch_sizes(self) -> dict[BucketKey, float]:
        per_slot = self._batching.copies * max(one.samples_per_item for one in self._sets) / self.world_size
        return {
            key: one.slots * per_slot for key, one in zip(self._bucket_keys, self._plan.buckets, strict=True)
        }

    @property
    def access(self) -> Access:
        buckets = self._plan.buckets
        runs = [max(mean_run(share.items) for share in bucket.shares) for bucket in buckets]
        if not self._shuffle:  # every rank passes over all rows
            return Access(len(buckets), max(runs))
        lanes = sum(bucket.slots * len(bucket.shares) for bucket in buckets) / self.world_size
        run = np.average(
            np.minimum(runs, [one.block for one in buckets]), weights=[one.count() for one in buckets]
        )
        return Access(math.inf, 1) if self._shuffle == "full" else Access(max(lanes, 1), float(run))

    def settings(self) -> dict[str, Any]:
        sizes = [bucket.slots * self._batching.copies for bucket in self._plan.buckets]
        global_batch_size = sizes[0] if len(set(sizes)) == 1 else " ".join(map(str, sizes))
        settings = super().settings() | {"global_batch_size": global_batch_size}
        if not (self._is_mixture or self._computes_blocks):
            settings["plan_version"] = SORTED_BLOCKS
        return settings | ({"small_blocks": True} if self._has_small_blocks else {})

    @property
    def _must_sort_blocks(self) -> bool:
        if self._is_mixture:
            return False
        is_always_sorted = format_1.sorts_blocks(self._sets[0].table.manifest.format_version)
        return self.terms.sorts_blocks or (is_always_sorted and not self._has_small_blocks)

    def _make_plan(self) -> int:
        shares = self._shares()
        self._bucket_keys = list(shares)
        self._sizes = Counter(key._replace(shapes=()) for key in shares)
        buckets = list(map(self._bucket, shares.values(), self._slots()))
        small = [replace(one, block=min(one.block, max(one.slots // _MIXED_LANES, 1))) for one in buckets]
        self._has_small_blocks = self._wants_small_blocks(buckets, small)
        buckets = small if self._has_small_blocks else buckets
        self._computes_blocks = bool(self._shuffle) and is_huge(buckets) and not self._must_sort_blocks
        self._plan = Plan(
            buckets,
            int(self._starts[-1]),
            seed=self._seed,
            shuffle=bool(self._shuffle),
            drop=self._batching.tail == "drop",
            computes_blocks=self._computes_blocks,
        )
        return len(self._plan)

    def _wants_small_blocks(self, buckets: list[Bucket], small: list[Bucket]) -> bool:
        """A block of a set in class order has one class, and a lane stays on it for many steps."""
        if self.terms.small_blocks is not None:
            return self.terms.small_blocks
        would_differ = any(one.block != other.block for one, other in zip(buckets, small, strict=True))
        return bool(self._shuffle) and would_differ and any(items.is_in_class_order for items in self._sets)

    def _slots(self) -> list[int]:
        """For each bucket, the items in a global batch."""
        batching, keys = self._batching, self._bucket_keys
        if self.terms.saved is None:
            slots = [batching.slots(key, self.world_size) for key in keys]
            if max(slots) * batching.copies // self.world_size > _LARGEST_BATCH:
                raise WdsgenError(
                    f"A batch may have up to {_LARGEST_BATCH:,} samples for each rank. Lower its size."
                )
            return slots
        sizes = [int(size) // batching.copies for size in str(self.terms.saved["global_batch_size"]).split()]
        if len(sizes) not in (1, len(keys)):
            raise WdsgenError(OTHER_BUCKETS)
        return sizes * (len(keys) // len(sizes))

    def _slices(self, rank: int, epoch: int, start: int) -> Iterator[tuple[BucketKey, RankSlice]]:
        batching = self._batching
        splitter = batching.splitter(rank, self.world_size, scatter=batching.scatters)
        own = (0, 1) if batching.scatters else (rank, self.world_size)
        for number, (bucket, items) in enumerate(self._plan.walk(epoch, start, *own), start):
            key = self._step_key(epoch, number) if batching.scatters else 0
            yield (
                self._bucket_keys[bucket],
                splitter.split_batch(items, self._plan.buckets[bucket].slots, key),
            )

    def _summary_rows(self, epoch: int) -> list[BucketSummary]:
        batching, rows = self._batching, []
        for key, bucket, (count, steps, short) in zip(
            self._bucket_keys, self._plan.buckets, self._plan.tally(epoch), strict=True
        ):
            dealt = [size * (batching.copies if batching.scatters else 1) for size in short]
            padding = {
                "pad": sum(bucket.slots - size for size in short),
                "short": sum(max(self.world_size - size, 0) for size in dealt),
                "drop": 0,
            }
            rows.append(
                BucketSummary(
                    name=self._name(key),
                    samples=count,
                    batch_size=bucket.slots * batching.copies // self.world_size,
                    steps=steps,
                    padded=padding[batching.tail],
                    dropped=count - steps * bucket.slots if batching.tail == "drop" else 0,
                )
            )
        return rows

    def _name(self, key: BucketKey) -> str:
        """A bucket's name. It has the tensors' shapes only if another bucket would have the same name."""
        plain = key._replace(shapes=())
        return str(key if self._sizes[plain] > 1 else plain)

    def _bucket(self, shares: list[Share], slots: int) -> Bucket:
        # The rows of a stacked group lie together, so a block of them would be a batch of one prompt.
        if self._shuffle == "full" or any(items.has_rows for items in self._sets):
            return Bucket(shares, slots)
        item_bytes = max(items.item_bytes for items in self._sets)
        block = block_length(sum(share.count(0) for share in shares), slots, item_bytes)
        return Bucket(shares, slots, block, cell_length(item_bytes))

    def check(self) -> None:
        """Refuse an empty epoch, and warn of buckets that cannot fill a global batch."""
        batching, unit = self._batching, self._batching.unit
        pairs = zip(self._bucket_keys, self._plan.buckets, strict=True)
        small = [(bucket_key, bucket) for bucket_key, bucket in pairs if bucket.most < bucket.slots]
        sizes = [
            f"{'the set' if key == BucketKey() else self._name(key)} has "
            f"{counted(bucket.most, unit[:-1])}, and a step takes {bucket.slots:,}"
            for key, bucket in small
        ]
        listed = "; ".join(sizes[:5])
        if len(small) > 5:
            listed += f"; and {len(small) - 5} more"
        if not len(self._plan):
            raise WdsgenError(
                f"An epoch would have no batches, because there are too few {unit}: {listed}. "
                f'Lower the batch size{", raise k," if batching.copies > 1 else ""} or pass tail="pad".'
            )
        if small:
            fate = {
                "pad": "is padded with repeats",
                "drop": "is never trained on",
                "short": "gives a short batch",
            }
            warn(f"A bucket that is smaller than one global batch {fate[batching.tail]}: {listed}.")
