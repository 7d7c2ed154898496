"""Finding the 64-bit hashes that differ in only a few bits, without comparing every pair."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

_EQUAL_BLOCKS = 4
"""With fewer, a million hashes would agree in them by chance more often than there are hashes."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_BITS_IN_BYTE = np.array([number.bit_count() for number in range(256)], np.uint8)


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many bits differ."""
    return _BITS_IN_BYTE[np.atleast_1d(a ^ b).view(np.uint8).reshape(-1, 8)].sum(axis=1)


def near_pairs(hashes: np.ndarray, distance: int) -> np.ndarray:
    """int64 [n, 2]: the numbers of every two of these distinct hashes that differ in at most so many bits.

    Cut into `distance` + 4 blocks, two such hashes agree in four of them. So the hashes are sorted by each
    choice of four, and only neighbours are compared.
    """
    blocks = distance + _EQUAL_BLOCKS
    # Each block takes every nth bit, since neighbouring bits of a picture's hash tend to agree.
    masks = [sum(1 << bit for bit in range(block, 64, blocks)) for block in range(blocks)]
    found = [np.empty((0, 2), np.int64)]
    for chosen in combinations(masks, _EQUAL_BLOCKS):
        for a, b in _equal_pairs(hashes & np.uint64(sum(chosen))):
            is_near = distances(hashes[a], hashes[b]) <= distance
            found.append(np.sort(np.stack([a[is_near], b[is_near]], axis=1), axis=1))
    return np.unique(np.concatenate(found), axis=0)


def _equal_pairs(keys: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every pair of equal keys, and a few others."""
    # Sorting each key's hash with its number in the low bits is several times as fast as an argsort.
    bits = np.uint64(len(keys).bit_length())
    packed = np.sort(
        (keys ^ keys >> np.uint64(32)) * _MIXER >> bits << bits | np.arange(len(keys), dtype=np.uint64)
    )
    keys, step, low = packed >> bits, 1, (np.uint64(1) << bits) - np.uint64(1)
    places = np.flatnonzero(keys[1:] == keys[:-1])
    while len(places):
        yield (packed[places] & low).astype(np.int64), (packed[places + step] & low).astype(np.int64)
        step += 1
        places = places[places + step < len(keys)]
        places = places[keys[places + step] == keys[places]]


def clusters(hashes: np.ndarray, distance: int) -> np.ndarray:
    """A number for each hash, which is equal for those that a chain of near hashes joins."""
    distinct, which = np.unique(hashes, return_inverse=True)
    (a, b), labels = near_pairs(distinct, distance).T, np.arange(len(distinct))
    while (labels[a] != labels[b]).any():
        least = np.minimum(labels[a], labels[b])
        np.minimum.at(labels, np.concatenate([labels[a], labels[b]]), np.concatenate([least, least]))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels[which]
