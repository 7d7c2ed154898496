"""The global batches of an epoch: a pure function of the buckets, the seed and the epoch."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from wdsgen.plan.hashing import derive, permutation_from
from wdsgen.plan.lanes import ALL, CELL, MOST_SORTED_BLOCKS, BlockOrder, InOrder, Lanes
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sequences import (
    Computed,
    Numbers,
    Runs,
    chained,
    chained_places,
    interleaved,
    interleaved_places,
    written_out,
)
from wdsgen.plan.shares import Members, Share, cycle_key, epochs_counts

_FEW_BLOCKS = 1 << 10
_MOST_EPOCHS = 1 << 16


@dataclass(frozen=True)
class Bucket:
    shares: Sequence[Share]
    slots: int
    """Items in a global batch."""
    block: int = 1
    """Adjacent items that are shuffled as a unit."""
    cell: int = CELL
    """Steps within which each lane is shuffled again."""

    def count(self, epoch: int = 0) -> int:
        return sum(share.count(epoch) for share in self.shares)

    @property
    def most(self) -> int:
        """An upper bound on the items that any epoch takes from this bucket."""
        return sum(int(np.max(share.counts)) for share in self.shares)


def is_huge(buckets: Sequence[Bucket]) -> bool:
    """Whether the buckets have too many blocks to sort for each epoch."""
    return sum(bucket.count() // bucket.block for bucket in buckets) > MOST_SORTED_BLOCKS


class _Piece(NamedTuple):
    """One part of a batch that is split over several steps."""

    batch: int
    number: int
    pieces: int


class _Dealt(NamedTuple):
    """A bucket's order in one epoch."""

    lanes: Lanes
    parts: list[Members]
    places_in_parts: Callable[[Ranges], list[Ranges]]
    """From places in the lanes' sequence to those in each part."""


