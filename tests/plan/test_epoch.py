from collections import Counter
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wdsgen.plan.epoch import Bucket, Plan
from wdsgen.plan.lanes import block_length
from wdsgen.plan.shares import Share, apportion
from wdsgen.plan.slices import BatchSplitter

shapes = st.lists(
    st.tuples(st.integers(1, 300), st.integers(1, 12), st.integers(1, 40)), min_size=1, max_size=4
)
seeds = st.integers(0, 2**32)


def plan_of(shapes, seed=0, shuffle=True, drop=False):
    """`shapes` are (items, slots, block). The buckets' items are mixed."""
    owners = np.random.RandomState(0).permutation(np.repeat(range(len(shapes)), [s[0] for s in shapes]))
    buckets = [
        Bucket([Share(np.flatnonzero(owners == i), [count])], slots, block)
        for i, (count, slots, block) in enumerate(shapes)
    ]
    return Plan(buckets, len(owners), seed=seed, shuffle=shuffle, drop=drop), owners


def walked(plan, epoch=0, start=0):
    return [(bucket, items.tolist()) for bucket, items in plan.walk(epoch, start)]


@given(shapes, seeds, st.booleans())
def test_an_epoch_has_every_item_once_in_batches_of_one_bucket(shapes, seed, shuffle):
    plan, owners = plan_of(shapes, seed, shuffle)
    steps = walked(plan)
    assert sorted(item for _, items in steps for item in items) == list(range(len(owners)))
    assert all(set(owners[items]) == {bucket} for bucket, items in steps)
    assert len(steps) == len(plan) == sum(-(-count // slots) for count, slots, _ in shapes)


@given(shapes, seeds, st.booleans(), st.booleans())
def test_starting_at_any_step_gives_the_rest_of_the_epoch(shapes, seed, shuffle, drop):
    plan, _ = plan_of([(count // 4 + 1, slots, block) for count, slots, block in shapes], seed, shuffle, drop)
    steps = walked(plan, 3)
    for start in range(len(steps) + 1):
        assert walked(plan, 3, start) == steps[start:]


@given(shapes, seeds)
def test_dropping_leaves_only_full_batches(shapes, seed):
    steps = walked(plan_of(shapes, seed, drop=True)[0])
    items = [item for _, batch in steps for item in batch]
    assert all(len(batch) == shapes[bucket][1] for bucket, batch in steps)
    assert len(set(items)) == len(items) == sum(count - count % slots for count, slots, _ in shapes)


def test_dropping_leaves_out_other_items_each_epoch():
    plan, _ = plan_of([(103, 10, 5)], drop=True)
    left_out = [
        set(range(103)) - {i for _, items in walked(plan, epoch) for i in items} for epoch in range(8)
    ]
    assert not set.intersection(*left_out)


def test_seed_and_epoch_are_not_interchangeable():
    orders = {str(walked(plan_of([(200, 8, 4)], seed)[0], epoch)) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9


def test_without_blocks_every_item_is_as_likely_at_every_place():
    plan, _ = plan_of([(12, 4, 1)])
    counts = np.zeros((12, 12))
    for epoch in range(1200):
        counts[np.arange(12), [item for _, items in walked(plan, epoch) for item in items]] += 1
    assert ((counts - 100) ** 2 / 100).sum() < 185  # chi-squared with 121 degrees of freedom, p = 0.0002


def test_a_rank_reads_long_runs():
    block = block_length(100_000, 64, 10_000)
    plan, _ = plan_of([(100_000, 64, block)])
    dealer = BatchSplitter(1, 4, short=False)
    own = np.unique(np.concatenate([dealer.split_batch(items, 64, 0).items for _, items in plan.walk(0)]))
    assert len(own) / (np.diff(own) > 1).sum() > 2_000_000 / 10_000


@given(st.integers(1, 6), st.integers(1, 5), st.integers(1, 4), st.booleans(), st.booleans(), st.data())
def test_ranks_share_a_step_without_loss_and_keep_their_slots(world, each, copies, short, scatter, data):
    slots = world * each
    items = np.arange(100, 100 + data.draw(st.integers(1, slots)))

    def hands(size):
        return [
            BatchSplitter(rank, size, short, copies, scatter).split_batch(items, slots, 7)
            for rank in range(size)
        ]

    def valid(size):
        return sorted(
            (s, i)
            for hand in hands(size)
            for s, i in zip(*(c[hand.valid] for c in (hand.slots, hand.items)), strict=True)
        )

    assert Counter(item for _, item in valid(world)) == dict.fromkeys(items, copies)
    assert valid(world) == valid(1)
    for hand in hands(world):
        assert set(hand.items) <= set(items)
        assert len(hand.items) == each * copies or (short and len(hand.items) > 0)


@given(st.integers(0, 10**9), st.lists(st.integers(1, 1000), min_size=1, max_size=8))
def test_shares_are_whole_and_within_one_of_exact(total, weights):
    counts = apportion(total, weights)
    assert sum(counts) == total
    assert all(abs(c - Fraction(w * total, sum(weights))) < 1 for c, w in zip(counts, weights, strict=True))
