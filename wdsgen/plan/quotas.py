"""Choosing which of a set's items the rest of an epoch takes, once the set's share has changed."""

from collections.abc import Iterator, Sequence

import numpy as np

from wdsgen.plan.hashing import derive
from wdsgen.plan.lanes import BlockOrder
from wdsgen.plan.ranges import NOTHING, Ranges
from wdsgen.plan.sequences import Runs
from wdsgen.plan.shares import apportion


def least_seen(
    count: int,
    sizes: Sequence[int],
    seen: Sequence[Ranges],
    earlier: Sequence[Ranges],
    block: int,
    key: int | None,
) -> list[Ranges]:
    """For each bucket, its part of the `count` items that the epoch has had least often.

    Args:
        sizes: How many items each bucket has.
        earlier: The items that earlier epochs have had once more than others. They come last among equals.
        block: Among equals, so many neighbours are chosen together.
        key: Seeds that choice. With None, the first are chosen.
    """
    chosen: list[list[Ranges]] = [[] for _ in sizes]
    for pools in _tiers(count, sizes, seen, earlier):
        totals = [pool.total for pool in pools]
        if sum(totals) > count:
            parts = enumerate(zip(pools, apportion(count, totals), strict=True))
            pools = [_some(pool, n, block, key and derive(key, number)) for number, (pool, n) in parts]
        for own, pool in zip(chosen, pools, strict=True):
            own.append(pool)
        if (count := count - sum(totals)) <= 0:
            break
    return list(map(Ranges.sum, chosen))


def _tiers(
    count: int, sizes: Sequence[int], seen: Sequence[Ranges], earlier: Sequence[Ranges]
) -> Iterator[list[Ranges]]:
    """The items in the order of their turns, as sets of items that have an equal claim."""
    deepest = max(one.depth for one in seen)
    for times in range(deepest + 1):
        pools = [Ranges.below(size) - own.beyond(times) for size, own in zip(sizes, seen, strict=True)]
        if times == deepest:  # from here on all are equal, so whole passes are taken at once
            yield [Ranges.below(size, count // sum(sizes)) for size in sizes]
        count -= sum(pool.total for pool in pools)
        first = [pool - own for pool, own in zip(pools, earlier, strict=True)]
        yield first
        yield [pool - own for pool, own in zip(pools, first, strict=True)]


def _some(pool: Ranges, count: int, block: int, key: int | None) -> Ranges:
    if not count:
        return NOTHING
    places = Ranges.below(count)
    if key is not None:
        places = BlockOrder(pool.total, block, key).image(places)
    return Runs(pool.starts, np.subtract(pool.stops, pool.starts)).image(places)
