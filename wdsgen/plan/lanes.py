"""The order of one bucket in one epoch.

The bucket is cut into blocks of adjacent items, and the blocks are permuted. That sequence is cut into
one lane for each slot of the global batch, and a step takes the next item of every lane. A rank owns
whole lanes, so it reads long ranges that no other rank needs.
"""

import numpy as np

from wdsgen.plan.hashing import bits, derive, permutation

CELL = 16
"""Each lane is shuffled again within this many steps at most. A longer stretch of it stays a few ranges."""

_BLOCK_BYTES = 4 << 20


def block_length(items: int, slots: int, item_bytes: float) -> int:
    """A few MB where the bucket allows: every lane has two blocks or more, and a small bucket none."""
    if items * item_bytes <= _BLOCK_BYTES:
        return 1
    return max(min(int(_BLOCK_BYTES / item_bytes), items // slots // 2, items // 32), 1)


def cell_length(item_bytes: float) -> int:
    """Shorter for large items, so that the cells of all a rank's lanes fit in memory together."""
    return CELL if item_bytes < 1 << 17 else 4


class BlockOrder:
    """A permutation of range(count) that keeps blocks together, and is never written out."""

    def __init__(self, count: int, block: int, key: int) -> None:
        blocks = -(-count // block)
        self._count, self._block = count, block
        self._order = permutation(key, blocks)
        self._turn = derive(key, "turn") % count  # moves the blocks' edges
        self._gap = blocks * block - count
        self._after_short_block = (int(self._order.argmax()) + 1) * block - self._gap

    def at(self, positions: np.ndarray) -> np.ndarray:
        block, within = np.divmod(positions + self._gap * (positions >= self._after_short_block), self._block)
        return (self._order[block] * self._block + within + self._turn) % self._count


class Lanes:
    def __init__(self, items: np.ndarray, slots: int, block: int, cell: int, key: int) -> None:
        self._steps = cell
        self._items, self.slots, self._key = items, slots, key
        self._length = len(items) // slots
        self._order = BlockOrder(len(items), block, key)
        self._cell = (-1, items[:0])

    def take(self, step: int) -> np.ndarray:
        """The items of the bucket's `step`. After the last full step come those that are left over."""
        if step == self._length:
            return self._items[self._order.at(np.arange(self._length * self.slots, len(self._items)))]
        number = step // self._steps
        if self._cell[0] != number:
            steps = np.arange(number * self._steps, min((number + 1) * self._steps, self._length))
            positions = steps[:, None] + np.arange(self.slots) * self._length  # [steps, slots]
            shuffled = positions[0] + np.argsort(bits(derive(self._key, "cell"), positions), axis=0)
            self._cell = (number, self._items[self._order.at(shuffled)])
        return self._cell[1][step % self._steps]
