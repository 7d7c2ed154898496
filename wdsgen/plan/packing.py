"""Filling packs with items of known sizes, up to a budget."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

import numpy as np

from wdsgen.plan.hashing import permutation

_SLACK = 0.004
"""A pack is full enough once no more than this share of the budget is free."""
_EVEN = 0.02
"""A step is balanced once its lightest pack is within this share of its heaviest."""
_CANDIDATES = 200
"""Once the items seen would overfill the pack, this many more are tried in search of a sum that fits."""
_COSTLY = 1 / 16
"""An item above this share of the budget matters to a cost that grows faster than size, as attention does."""


class _Pool:
    """The items that are in no pack yet: in a random order, and by size."""

    def __init__(self, sizes: Sequence[int], key: int) -> None:
        self._of = sizes
        self.queue = deque(permutation(key, len(sizes)).tolist())
        self.is_taken = [False] * len(sizes)
        self._by_size: dict[int, dict[int, None]] = {}
        for item in self.queue:
            self._by_size.setdefault(sizes[item], {})[item] = None
        self.sizes = sorted(self._by_size)

    def largest_within(self, room: int) -> int | None:
        place = bisect_right(self.sizes, room)
        return next(reversed(self._by_size[self.sizes[place - 1]])) if place else None

    def take(self, item: int) -> int:
        """Remove an item from the pool, and return its size."""
        size = self._of[item]
        self.is_taken[item] = True
        del self._by_size[size][item]
        if not self._by_size[size]:
            self.sizes.remove(size)
        return size


def pack(sizes: Sequence[int], budget: int, key: int, alike: int = 1) -> list[list[int]]:
    """The items' numbers, in packs whose sizes sum to `budget` at most.

    A pack starts with the largest remaining item, since large items are the hardest to place. It is filled
    with the next items in a random order, so that it is a fair sample. Items that would leave a gap are
    passed over.

    Args:
        alike: This many packs in a row get large items of the same sizes, so that they cost about the same.
    """
    unit = math.gcd(*sizes)
    sizes, budget = [size // unit for size in sizes], budget // unit
    pool = _Pool(sizes, key)
    packs: list[list[int]] = []
    model: list[int] = []
    while pool.sizes:
        chosen, room = [], budget
        follows = len(packs) % alike > 0
        wanted_sizes = model if follows else [budget]
        for wanted in wanted_sizes:
            if (item := pool.largest_within(min(wanted, room))) is not None:
                room -= pool.take(item)
                chosen.append(item)
        largest = int(budget * _COSTLY) if follows and chosen else room
        for item in _filling(pool, sizes, room, largest, int(budget * _SLACK)):
            room -= pool.take(item)
            chosen.append(item)
        while (item := pool.largest_within(room)) is not None:
            room -= pool.take(item)
            chosen.append(item)
        if not follows:
            model = sorted((sizes[item] for item in chosen if sizes[item] > budget * _COSTLY), reverse=True)
        packs.append(chosen)
    return packs


def _filling(pool: _Pool, sizes: Sequence[int], room: int, largest: int, slack: int) -> list[int]:
    """The subset of the pool's next items whose sizes come nearest to filling `room`."""
    if not pool.sizes or pool.sizes[0] > min(room, largest):
        return []
    # Bit n of a number in `sums` is set if some of the items so far sum to n.
    seen, sums, mask, total = [], [1], (2 << room) - 1, 0
    passed, patience = [], _CANDIDATES
    while pool.queue and patience and sums[-1].bit_length() <= room - slack:
        item = pool.queue.popleft()
        if pool.is_taken[item]:
            continue
        passed.append(item)
        if sizes[item] <= min(room, largest):
            seen.append(item)
            sums.append((sums[-1] | sums[-1] << sizes[item]) & mask)
            total += sizes[item]
        if total > room or sizes[item] > min(room, largest):
            patience -= 1
    pool.queue.extend(passed)
    return _of_largest_sum(seen, sums, sizes)


def _of_largest_sum(items: list[int], sums: list[int], sizes: Sequence[int]) -> list[int]:
    chosen, left = [], sums[-1].bit_length() - 1
    for item, before in zip(reversed(items), reversed(sums[:-1]), strict=True):
        if not before >> left & 1:
            chosen.append(item)
            left -= sizes[item]
    return chosen


def balanced(packs: list[list[int]], sizes: Sequence[int]) -> list[list[int]]:
    """Trade items between the packs for as long as that makes the lightest pack heavier."""

    def load(items: list[int]) -> int:
        return sum(sizes[item] for item in items)

    while True:
        lightest, *others = sorted(packs, key=load)
        if load(lightest) >= (1 - _EVEN) * max(map(load, packs)):
            return packs
        for other in reversed(others):
            both, sums = lightest + other, [1]
            for item in both:
                sums.append((sums[-1] | sums[-1] << sizes[item]) & (2 << load(both) // 2) - 1)
            if load(half := _of_largest_sum(both, sums, sizes)) > load(lightest):
                others.remove(other)
                packs = [*others, half, [item for item in both if item not in half]]
                break
        else:
            return packs


def spread(packs: list[list[int]], sizes: Sequence[int], count: int) -> list[list[int]]:
    """Deal the same items into `count` packs with roughly even loads. `count` is at least `len(packs)`."""
    by_size = sorted((item for items in packs for item in items), key=lambda item: -sizes[item])
    even: list[list[int]] = [[] for _ in range(count)]
    loads = np.zeros(count, np.int64)
    for item in by_size:
        lightest = int(loads.argmin())
        even[lightest].append(item)
        loads[lightest] += sizes[item]
    if loads.max() <= max((sum(sizes[item] for item in items) for items in packs), default=0):
        return even
    halved = [*packs]
    while len(halved) < count:
        longest = max(halved, key=len)
        halved.remove(longest)
        halved += [longest[::2], longest[1::2]]
    return halved
