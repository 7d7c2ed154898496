"""The global batches of an epoch: a pure function of the buckets, the seed and the epoch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from wdsgen.plan.hashing import derive, permutation_from
from wdsgen.plan.lanes import CELL, MOST_SORTED_BLOCKS, BlockOrder, InOrder, Lanes
from wdsgen.plan.sequences import Computed, Numbers, chained, interleaved, written_out
from wdsgen.plan.shares import Share, cycle_key, epochs_counts

_FEW_BLOCKS = 1 << 10
_MOST_EPOCHS = 1 << 16


@dataclass(frozen=True)
class Bucket:
    shares: Sequence[Share]
    slots: int
    """Items in a global batch."""
    block: int = 1
    cell: int = CELL

    def count(self, epoch: int = 0) -> int:
        return sum(share.count(epoch) for share in self.shares)

    @property
    def most(self) -> int:
        """No epoch takes more items of it."""
        return sum(int(np.max(share.counts)) for share in self.shares)


def is_huge(buckets: Sequence[Bucket]) -> bool:
    """Whether the order of their blocks would take too long to write out."""
    return sum(bucket.count() // bucket.block for bucket in buckets) > MOST_SORTED_BLOCKS


class _Piece(NamedTuple):
    batch: int
    number: int
    of: int


class Plan:
    """Items are numbers below `span`. The nth repeat of an item within an epoch is `item + n * span`.

    Every epoch has the same number of steps. Where a mixture's buckets make fewer in some, a few of their
    batches are split; where they make more and tails are dropped, so are the last steps.

    Args:
        computes_blocks: Compute the order of the blocks place by place, and never sort them. That gives
            another order, and is meant for buckets that `is_huge` is true of.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        span: int,
        *,
        seed: int,
        shuffle: bool,
        drop: bool,
        computes_blocks: bool = False,
    ) -> None:
        self.buckets, self.span = buckets, span
        self._seed, self._shuffle, self._drop = seed, shuffle, drop
        self._computes_blocks = computes_blocks
        # Each set's counts repeat by themselves. If they take too long to do so together, all start again.
        periods = {len(share.counts) for bucket in buckets for share in bucket.shares}
        self._is_exact = math.lcm(*periods) <= _MOST_EPOCHS
        epochs = math.lcm(*periods) if self._is_exact else _MOST_EPOCHS
        lengths = sum(
            (self._batches(epochs_counts(bucket.shares, epochs), bucket.slots) for bucket in buckets),
            np.zeros(epochs, np.int64),
        )
        self._length, self._epochs = int(lengths.min() if drop else lengths.max()), epochs

    def __len__(self) -> int:
        return self._length

    def tally(self, epoch: int) -> Iterator[tuple[int, int, list[int]]]:
        """For each bucket: its items, its steps, and the size of each step that is not full."""
        counted = self._counted(epoch)
        splits, steps = self._splits(counted)
        if sum(steps) > len(self):
            steps = self._turns(epoch, self._all_lanes(epoch), steps, len(self))[0]
        for bucket, pieces, count in zip(self.buckets, splits, steps, strict=True):
            full, rest = divmod(bucket.count(counted), bucket.slots)
            short = [((bucket.slots if batch < full else rest) + n - 1 - i) // n for batch, i, n in pieces]
            is_split = any(piece.batch == full for piece in pieces)
            yield bucket.count(counted), count, short + [rest] * bool(rest and not (self._drop or is_split))

    def walk(self, epoch: int, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The bucket and the items of each step from `start` on."""
        splits, steps = self._splits(self._counted(epoch))
        added = [len(own) - len({piece.batch for piece in own}) for own in splits]
        lanes = self._all_lanes(epoch)
        taken, turns = self._turns(epoch, lanes, steps, start)
        for number in islice(turns, max(len(self) - start, 0)):
            turn = taken[number]
            taken[number] += 1
            if turn < len(splits[number]):
                batch, piece, pieces = splits[number][turn]
                yield number, np.array_split(lanes[number].take(batch), pieces)[piece]
            else:
                yield number, lanes[number].take(turn - added[number])

    def _counted(self, epoch: int) -> int:
        """The epoch whose counts this one has."""
        return epoch if self._is_exact else epoch % self._epochs

    def _all_lanes(self, epoch: int) -> list[Lanes]:
        return [self._lanes(number, epoch, self._counted(epoch)) for number in range(len(self.buckets))]

    def _batches(self, count: Any, slots: int) -> Any:
        return count // slots if self._drop else -(-count // slots)

    def _splits(self, epoch: int) -> tuple[list[list[_Piece]], list[int]]:
        """For each bucket: the pieces of its first batches, to give the epoch its length; and its steps."""
        steps = [int(self._batches(bucket.count(epoch), bucket.slots)) for bucket in self.buckets]
        missing = len(self) - sum(steps)
        pieces: list[dict[int, int]] = [{} for _ in self.buckets]
        by_size = sorted(range(len(steps)), key=lambda number: -self.buckets[number].count(epoch))
        for wanted in itertools.count(2):
            for number in by_size if missing > 0 else ():
                bucket = self.buckets[number]
                full, rest = divmod(bucket.count(epoch), bucket.slots)
                large_enough = full * (bucket.slots >= wanted) + (rest >= wanted)
                pieces[number].update(dict.fromkeys(range(min(large_enough, missing)), wanted))
                missing -= min(large_enough, missing)
            if missing <= 0:
                break
        splits = [[_Piece(batch, i, n) for batch, n in own.items() for i in range(n)] for own in pieces]
        return splits, [
            count + sum(own.values()) - len(own) for count, own in zip(steps, pieces, strict=True)
        ]

    def _turns(
        self, epoch: int, lanes: Sequence[Lanes], steps: list[int], start: int
    ) -> tuple[list[int], Iterator[int]]:
        """How many steps each bucket has before `start`, and the bucket of each step from there on."""
        if len(steps) == 1:
            return [start], itertools.repeat(0)
        edges = np.cumsum([0, *steps])
        if self._shuffle:
            taken, parts = permutation_from(derive(self._seed, epoch, "turns"), edges, start)
        else:
            firsts = [one.firsts(count) for one, count in zip(lanes, steps, strict=True)]
            order = np.argsort(np.concatenate(firsts))
            taken = np.diff(np.searchsorted(np.sort(order[:start]), edges)).tolist()
            parts = (order[at : at + (1 << 16)] for at in range(start, len(order), 1 << 16))
        return taken, chain.from_iterable(
            np.searchsorted(edges[1:], part, "right").tolist() for part in parts
        )

    def _lanes(self, number: int, epoch: int, counted: int) -> Lanes:
        bucket, key = self.buckets[number], derive(self._seed, epoch, "bucket", number)
        parts = [
            share.members(
                counted,
                self.span,
                bucket.block,
                cycle_key(self._seed, number, i),
                ascending=not self._shuffle,
            )
            for i, share in enumerate(bucket.shares)
            if share.count(counted)
        ]
        if not (self._shuffle and parts):
            items = parts[0] if len(parts) == 1 else np.sort(written_out(chained(parts)))
            return InOrder(items, bucket.slots)

        def in_blocks(part: Numbers, key: int) -> Numbers:
            is_computed = self._computes_blocks and len(part) > _FEW_BLOCKS * bucket.block
            order = BlockOrder(len(part), bucket.block, key, is_computed)
            return Computed(len(part), lambda places: part[order.at(places)])

        if len(parts) == 1 or bucket.block == 1:
            return Lanes(in_blocks(chained(parts), key), bucket.slots, bucket.cell, key)
        # A block is of one set, so a small set would come in bursts. Each lane takes turns among the sets.
        mixed = interleaved([in_blocks(part, derive(key, i)) for i, part in enumerate(parts)])
        return Lanes(mixed, bucket.slots, bucket.cell, key, staggered=True)
