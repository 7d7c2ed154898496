"""The order of one bucket in one epoch.

The bucket is cut into blocks of adjacent items, and the blocks are permuted. That sequence is cut into
one lane for each slot of the global batch, and a step takes the next item of every lane. A rank owns
whole lanes, so it reads long ranges that no other rank needs.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from wdsgen.plan.hashing import bits, derive, permutation, permuted
from wdsgen.plan.ranges import NOTHING, Ranges
from wdsgen.plan.sequences import Numbers

ALL = slice(None)
CELL = 16
"""Each lane is shuffled again within cells of at most this many steps, so that its reads stay together."""

MOST_SORTED_BLOCKS = 1 << 23
"""Beyond this many blocks, sorting them for each epoch takes too long, so their order is computed."""

_BLOCK_BYTES = 4 << 20


def block_length(items: int, slots: int, item_bytes: float) -> int:
    """The items in a block: a few MB, or fewer so that each lane has two blocks. 1 for a small bucket."""
    if items * item_bytes <= _BLOCK_BYTES:
        return 1
    return max(min(int(_BLOCK_BYTES / item_bytes), items // slots // 2, items // 32), 1)


def cell_length(item_bytes: float) -> int:
    """The steps in a cell: fewer for large items, so that all of a rank's cells fit in memory together."""
    return CELL if item_bytes < 1 << 17 else 4


class BlockOrder:
    """A permutation of range(count) that keeps blocks together, and is never written out.

    Args:
        is_computed: Do not write out the order of the blocks either. That gives another permutation.
    """

    def __init__(self, count: int, block: int, key: int, is_computed: bool = False) -> None:
        self._count, self._block, self._key, self._is_computed = count, block, key, is_computed
        self._blocks = -(-count // block)
        self._turn = derive(key, "turn") % count  # moves the blocks' edges
        self._gap = self._blocks * block - count

    def at(self, positions: np.ndarray) -> np.ndarray:
        order, after_short_block = self._order
        block, within = np.divmod(positions + self._gap * (positions >= after_short_block), self._block)
        return (order(block) * self._block + within + self._turn) % self._count

    def image(self, positions: Ranges) -> Ranges:
        """The numbers at these positions."""
        if not positions:
            return NOTHING
        order, after_short_block = self._order
        later = positions.within(after_short_block, self._count).shifted(after_short_block + self._gap)
        starts, lengths = (positions.within(0, after_short_block) + later).cut_every(self._block)
        block, within = np.divmod(starts, self._block)
        firsts = (order(block) * self._block + within + self._turn) % self._count
        ends = firsts + lengths
        beyond = ends[ends > self._count] - self._count
        return Ranges.of(np.append(firsts, 0 * beyond), np.append(np.minimum(ends, self._count), beyond))

    @cached_property
    def _order(self) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
        """The block at each place, and the position after the one block that is short."""
        if not self._is_computed or self._blocks == 1:
            order = permutation(self._key, self._blocks)
            return order.__getitem__, (int(order.argmax()) + 1) * self._block - self._gap
        last = self._blocks - 1  # it stays in its place, and `_turn` moves what it holds

        def computed(places: np.ndarray) -> np.ndarray:
            return np.where(places == last, last, permuted(self._key, last, np.minimum(places, last - 1)))

        return computed, self._count


class Lanes:
    """Deals an already shuffled sequence out to the slots of the global batch.

    Args:
        staggered: Start each lane at a random offset, so that a pattern in the sequence cannot line up.
    """

    def __init__(self, items: Numbers, slots: int, cell: int, key: int, staggered: bool = False) -> None:
        self._steps = cell
        self._items, self.slots, self._key = items, slots, key
        self._length = len(items) // slots
        self._shifts = bits(derive(key, "shift"), np.arange(slots)).astype(np.uint32) if staggered else None
        self._cell: tuple[tuple[int, slice], np.ndarray] = ((-1, ALL), np.empty(0, np.int64))

    def take(self, step: int, wanted: slice = ALL) -> np.ndarray:
        """The items of the bucket's `step`. The step after the last full step has the leftover items.

        In a full step, the slots that are not `wanted` are -1.
        """
        if step == self._length:
            return self._items[self.places(step)]
        number = step // self._steps
        if self._cell[0] != (number, wanted):
            places = self._places_in(number, wanted)
            items = np.full((len(places), self.slots), -1, np.int64)
            # Lane by lane, since neighbouring places are looked up several times as fast.
            items[:, wanted] = self._items[np.ascontiguousarray(places.T)].T
            self._cell = ((number, wanted), items)
        return self._cell[1][step % self._steps]

    def places(self, step: int) -> np.ndarray:
        """Where the sequence has the items that `take` gives."""
        if step == self._length:
            return np.arange(self._length * self.slots, len(self._items))
        return self._places_in(step // self._steps)[step % self._steps]

    def used(self, steps: int) -> Ranges:
        """Where the sequence has the first steps' items: the start of each lane, and a part of a cell."""
        if steps >= self._length:
            return Ranges.below(len(self._items) if steps > self._length else self._length * self.slots)
        cells, rest = divmod(steps, self._steps)
        lanes = np.arange(self.slots) * self._length
        starts = (
            np.zeros_like(lanes) if self._shifts is None else self._shifts.astype(np.int64) % self._length
        )
        stops = starts + cells * self._steps
        whole = Ranges.of(lanes + starts, lanes + np.minimum(stops, self._length))
        wrapped = Ranges.of(lanes, lanes + np.maximum(stops - self._length, 0))
        return Ranges.sum([whole, wrapped, Ranges.each(self._places_in(cells)[:rest])])

    def _places_in(self, cell: int, wanted: slice = ALL) -> np.ndarray:
        """[steps, slots]"""
        steps = np.arange(cell * self._steps, min((cell + 1) * self._steps, self._length))
        starts = np.arange(self.slots)[wanted] * self._length
        shuffled = steps[0] + np.argsort(bits(derive(self._key, "cell"), steps[:, None] + starts), axis=0)
        if self._shifts is not None:
            shuffled = (shuffled + self._shifts[wanted]) % self._length
        return starts + shuffled

    def firsts(self, count: int) -> np.ndarray:
        """The first item of each of `count` steps, if the items were taken in order."""
        return self._items[np.minimum(np.arange(count) * self.slots, len(self._items) - 1)]


class InOrder(Lanes):
    """Deals the items out unshuffled: each step takes the next `slots` of them."""

    def __init__(self, items: Numbers, slots: int) -> None:
        super().__init__(items, slots, 1, 0)

    def take(self, step: int, wanted: slice = ALL) -> np.ndarray:
        return self._items[self.places(step)]

    def places(self, step: int) -> np.ndarray:
        return np.arange(step * self.slots, min((step + 1) * self.slots, len(self._items)))

    def used(self, steps: int) -> Ranges:
        return Ranges.below(min(steps * self.slots, len(self._items)))
