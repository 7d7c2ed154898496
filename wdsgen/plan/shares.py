"""What one set gives to each bucket in each epoch. In a mixture, that may be more or less than it has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wdsgen.plan.hashing import derive
from wdsgen.plan.lanes import MOST_SORTED_BLOCKS, BlockOrder
from wdsgen.plan.sequences import Computed, Numbers, taken_of_each

_LONGEST_PERIOD = 1 << 10


@dataclass(frozen=True)
class Share:
    """What one set gives to one bucket."""

    items: Numbers
    """The set's items in this bucket, ascending."""
    counts: Sequence[int]
    """How many items each epoch takes. The sequence repeats after its end."""
    start: int = 0
    """The number of the set's first item among those of all sets. It is added to each item."""

    def count(self, epoch: int) -> int:
        return int(self.counts[epoch % len(self.counts)])

    def members(self, epoch: int, span: int, block: int, key: int, *, ascending: bool) -> Numbers:
        """An epoch's items: whole passes over all items, and then the next stretch of a fixed cycle.

        The cycle makes sure that all items are seen equally often.
        The nth repeat of an item is `item + n * span`.
        """
        size, copies = len(self.items), int(np.min(self.counts)) // len(self.items)
        whole, rest = copies * size, self.count(epoch) - copies * size
        if not (rest or self.start or copies > 1):
            return self.items if copies else np.empty(0, np.int64)
        periods, within = divmod(epoch, len(self.counts))
        taken = periods * int(np.sum(self.counts)) + int(np.sum(self.counts[:within]))
        is_computed = not ascending and size > MOST_SORTED_BLOCKS // 32 * block
        cycle = BlockOrder(size, block, key, is_computed) if rest else None

        def stretch(places: np.ndarray) -> np.ndarray:
            return cycle.at((places + taken % size) % size) if cycle else places

        in_order = None
        if ascending:
            in_order = np.sort(stretch(np.arange(rest)) + np.arange(rest) // size * size)

        def at(places: np.ndarray) -> np.ndarray:
            copy, numbers = np.divmod(places, size)
            if (is_rest := places >= whole).any():
                further = places[is_rest] - whole
                numbers[is_rest] = stretch(further) if in_order is None else in_order[further] % size
            return self.items[numbers] + (copy * span + self.start)

        return Computed(whole + rest, at)


def cycle_key(seed: int, bucket: int, share: int) -> int:
    return derive(seed, "cycle", bucket, share)


def rotating_counts(count: int, sizes: Sequence[int]) -> list[Sequence[int]]:
    """For each bucket of a set that gives `count` items an epoch, how many it gives in each epoch.

    The epochs go round one interleaving of the buckets, so a rare shape gets its share and no more.
    """
    total = sum(sizes)
    period = total // math.gcd(total, count)
    # A long period is cut short once every bucket has had some turns. A bucket loses at most one item.
    period = min(period, max(_LONGEST_PERIOD, min(16 * total // (count * min(sizes) or 1), 1 << 16)))
    return list(np.diff(taken_of_each(sizes, np.arange(period + 1) * count), axis=0).T)


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that sum to `total`, each within one of its exact share."""
    exact = np.asarray(weights, np.float64) * total / sum(weights)
    counts = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts.tolist()


def epochs_counts(shares: Sequence[Share], epochs: int) -> np.ndarray:
    """How many items these shares give together, in each of the first `epochs` epochs."""
    return sum((np.resize(share.counts, epochs) for share in shares), np.zeros(epochs, np.int64))
