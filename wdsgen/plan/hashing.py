"""Randomness as a function of where it is needed.

Nothing here uses a library's generator, whose stream may change between releases: a saved position
must give the same order for good.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_30, _27, _31, _11 = map(np.uint64, (30, 27, 31, 11))


def derive(*parts: int | str) -> int:
    """A 64-bit key for a tuple of values."""
    return xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def bits(key: int, numbers: np.ndarray) -> np.ndarray:
    """A uint64 for each number, by SplitMix64. Different numbers never get the same one."""
    mixed = numbers.astype(np.uint64) * _GOLDEN + np.uint64(key)
    mixed = (mixed ^ (mixed >> _30)) * _FIRST
    mixed = (mixed ^ (mixed >> _27)) * _SECOND
    return mixed ^ (mixed >> _31)


def uniform(key: int, numbers: np.ndarray) -> np.ndarray:
    """A float64 in [0, 1) for each number."""
    return (bits(key, numbers) >> _11) * 2.0**-53


def permutation(key: int, count: int) -> np.ndarray:
    return np.argsort(bits(key, np.arange(count)))
