"""The search for near hashes, against comparing every pair."""

from itertools import combinations

import numpy as np
import pytest

from wdsgen.editing.dupes import near_hashes
from wdsgen.editing.dupes.near_hashes import clusters, distances


@pytest.mark.parametrize("distance", [0, 1, 6, 10])
@pytest.mark.parametrize(("scenes", "most_flips"), [(20, 9), (2, 14), (1, 4)])
def test_it_joins_exactly_the_hashes_that_near_pairs_connect(distance, scenes, most_flips):
    rng = np.random.default_rng(distance)
    seeds = rng.integers(0, 2**64, scenes, np.uint64).tolist()
    flips = [
        sum(1 << int(bit) for bit in rng.choice(64, rng.integers(most_flips), False)) for _ in range(300)
    ]
    hashes = [seeds[i % scenes] ^ flip for i, flip in enumerate(flips)]
    expected = list(range(len(hashes)))
    for i, j in combinations(range(len(hashes)), 2):
        if (hashes[i] ^ hashes[j]).bit_count() <= distance and expected[i] != expected[j]:
            kept, merged = sorted((expected[i], expected[j]))
            expected = [kept if label == merged else label for label in expected]
    labels = clusters(np.array(hashes, np.uint64), distance).tolist()
    assert [labels.index(label) for label in labels] == expected


def test_near_identical_frames_cost_comparisons_in_proportion_to_their_number(monkeypatch):
    def compared(count):
        bits = np.random.default_rng(0).integers(0, 24, (count, 5)).astype(np.uint64)
        sizes = []
        monkeypatch.setattr(near_hashes, "distances", lambda a, b: sizes.append(len(a)) or distances(a, b))
        assert len(set(clusters(np.bitwise_or.reduce(np.uint64(1) << bits, axis=1), 6).tolist())) == 1
        return sum(sizes)

    assert compared(8000) < 15 * compared(800)


def test_a_chain_of_near_hashes_is_one_cluster():
    chain = [(1 << bits) - 1 for bits in np.random.default_rng(0).permutation(30).tolist()]
    labels = clusters(np.array([*chain, 2**64 - 1, chain[0]], np.uint64), 1).tolist()
    assert len({*labels[:30], labels[31]}) == 1 and labels[30] != labels[0]
