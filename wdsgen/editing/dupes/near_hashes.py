"""Finding the 64-bit hashes that differ in only a few bits, without comparing or holding every pair."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

_EQUAL_BLOCKS = 4
"""With fewer, a million hashes would agree in them by chance more often than there are hashes."""
_NEIGHBOURS = 3
_PAIRS_AT_ONCE = 1 << 18
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_BITS_IN_16 = np.array([number.bit_count() for number in range(1 << 16)], np.uint8)


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many bits differ."""
    counts = _BITS_IN_16[np.atleast_1d(a ^ b).view(np.uint16)]
    return counts[0::4] + counts[1::4] + counts[2::4] + counts[3::4]


def clusters(hashes: np.ndarray, distance: int) -> np.ndarray:
    """A label for each hash, which is equal for hashes that a chain of near hashes joins.

    Cut into `distance` + 4 blocks, two near hashes agree in four of them. So the hashes are sorted by each
    choice of four blocks, and only those in a *run*, which agree in these blocks, are compared.
    """
    distinct, which = np.unique(hashes, return_inverse=True)
    found = _Clusters(distinct, distance)
    blocks = distance + _EQUAL_BLOCKS
    # Each block takes every nth bit, since neighbouring bits of a picture's hash tend to agree.
    masks = [sum(1 << bit for bit in range(block, 64, blocks)) for block in range(blocks)]
    # The frames of a video make long runs. Comparing close neighbours first puts most of a run in one
    # cluster, and the members of one cluster need not be compared with each other.
    with_long_runs = []
    for chosen in combinations(masks, _EQUAL_BLOCKS):
        mask = np.uint64(sum(chosen))
        numbers, runs = _runs(distinct & mask)
        for step in range(1, _NEIGHBOURS + 1):
            places = np.flatnonzero(runs[step:] == runs[:-step])
            found.join_if_near(numbers[places], numbers[places + step])
        if (runs[_NEIGHBOURS + 1 :] == runs[: -_NEIGHBOURS - 1]).any():
            with_long_runs.append(mask)
    for mask in with_long_runs:
        numbers, runs = _runs(distinct & mask)
        is_long = np.bincount(runs)[runs] > _NEIGHBOURS + 1
        numbers, runs = numbers[is_long], runs[is_long]
        for first, second in _pairs_across_clusters(runs, found.labels_of(numbers)):
            found.join_if_near(numbers[first], numbers[second])
    return found.labels_of(which)


class _Clusters:
    """A union-find over the numbers of distinct hashes, for many pairs at a time."""

    def __init__(self, hashes: np.ndarray, distance: int) -> None:
        self._hashes, self._distance = hashes, distance
        self._parents = np.arange(len(hashes))

    def labels_of(self, numbers: np.ndarray) -> np.ndarray:
        labels = self._parents[numbers]
        while ((above := self._parents[labels]) != labels).any():
            self._parents[labels] = self._parents[above]  # shortens the way for the next call
            labels = self._parents[labels]
        self._parents[numbers] = labels
        return labels

    def join_if_near(self, first: np.ndarray, second: np.ndarray) -> None:
        is_near = distances(self._hashes[first], self._hashes[second]) <= self._distance
        first, second = first[is_near], second[is_near]
        while len(first):
            first, second = self.labels_of(first), self.labels_of(second)
            is_apart = first != second
            first, second = first[is_apart], second[is_apart]
            np.minimum.at(self._parents, np.maximum(first, second), np.minimum(first, second))


def _runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the keys that occur more than once, equal keys together, and the number of each run.

    Now and then, two different keys share a run.
    """
    # Sorting each key's hash with its number in the low bits is several times as fast as an argsort.
    bits = np.uint64(len(keys).bit_length())
    packed = np.sort(
        (keys ^ keys >> np.uint64(32)) * _MIXER >> bits << bits | np.arange(len(keys), dtype=np.uint64)
    )
    keys = packed >> bits
    repeats = np.zeros(len(keys), bool)
    repeats[1:] = keys[1:] == keys[:-1]
    places = np.flatnonzero(repeats | np.roll(repeats, -1))
    numbers = packed[places] & (np.uint64(1) << bits) - np.uint64(1)
    return numbers.astype(np.int64), np.cumsum(~repeats[places])


def _pairs_across_clusters(runs: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of every two members of a run that have different labels, a bounded number at a time."""
    order = np.lexsort((labels, runs))
    runs = runs[order]
    parts = runs * (labels.max() + 1) + labels[order]
    # Each member is paired with those from the end of its label's part to the end of its run.
    starts = np.searchsorted(parts, parts, "right")
    counts = np.searchsorted(runs, runs, "right") - starts
    ends = np.cumsum(counts)
    for done in range(0, ends[-1], _PAIRS_AT_ONCE):
        pairs = np.arange(done, min(done + _PAIRS_AT_ONCE, ends[-1]))
        members = np.searchsorted(ends, pairs, "right")
        yield order[members], order[starts[members] + pairs - (ends - counts)[members]]
