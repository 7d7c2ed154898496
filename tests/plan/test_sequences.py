"""What is computed in place of being written out, against the same written out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsgen.plan import epoch, hashing
from wdsgen.plan.lanes import BlockOrder
from wdsgen.plan.sequences import Runs, interleaved, written_out
from wdsgen.plan.shares import Share, rotating_counts

keys = st.integers(0, 2**64 - 1)
sizes = st.lists(st.integers(1, 200), min_size=1, max_size=5)


@given(st.lists(st.tuples(st.integers(0, 10**10), st.integers(1, 20)), min_size=1))
def test_runs_are_their_numbers(runs):
    expected = [number for first, length in runs for number in range(first, first + length)]
    assert written_out(Runs(*np.array(runs).T)).tolist() == expected


@given(keys, st.integers(1, 3000), st.integers(1, 40))
def test_a_computed_order_has_every_item_once(key, count, block):
    order = BlockOrder(count, block, key, is_computed=True).at(np.arange(count))
    assert sorted(order.tolist()) == list(range(count))


def test_a_computed_permutation_favours_no_place():
    places = np.array([hashing.permuted(key, 100, np.array([0, 1])) for key in range(2000)])
    assert np.bincount(places[:, 0] // 10).min() > 150
    assert abs(np.corrcoef(places.T)[0, 1]) < 0.1


@given(keys, sizes, st.data())
def test_a_permutation_in_bands_is_the_whole_one_from_any_start(key, sizes, data):
    edges = np.cumsum([0, *sizes])
    whole, start = hashing.permutation(key, edges[-1]), data.draw(st.integers(0, int(edges[-1])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashing, "_AT_ONCE", 37)
        before, parts = hashing.permutation_from(key, edges, start)
        assert np.concatenate(list(parts)).tolist() == whole[start:].tolist()
    assert before == np.histogram(whole[:start], edges - 0.5)[0].tolist()


@given(sizes)
def test_interleaving_keeps_each_parts_order_and_spreads_it(sizes):
    found = written_out(interleaved([np.arange(size) + 1000 * i for i, size in enumerate(sizes)]))
    for i, size in enumerate(sizes):
        is_own = found // 1000 == i
        assert (found[is_own] % 1000).tolist() == list(range(size))
        assert np.abs(np.cumsum(is_own) - np.linspace(0, size, len(found) + 1)[1:]).max() <= len(sizes)


@given(sizes, st.integers(1, 500), st.booleans(), keys)
def test_epochs_of_part_of_a_set_are_equally_long_and_rotate_through_it(sizes, count, drop, seed):
    items = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    counts = rotating_counts(count, sizes)
    buckets = [epoch.Bucket([Share(*pair)], 1 if drop else 4, 3) for pair in zip(items, counts, strict=True)]
    plan = epoch.Plan(buckets, sum(sizes), seed=seed, shuffle=True, drop=drop)
    seen = np.zeros(sum(sizes), int)
    for number in range(min(2 * sum(sizes) // count + 2, 40)):
        steps = [items for _, items in plan.walk(number)]
        assert (len(steps), sum(map(len, steps))) == (len(plan), count)
        np.add.at(seen, np.concatenate(steps) % sum(sizes), 1)
    assert seen.max() - seen.min() <= 2


def test_a_huge_epoch_has_every_item_once_and_starts_anywhere():
    bucket = epoch.Bucket([Share(np.arange(5003), [5003])], 8, 2)
    plans = [
        epoch.Plan([bucket], 5003, seed=1, shuffle=True, drop=False, computes_blocks=computes)
        for computes in (False, True)
    ]
    old, new = ([items.tolist() for _, items in plan.walk(0)] for plan in plans)
    assert old != new and sorted(item for items in new for item in items) == list(range(5003))
    assert [items.tolist() for _, items in plans[1].walk(0, 301)] == new[301:]
