"""Ranges, and what a plan says it has used, against counting one by one."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wdsgen.plan.epoch import Bucket, Plan
from wdsgen.plan.lanes import BlockOrder
from wdsgen.plan.quotas import least_seen
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.shares import Share, rotating_counts

spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)), max_size=8)


def both(pairs):
    ranges = Ranges.of([start for start, _ in pairs], [start + length for start, length in pairs])
    return ranges, Counter(number for start, length in pairs for number in range(start, start + length))


def counted(ranges):
    return Counter(ranges.written_out().tolist())


@given(spans, spans, st.integers(1, 12))
def test_ranges_count_as_a_counter_does(first, second, number):
    (a, of_a), (b, of_b) = both(first), both(second)
    assert (counted(a + b), counted(a - b)) == (of_a + of_b, of_a - of_b)
    assert (a.total, a.depth) == (of_a.total(), max(of_a.values(), default=0))
    assert counted(a.beyond(2)) == of_a - Counter(dict.fromkeys(of_a, 2))
    assert counted(a.wrapped(number)) == Counter(one % number for one in of_a.elements())
    assert a.times(np.arange(40)).tolist() == [of_a[one] for one in range(40)]


@given(spans, st.integers(40, 60), st.integers(1, 70), st.booleans())
def test_a_block_order_maps_ranges_as_it_maps_numbers(pairs, count, block, is_computed):
    ranges, order = both(pairs)[0], BlockOrder(count, block, 5, is_computed)
    assert counted(order.image(ranges)) == Counter(order.at(ranges.written_out()).tolist())


@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60), st.integers(1, 200)), min_size=1, max_size=3),
    st.tuples(st.integers(1, 7), st.integers(1, 5), st.sampled_from([4, 16])),
    st.booleans(),
    st.booleans(),
    st.integers(0, 3),
)
def test_a_plan_has_used_what_its_first_steps_take(sets, sizes, shuffle, drop, epoch):
    shares, start = [[], []], 0
    for *lengths, count in sets:
        for own, first, length, counts in zip(
            shares, (0, lengths[0]), lengths, rotating_counts(count, lengths), strict=True
        ):
            own.append(Share(np.arange(first, first + length), counts, start))
        start += sum(lengths)
    plan = Plan([Bucket(own, *sizes) for own in shares], start, seed=3, shuffle=shuffle, drop=drop)
    taken = Counter()
    for step, (_, items) in enumerate(plan.walk(epoch), 1):
        taken.update((items % start).tolist())
        if step % 5 == 1 or step == len(plan):
            used = [
                share.items[places.written_out()] + share.start for share, places in plan.used(epoch, step)
            ]
            assert Counter(np.concatenate(used).tolist()) == taken


@given(spans, spans, st.integers(1, 300), st.sampled_from([None, 9]))
def test_a_quota_takes_no_item_while_another_has_come_less_often(first, second, count, key):
    (a, of_a), (b, of_b) = both(first), both(second)
    chosen = least_seen(count, [40, 45], [a, b], [Ranges.below(7), Ranges.below(0)], 3, key)
    assert sum(one.total for one in chosen) == count
    after = [
        (counted(own), before + counted(own), size)
        for own, before, size in zip(chosen, (of_a, of_b), (40, 45), strict=True)
    ]
    least = min(total[item] for _, total, size in after for item in range(size))
    assert all(total[item] <= least + 1 for own, total, _ in after for item in own)
