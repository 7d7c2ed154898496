"""The range planner: which wanted byte ranges to read together, from a disk or over a network."""

import numpy as np

LONGEST_GAP = 1 << 18
"""No larger gap is read through. At an object store's latency, another request is faster."""


def plan_ranges(
    starts: np.ndarray,
    stops: np.ndarray,
    *,
    apart: np.ndarray | None = None,
    waste: float = 0,
    longest: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Merge ranges that are in ascending order within each file.

    Args:
        apart: For each range but the first, whether it must not be joined to the one before it.
        waste: Neighbours are always joined. The smallest gaps are too, up to this share of the wanted bytes.
        longest: About the most bytes to read at once.

    Returns:
        For each read, the number of its first range and the number after its last.
    """
    gaps = starts[1:] - stops[:-1]
    is_first = np.ones(len(starts), bool)
    is_first[1:] = gaps != 0
    if waste:
        near = np.flatnonzero((gaps > 0) & (gaps <= LONGEST_GAP))
        near = near[np.argsort(gaps[near], kind="stable")]
        is_first[near[np.cumsum(gaps[near]) <= waste * (stops - starts).sum()] + 1] = False
    if apart is not None:
        is_first[1:] |= apart
    if longest:
        read_starts = starts[np.flatnonzero(is_first)[np.cumsum(is_first) - 1]]
        is_first[1:] |= np.diff((starts - read_starts) // longest) != 0
    firsts = np.flatnonzero(is_first)
    return firsts, np.append(firsts[1:], len(starts))[: len(firsts)]
