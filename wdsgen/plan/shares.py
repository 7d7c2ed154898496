"""What one set gives to each bucket in each epoch. In a mixture, that may be more or less than it has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsgen.plan.hashing import derive
from wdsgen.plan.lanes import MOST_SORTED_BLOCKS, BlockOrder
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sequences import Numbers, Runs, taken_of_each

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
    chosen: Ranges | None = None
    """In the rest of an epoch: the places among `items` that it takes. Their number is the only count."""
    name: Any = None
    """What the planner's caller knows it by."""

    def count(self, epoch: int) -> int:
        return int(self.counts[epoch % len(self.counts)])

    def members(self, epoch: int, span: int, block: int, key: int, *, ascending: bool) -> "Members":
        return Members(self, epoch, span, block, key, ascending)


class Members:
    """An epoch's items of one share: whole passes over all items, and then the next stretch of a fixed cycle.

    The cycle makes sure that all items are seen equally often.
    The nth repeat of an item is `item + n * span`.
    """

    def __init__(self, share: Share, epoch: int, span: int, block: int, key: int, ascending: bool) -> None:
        self.share, self._span = share, span
        self._size = size = len(share.items)
        self._length = share.count(epoch)
        self._whole = int(np.min(share.counts)) // size * size
        periods, within = divmod(epoch, len(share.counts))
        self._taken = (periods * int(np.sum(share.counts)) + int(np.sum(share.counts[:within]))) % size
        is_computed = not ascending and size > MOST_SORTED_BLOCKS // 32 * block
        self._cycle = BlockOrder(size, block, key, is_computed)
        self._listed: Runs | None = None
        """The places from `_whole` on, where they are not in the cycle's order."""
        if share.chosen is not None:
            self._whole = self._taken = 0
            self._listed = _in_passes(share.chosen, size)
        elif ascending and (rest := self._length - self._whole):
            in_order = np.sort(self._stretch(np.arange(rest)) + np.arange(rest) // size * size) % size
            self._listed = Runs.of(in_order + np.arange(self._whole, self._length) // size * size)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        items, start = self.share.items, self.share.start
        if self._length == self._whole == self._size and not start:
            return items[places]
        if self._listed is not None and not self._whole:
            places = self._listed[places]
        elif (is_rest := places >= self._whole).any():
            further, places = places[is_rest] - self._whole, places.copy()
            passes = places[is_rest] // self._size * self._size
            places[is_rest] = (
                passes + self._stretch(further) if self._listed is None else self._listed[further]
            )
        copy, numbers = np.divmod(places, self._size)
        return items[numbers] + (copy * self._span + start)

    def image(self, places: Ranges) -> Ranges:
        """The places among the share's items of the members at these places."""
        whole, rest = places.within(0, self._whole), places.within(self._whole, self._length)
        if self._listed is not None:
            rest = self._listed.image(rest)
        else:
            rest = self._cycle.image(rest.shifted(self._taken).wrapped(self._size))
        return (whole + rest).wrapped(self._size)

    @property
    def earlier(self) -> Ranges:
        """The places among the share's items that earlier epochs have taken of the cycle's current round."""
        return self._cycle.image(Ranges.below(self._taken))

    def _stretch(self, places: np.ndarray) -> np.ndarray:
        return self._cycle.at((places + self._taken) % self._size)


def _in_passes(chosen: Ranges, size: int) -> Runs:
    """The places as ascending runs, in which each further time of a place is greater by `size`."""
    # Ranges that lie as many apart as the most that overlap have no place in common.
    passes = np.arange(len(chosen.starts)) % max(chosen.depth, 1)
    order = np.argsort(passes, kind="stable")
    return Runs((chosen.starts + passes * size)[order], np.subtract(chosen.stops, chosen.starts)[order])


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
