"""Random numbers as hashes of a key and a position.

Nothing here uses a library's generator, whose stream may change between releases: a saved position
must give the same order for ever.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_AT_ONCE = 1 << 20
_IN_CACHE = 1 << 15
_30, _27, _31, _11 = map(np.uint64, (30, 27, 31, 11))


def derive(*parts: int | str) -> int:
    """A 64-bit key for a tuple of values."""
    return xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def bits(key: int, numbers: np.ndarray) -> np.ndarray:
    """A uint64 for each number, by SplitMix64. Different numbers never get the same value."""
    mixed = numbers.astype(np.uint64) * _GOLDEN + np.uint64(key)
    mixed = (mixed ^ (mixed >> _30)) * _FIRST
    mixed = (mixed ^ (mixed >> _27)) * _SECOND
    return mixed ^ (mixed >> _31)


def uniform(key: int, numbers: np.ndarray) -> np.ndarray:
    """A float64 in [0, 1) for each number."""
    return (bits(key, numbers) >> _11) * 2.0**-53


def permutation(key: int, count: int) -> np.ndarray:
    return np.argsort(bits(key, np.arange(count)))


def permutation_from(key: int, edges: np.ndarray, start: int) -> tuple[list[int], Iterator[np.ndarray]]:
    """`permutation(key, edges[-1])` from `start` on, in parts, without holding all of it.

    Also returns how many of the numbers before `start` lie between each two `edges`.
    """
    count = int(edges[-1])
    # The hashes are uniform, so each band of their values holds a stretch of about the same length.
    bands = max(-(-count // _AT_ONCE), 1)

    def band(number: int) -> tuple[np.ndarray, np.ndarray]:
        """How many numbers of earlier bands lie between each two edges, and this band's numbers."""
        low, high = (np.uint64(min(edge * 2**64 // bands, 2**64 - 1)) for edge in (number, number + 1))
        before, found = np.zeros(len(edges) - 1, np.int64), [np.empty(0, np.int64)]
        for i, (first, end) in enumerate(pairwise(edges.tolist())):
            for at in range(first, end, _IN_CACHE):
                hashes = bits(key, np.arange(at, min(at + _IN_CACHE, end)))
                is_earlier = hashes < low
                before[i] += np.count_nonzero(is_earlier)
                found.append(at + np.flatnonzero(~is_earlier & ((hashes < high) | (number + 1 == bands))))
        numbers = np.concatenate(found)
        return before, numbers[np.argsort(bits(key, numbers))]

    number = min(start * bands // max(count, 1), bands - 1)
    before, numbers = band(number)
    while start < before.sum() or (start > before.sum() + len(numbers) and number + 1 < bands):
        number += -1 if start < before.sum() else 1
        before, numbers = band(number)
    passed, numbers = np.split(numbers, [start - int(before.sum())])
    before += np.diff(np.searchsorted(np.sort(passed), edges))

    def parts() -> Iterator[np.ndarray]:
        yield numbers
        yield from (band(later)[1] for later in range(number + 1, bands))

    return before.tolist(), parts()


def permuted(key: int, count: int, places: np.ndarray) -> np.ndarray:
    """A permutation of range(count), at these places only. It is a Feistel network, so it needs no table."""
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask, keys = (np.uint64(1) << half) - np.uint64(1), [derive(key, "round", i) for i in range(4)]
    values = places.astype(np.uint64).ravel()
    outside = np.arange(len(values))
    while len(outside):  # it permutes a power of four, so what lands beyond `count` goes round again
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (bits(round_key, right) & mask)
        values[outside] = left << half | right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64).reshape(places.shape)
