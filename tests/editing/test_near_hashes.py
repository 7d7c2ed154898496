"""The search for near hashes, against comparing every pair."""

from itertools import combinations

import numpy as np
import pytest

from wdsgen.editing.dupes.near_hashes import clusters, near_pairs


@pytest.mark.parametrize("distance", [0, 1, 6, 10])
def test_it_finds_exactly_the_pairs_within_the_distance(distance):
    rng = np.random.default_rng(distance)
    seeds = rng.integers(0, 2**64, 20, np.uint64).tolist()
    flips = [sum(1 << int(bit) for bit in rng.choice(64, rng.integers(9), replace=False)) for _ in range(300)]
    hashes = sorted({seeds[i % 20] ^ flip for i, flip in enumerate(flips)})
    expected = [
        [i, j]
        for i, j in combinations(range(len(hashes)), 2)
        if (hashes[i] ^ hashes[j]).bit_count() <= distance
    ]
    assert near_pairs(np.array(hashes, np.uint64), distance).tolist() == expected
    assert expected or not distance


def test_a_chain_of_near_hashes_is_one_cluster():
    chain = [(1 << bits) - 1 for bits in np.random.default_rng(0).permutation(30).tolist()]
    labels = clusters(np.array([*chain, 2**64 - 1, chain[0]], np.uint64), 1).tolist()
    assert len({*labels[:30], labels[31]}) == 1 and labels[30] != labels[0]
