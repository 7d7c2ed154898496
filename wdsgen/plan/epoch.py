"""The global batches of an epoch: a pure function of the buckets, the seed and the epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wdsgen.plan.hashing import derive, permutation
from wdsgen.plan.lanes import CELL, BlockOrder, Lanes

PLAN_VERSION = 1
"""Raised by any change that gives a saved position another batch."""


@dataclass(frozen=True)
class Share:
    """What one set gives to one bucket."""

    items: np.ndarray
    """Ascending."""
    count: int
    """How many an epoch takes. In a mixture, it may be more or fewer than there are."""


@dataclass(frozen=True)
class Bucket:
    shares: Sequence[Share]
    slots: int
    """Items in a global batch."""
    block: int = 1
    cell: int = CELL

    @property
    def count(self) -> int:
        return sum(share.count for share in self.shares)


class Plan:
    """Items are numbers below `span`. The nth repeat of an item within an epoch is `item + n * span`."""

    def __init__(self, buckets: Sequence[Bucket], span: int, *, seed: int, shuffle: bool, drop: bool) -> None:
        self.buckets, self.span = buckets, span
        self._seed, self._shuffle = seed, shuffle
        self.steps = [
            bucket.count // bucket.slots if drop else -(-bucket.count // bucket.slots) for bucket in buckets
        ]

    def __len__(self) -> int:
        return sum(self.steps)

    def walk(self, epoch: int, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The bucket and the items of each step from `start` on. Only a bucket's last step can be short."""
        members = [self._members(number, epoch) for number in range(len(self.buckets))]
        turns = self._turns(epoch, members)
        taken = np.bincount(turns[:start], minlength=len(self.buckets)).tolist()
        lanes: dict[int, Lanes] = {}
        for number in map(int, turns[start:]):
            bucket, step = self.buckets[number], taken[number]
            taken[number] += 1
            if not self._shuffle:
                yield number, members[number][step * bucket.slots : (step + 1) * bucket.slots]
                continue
            if number not in lanes:
                key = derive(self._seed, epoch, "bucket", number)
                lanes[number] = Lanes(members[number], bucket.slots, bucket.block, bucket.cell, key)
            yield number, lanes[number].take(step)

    def _turns(self, epoch: int, members: list[np.ndarray]) -> np.ndarray:
        """The bucket of each step."""
        turns = np.repeat(np.arange(len(self.buckets), dtype=np.int32), self.steps)
        if len(self.buckets) == 1:
            return turns
        if self._shuffle:
            return turns[permutation(derive(self._seed, epoch, "turns"), len(turns))]
        firsts = [members[i][:: bucket.slots][: self.steps[i]] for i, bucket in enumerate(self.buckets)]
        return turns[np.argsort(np.concatenate(firsts))]

    def _members(self, number: int, epoch: int) -> np.ndarray:
        bucket, parts = self.buckets[number], []
        for i, share in enumerate(bucket.shares):
            copies, rest = divmod(share.count, len(share.items))
            parts += [
                share.items + np.int64(copy * self.span) if copy else share.items for copy in range(copies)
            ]
            if rest:
                # Each epoch takes the next stretch of one fixed cycle, so all items are seen equally often.
                cycle = BlockOrder(len(share.items), bucket.block, derive(self._seed, "cycle", number, i))
                chosen = np.sort(
                    cycle.at((np.arange(rest) + epoch * rest % len(share.items)) % len(share.items))
                )
                parts.append(share.items[chosen] + np.int64(copies * self.span))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts) if self._shuffle else np.sort(np.concatenate(parts))


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that sum to `total`, each within one of its exact share."""
    exact = np.asarray(weights, np.float64) * total / sum(weights)
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()
