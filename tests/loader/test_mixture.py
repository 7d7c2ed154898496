from collections import Counter
from itertools import pairwise

import pytest

from tests.loader.sets import load, numbers, plain, write_set
from wdsgen import Loader, Mixture, WdsgenError, bucket_batch, decode, group_by_prompt


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    return [write_set(root / "large", [60, 30]), write_set(root / "small", [10], first=1000)]


def seen(loader):
    return Counter(number for batch in loader for number in numbers(batch))


def test_repeats_give_each_sample_exactly_that_often(sets):
    expected = dict.fromkeys(range(90), 1) | dict.fromkeys(range(1000, 1010), 3)
    assert seen(load(Mixture(sets, repeats=[1, 3]), 8)) == expected


def test_weights_are_exact_in_each_epoch_and_fair_over_several(sets):
    loader = load(Mixture(sets, weights=[2, 1], samples=45), 4)
    epochs = [seen(loader) for _ in range(6)]
    assert all(sum(n for number, n in epoch.items() if number >= 1000) == 15 for epoch in epochs)
    assert sum(epochs, Counter()) == dict.fromkeys(range(90), 2) | dict.fromkeys(range(1000, 1010), 9)


def test_a_batch_says_which_set_each_sample_is_of(sets):
    for batch in load(Mixture(sets), 8):
        assert batch["dataset"].tolist() == (batch["latents"][:, 0, 0, 0] >= 1000).long().tolist()


def test_a_mixture_resumes_at_every_step(sets):
    loader = load(Mixture(sets, weights=[1, 1]), 16)
    loader.set_epoch(2)
    states, batches = zip(*((loader.state_dict(), plain(batch)) for batch in loader), strict=True)
    for step, state in enumerate(states[:-1], 1):
        resumed = load(Mixture(sets, weights=[1, 1]), 16)
        resumed.load_state_dict(state)
        assert tuple(map(plain, resumed)) == batches[step:]


def test_groups_stay_whole_and_apart_though_sets_share_ids(tmp_path):
    sets = [write_set(tmp_path / str(first), [12], first=first, group_size=3) for first in (0, 300)]
    groups = {}
    for batch in Loader(Mixture(sets, repeats=[1, 2]), group_by_prompt(4), decode()):
        for group, number in zip(batch["group"].tolist(), numbers(batch), strict=True):
            groups.setdefault(group, []).append(number)
    firsts = sorted([0, 3, 6, 9] + [300, 303, 306, 309] * 2)
    assert sorted(groups.values()) == [[first, first + 1, first + 2] for first in firsts]


def test_sets_with_other_fields_mix_on_those_that_they_share(sets, tmp_path):
    mixture = Mixture([sets[1], write_set(tmp_path, [6], text=True)])
    with pytest.raises(WdsgenError, match=r"has mask, text.*fields=\['cls', 'latents'\]"):
        load(mixture, 4)
    assert len(seen(Loader(mixture, bucket_batch(4), decode(fields=["cls", "latents"])))) == 16


@pytest.mark.parametrize(
    "options",
    [{"weights": [1]}, {"weights": [1, -1]}, {"weights": [1, 1], "repeats": [1, 1]}, {"weights": [1, 1e-9]}],
)
def test_shares_that_cannot_hold_are_refused(sets, options):
    with pytest.raises(WdsgenError, match=r"weights|no sample"):
        load(Mixture(sets, **options), 4)


def test_taking_part_of_a_set_reaches_every_sample_and_gives_rare_shapes_their_share(tmp_path):
    write_set(tmp_path, [180, *[1] * 20])
    loader = load(Mixture([tmp_path], weights=[1], samples=10), 2)
    counts = Counter()
    for _ in range(20):
        batches = list(loader)
        assert len(batches) == len(loader)
        counts.update(number for batch in batches for number in numbers(batch))
    assert counts == dict.fromkeys(range(200), 1)


def test_a_small_set_is_spread_over_the_epoch(tmp_path):
    # Large enough to be shuffled in blocks.
    large = write_set(tmp_path / "large", [1940], side=32, shard_size="4MB")
    small = write_set(tmp_path / "small", [60], side=32)
    steps = [batch["__step__"] for batch in load(Mixture([large, small]), 8) if batch["dataset"].any()]
    assert max(later - earlier for earlier, later in pairwise([0, *steps, 250])) < 40
