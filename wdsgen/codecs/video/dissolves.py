"""Finding dissolves: stretches in which each part of the picture goes evenly from one shot to another.

Movement also changes the picture, but not evenly. So a dissolve between shots that move fast is not found.
"""

import numpy as np

from wdsgen.codecs.video.thumbnails import CELLS, difference, inside_bars, likeness

_QUARTERS = (2, 3, 4, 6, 8, 12, 16, 24)
"""A quarter of each length that is tried, in frames."""
_UNEVEN = 0.2
"""How far frames may be from an even blend of the two ends, as a share of the ends' difference."""


class DissolveFinder:
    """Is given the brightness of each frame's cells, in batches."""

    def __init__(self) -> None:
        self.found: list[range] = []
        """Frame numbers. The ranges may overlap."""
        self._recent = np.zeros((0, *CELLS), np.float32)
        self._count = 0

    def add(self, cells: np.ndarray) -> None:
        """`cells` is float32 [T,12,16]."""
        first = self._count - len(self._recent)
        held = np.concatenate([self._recent, cells])
        ends = [
            np.arange(max(self._count + -self._count % q, 4 * q), first + len(held), q) for q in _QUARTERS
        ]
        quarters = np.repeat(_QUARTERS, [len(some) for some in ends])
        starts = np.concatenate(ends) - 4 * quarters
        self._recent, self._count = held[-4 * _QUARTERS[-1] :].copy(), first + len(held)
        # Most stretches are ruled out by a few of their cells.
        for pictures, steps in ((held[:, 1::2, 1::2].copy(), (2,)), (held, (2, 1, 3))):
            before, after = pictures[starts - first], pictures[starts - first + 4 * quarters]
            size = difference(before, after)
            is_even = size > 4
            for step in steps:
                blend = before + (after - before) * (step / 4)
                is_even &= difference(pictures[starts - first + step * quarters], blend) < _UNEVEN * size
            starts, quarters = starts[is_even], quarters[is_even]
            if not len(starts):
                return
        before, after, size = before[is_even], after[is_even], size[is_even]
        is_widespread = (np.abs(after - before) > 0.15 * size[:, None, None]).mean((1, 2)) > 0.5
        # A fade belongs to its shot, which the black frames end.
        is_lit = np.minimum(before.max((1, 2)), after.max((1, 2))) > 12
        is_found = is_widespread & is_lit & (likeness(before, after, inside_bars(before, after)) < 0.5)
        self.found += map(range, (starts + 1)[is_found], (starts + 4 * quarters)[is_found])
