"""Finding dissolves: stretches in which each part of the picture goes evenly from one shot to another.

Movement also changes the picture, but not evenly. So a dissolve between shots that move fast is not found.
"""

import numpy as np

from wdsgen.codecs.video.thumbnails import CELLS, inside_bars, likeness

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
        tried = [
            (end - 4 * quarter, quarter)
            for quarter in _QUARTERS
            for end in range(
                max(self._count + -self._count % quarter, 4 * quarter), first + len(held), quarter
            )
        ]
        self._recent, self._count = held[-4 * _QUARTERS[-1] :].copy(), first + len(held)
        starts, quarters = np.array(tried, int).reshape(-1, 2).T
        before, change = held[starts - first], held[starts - first + 4 * quarters]
        change -= before
        size = np.abs(change).mean((1, 2))
        left = np.flatnonzero(size > 4)
        for step in (2, 1, 3):
            blend = before[left] + change[left] * (step / 4)
            error = np.abs(held[starts[left] - first + step * quarters[left]] - blend).mean((1, 2))
            left = left[error < _UNEVEN * size[left]]
            if not len(left):
                return
        before, after = before[left], before[left] + change[left]
        is_widespread = (np.abs(change[left]) > 0.15 * size[left, None, None]).mean((1, 2)) > 0.5
        # A fade belongs to its shot, which the black frames end.
        is_lit = np.minimum(before.max((1, 2)), after.max((1, 2))) > 12
        left = left[is_widespread & is_lit & (likeness(before, after, inside_bars(before, after)) < 0.5)]
        self.found += map(range, starts[left] + 1, starts[left] + 4 * quarters[left])
