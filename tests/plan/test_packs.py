import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsgen.plan import packs
from wdsgen.plan.packs import PackPlan, SizeClass
from wdsgen.plan.shares import Share


def plan_of(sizes, budget, world_size, seed=0, shuffle=True, cost=float):
    members = {size: np.flatnonzero(sizes == size) for size in np.unique(sizes).tolist()}
    classes = [SizeClass([Share(own, [len(own)])], size, cost(size)) for size, own in members.items()]
    return PackPlan(classes, len(sizes), budget, world_size=world_size, seed=seed, shuffle=shuffle)


def walked(plan, epoch=0, start=0):
    return [[one.tolist() for one in step] for step in plan.walk(epoch, start)]


def pictures_and_clips(count, clips, has_text):
    rng = np.random.default_rng(0)
    frames = np.where(rng.random(count) < clips, rng.choice([5, 9, 13], count), 1)
    return rng.choice([240, 252, 256, 576, 960, 1008, 1024], count) * frames + has_text * rng.integers(
        5, 120, count
    )


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 100), min_size=1, max_size=120),
    st.integers(1, 5),
    st.integers(0, 99),
    st.booleans(),
    st.booleans(),
)
def test_every_epoch_has_every_item_once_within_the_budget_from_any_start(
    sizes, world_size, seed, shuffle, is_costly
):
    sizes = np.array(sizes)
    plan = plan_of(sizes, 100, world_size, seed, shuffle, (lambda n: n * n) if is_costly else float)
    for epoch in (0, 3):
        steps = walked(plan, epoch)
        assert len(steps) == len(plan)
        assert sorted(item for step in steps for one in step for item in one) == list(range(len(sizes)))
        assert all(len(step) == world_size and max(sizes[one].sum() for one in step) <= 100 for step in steps)
        assert all(all(step) for step in steps[:-1]) and any(steps[-1])
        assert walked(plan, epoch, seed % len(steps)) == steps[seed % len(steps) :]


@pytest.mark.parametrize(
    ("count", "clips", "has_text"), [(300, 0.3, False), (2000, 0.3, True), (2000, 0.7, True)]
)
@pytest.mark.parametrize("world_size", [2, 8])
def test_packs_are_full_and_the_ranks_loads_are_even(count, clips, has_text, world_size):
    sizes = pictures_and_clips(count, clips, has_text)
    loads = np.array(
        [[sizes[one].sum() for one in step] for step in plan_of(sizes, 16384, world_size).walk(0)]
    )[:-1]
    assert loads.mean() > 0.97 * 16384
    assert (loads.min(axis=1) > 0.97 * loads.max(axis=1)).all()


def test_a_cost_is_balanced_in_place_of_the_tokens():
    sizes = pictures_and_clips(4000, 0.3, True)

    def idle_share(plan):
        costs = np.array([[(sizes[one] ** 2.0).sum() for one in step] for step in plan.walk(0)])[:-1]
        return 1 - costs.mean(axis=1).sum() / costs.max(axis=1).sum()

    assert (
        idle_share(plan_of(sizes, 16384, 8, cost=lambda n: n * n))
        < 0.03
        < idle_share(plan_of(sizes, 16384, 8))
    )


def test_a_large_set_repeats_the_forms_of_a_sample(monkeypatch):
    monkeypatch.setattr(packs, "_SAMPLE", 500)
    sizes = pictures_and_clips(8000, 0.3, False)
    plan = plan_of(sizes, 16384, 2)
    steps = walked(plan)
    assert sorted(item for step in steps for one in step for item in one) == list(range(8000))
    assert sizes.sum() > 0.99 * 16384 * 2 * (len(steps) - 1)
    assert len({str([sorted(sizes[one]) for one in step]) for step in steps}) < len(steps) / 3
    assert walked(plan, 0, 301) == steps[301:]