class Plan:
    """Items are numbers below `span`. The nth repeat of an item within an epoch is `item + n * span`.

    Every epoch has the same number of steps, though a mixture's counts vary by epoch. An epoch with too few
    batches splits some of them. With `drop`, an epoch with too many batches loses its last steps.

    Args:
        computes_blocks: Compute the order of the blocks place by place, and never sort them. That gives
            another order. It is meant for epochs where `is_huge(buckets)`.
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
        # Each set's counts are periodic. If their common period is too long, all restart at _MOST_EPOCHS.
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
            is_tail_split = any(piece.batch == full for piece in pieces)
            if rest and not (self._drop or is_tail_split):
                short.append(rest)
            yield bucket.count(counted), count, short

    def walk(
        self, epoch: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The bucket and the items of each step from `start` on.

        Of a full step that `ranks` divide evenly, only the part of `rank` need be worked out. The rest is -1.
        """
        splits, steps = self._splits(self._counted(epoch))
        added = [len(pieces) - len({piece.batch for piece in pieces}) for pieces in splits]
        lanes = self._all_lanes(epoch)
        taken, turns = self._turns(epoch, lanes, steps, start)
        for number in islice(turns, max(len(self) - start, 0)):
            turn = taken[number]
            taken[number] += 1
            if turn < len(splits[number]):
                batch, piece, pieces = splits[number][turn]
                yield number, np.array_split(lanes[number].take(batch), pieces)[piece]
            else:
                size, rest = divmod(self.buckets[number].slots, ranks)
                wanted = ALL if rest else slice(rank * size, (rank + 1) * size)
                yield number, lanes[number].take(turn - added[number], wanted)

    def members(self, epoch: int) -> list[Members]:
        """What each share gives to this epoch."""
        return [one for number in range(len(self.buckets)) for one in self._members(number, epoch)]

    def used(self, epoch: int, steps: int) -> Iterator[tuple[Share, Ranges]]:
        """For each share, the places among its items that the epoch's first steps take."""
        splits, counts = self._splits(self._counted(epoch))
        dealt = [self._dealt(number, epoch) for number in range(len(self.buckets))]
        taken, _ = self._turns(epoch, [one.lanes for one in dealt], counts, steps)
        for (lanes, parts, places_in_parts), pieces, turns in zip(dealt, splits, taken, strict=True):
            if not turns:
                continue
            if turns < len(pieces):
                batch, piece, count = pieces[turns]
                begun = np.array_split(lanes.places(batch), count)[:piece]
                places = Ranges.sum([lanes.used(batch), *map(Ranges.each, begun)])
            else:
                places = lanes.used(turns - len(pieces) + len({piece.batch for piece in pieces}))
            for part, own in zip(parts, places_in_parts(places), strict=True):
                yield part.share, part.image(own)

    def _counted(self, epoch: int) -> int:
        """The epoch number under which to look up this epoch's counts."""
        return epoch if self._is_exact else epoch % self._epochs

    def _all_lanes(self, epoch: int) -> list[Lanes]:
        return [self._dealt(number, epoch).lanes for number in range(len(self.buckets))]

    def _batches(self, count: Any, slots: int) -> Any:
        return count // slots if self._drop else -(-count // slots)

    def _splits(self, epoch: int) -> tuple[list[list[_Piece]], list[int]]:
        """Split the first batches of the largest buckets until the epoch has its full number of steps.

        Returns each bucket's pieces, and each bucket's number of steps after the splitting.
        """
        steps = [int(self._batches(bucket.count(epoch), bucket.slots)) for bucket in self.buckets]
        missing = len(self) - sum(steps)
        cuts: list[dict[int, int]] = [{} for _ in self.buckets]  # by batch, its number of pieces
        by_size = sorted(range(len(steps)), key=lambda number: -self.buckets[number].count(epoch))
        pieces = 2
        while missing > 0:
            for number in by_size:
                bucket = self.buckets[number]
                full, rest = divmod(bucket.count(epoch), bucket.slots)
                large_enough = full if bucket.slots >= pieces else 0
                if rest >= pieces:
                    large_enough += 1
                batches = min(large_enough, missing)
                cuts[number].update(dict.fromkeys(range(batches), pieces))
                missing -= batches
            pieces += 1
        splits = [[_Piece(batch, i, n) for batch, n in cut.items() for i in range(n)] for cut in cuts]
        return splits, [count + sum(cut.values()) - len(cut) for count, cut in zip(steps, cuts, strict=True)]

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
            firsts = [bucket.firsts(count) for bucket, count in zip(lanes, steps, strict=True)]
            order = np.argsort(np.concatenate(firsts))
            taken = np.diff(np.searchsorted(np.sort(order[:start]), edges)).tolist()
            parts = (order[at : at + (1 << 16)] for at in range(start, len(order), 1 << 16))
        return taken, chain.from_iterable(
            np.searchsorted(edges[1:], part, "right").tolist() for part in parts
        )

    def _members(self, number: int, epoch: int) -> list[Members]:
        bucket, counted = self.buckets[number], self._counted(epoch)
        return [
            share.members(
                counted,
                self.span,
                bucket.block,
                cycle_key(self._seed, number, i),
                ascending=not self._shuffle,
            )
            for i, share in enumerate(bucket.shares)
        ]

    def _dealt(self, number: int, epoch: int) -> _Dealt:
        bucket, key = self.buckets[number], derive(self._seed, epoch, "bucket", number)
        parts = [one for one in self._members(number, epoch) if len(one)]
        sizes = list(map(len, parts))
        if not self._shuffle and len(parts) > 1:
            items = written_out(chained(parts))
            return _Dealt(
                InOrder(np.sort(items), bucket.slots),
                parts,
                lambda places: chained_places(Runs.of(np.argsort(items)).image(places), sizes),
            )
        if not (self._shuffle and parts):
            only = parts[0] if parts else np.empty(0, np.int64)
            return _Dealt(InOrder(only, bucket.slots), parts, lambda places: [places][: len(parts)])

        def order_of(count: int, key: int) -> BlockOrder:
            return BlockOrder(
                count, bucket.block, key, self._computes_blocks and count > _FEW_BLOCKS * bucket.block
            )

        if len(parts) == 1 or bucket.block == 1:
            order = order_of(sum(sizes), key)
            lanes = Lanes(_in_order(chained(parts), order), bucket.slots, bucket.cell, key)
            return _Dealt(lanes, parts, lambda places: chained_places(order.image(places), sizes))
        # A block holds items of one set, so a small set would come in bursts. Each lane alternates the sets.
        orders = [order_of(size, derive(key, i)) for i, size in enumerate(sizes)]
        mixed = interleaved(list(map(_in_order, parts, orders)))
        return _Dealt(
            Lanes(mixed, bucket.slots, bucket.cell, key, staggered=True),
            parts,
            lambda places: list(map(BlockOrder.image, orders, interleaved_places(places, sizes))),
        )


def _in_order(items: Numbers, order: BlockOrder) -> Numbers:
    return Computed(len(items), lambda places: items[order.at(places)])
