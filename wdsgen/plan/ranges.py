"""Which numbers have been taken, and how often, without a value for each number."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Ranges:
    """A multiset of numbers: each is in it once for every range that holds it.

    The starts and the stops are each ascending, and no range is empty. Sorting the two apart pairs them anew,
    which leaves every number in as many ranges as before.
    """

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, starts: Any, stops: Any) -> "Ranges":
        """A number is in it as many times as there are more starts than stops at or before it, if any."""
        starts, stops = _ascending(starts), _ascending(stops)
        is_kept = starts < stops
        starts, stops = starts[is_kept], stops[is_kept]
        is_apart = np.append(True, starts[1:] != stops[:-1])[: len(starts)]
        return cls(starts[is_apart], stops[np.roll(is_apart, -1)])

    @classmethod
    def below(cls, stop: int, times: int = 1) -> "Ranges":
        """The numbers from 0 to `stop`, each so many times."""
        return cls.of(np.zeros(times), np.full(times, stop))

    @classmethod
    def each(cls, numbers: np.ndarray) -> "Ranges":
        return cls.of(numbers, numbers + 1)

    @classmethod
    def sum(cls, parts: Iterable["Ranges"]) -> "Ranges":
        parts = [part for part in parts if part]
        if len(parts) < 2:
            return parts[0] if parts else NOTHING
        return cls.of(
            np.concatenate([one.starts for one in parts]), np.concatenate([one.stops for one in parts])
        )

    def __bool__(self) -> bool:
        return bool(len(self.starts))

    def __add__(self, other: "Ranges") -> "Ranges":
        return Ranges.sum([self, other])

    def __sub__(self, other: "Ranges") -> "Ranges":
        """A number that `other` has more often is in the result no times."""
        if not (self and other):
            return self
        return Ranges.of(np.append(self.starts, other.stops), np.append(self.stops, other.starts))

    @property
    def total(self) -> int:
        return int((self.stops - self.starts).sum())

    @property
    def depth(self) -> int:
        """The most times that any number is in it."""
        return int(np.max(np.searchsorted(self.starts, self.stops) - np.arange(len(self.stops)), initial=0))

    def beyond(self, times: int) -> "Ranges":
        """Each number so many times fewer."""
        return (
            Ranges.of(self.starts[times:], self.stops[: max(len(self.stops) - times, 0)]) if times else self
        )

    def within(self, start: int, stop: int) -> "Ranges":
        """The numbers from `start` to `stop`, counted from `start`."""
        return Ranges.of(self.starts.clip(start, stop) - start, self.stops.clip(start, stop) - start)

    def shifted(self, by: int) -> "Ranges":
        return Ranges(self.starts + by, self.stops + by)

    def wrapped(self, size: int) -> "Ranges":
        """Each number modulo `size`."""
        if not self or self.stops[-1] <= size:
            return self
        starts, lengths = self.cut_every(size)
        return Ranges.of(starts % size, starts % size + lengths)

    def cut_every(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """The starts and lengths of its pieces, once it is cut at every multiple of `step`."""
        owners, cells = spread(self.starts // step, (self.stops - 1) // step + 1)
        starts = np.maximum(self.starts[owners], cells * step)
        return starts, np.minimum(self.stops[owners], (cells + 1) * step) - starts

    def moved(self, starts: np.ndarray, stops: np.ndarray, shifts: np.ndarray) -> "Ranges":
        """Add to each number the shift of the piece that holds it. A number in no piece is left out.

        The pieces are ascending and do not overlap.
        """
        owners, pieces = spread(
            np.searchsorted(stops, self.starts, "right"), np.searchsorted(starts, self.stops)
        )
        firsts, ends = (
            np.maximum(self.starts[owners], starts[pieces]),
            np.minimum(self.stops[owners], stops[pieces]),
        )
        return Ranges.of(firsts + shifts[pieces], ends + shifts[pieces])

    def times(self, numbers: np.ndarray) -> np.ndarray:
        """How many times each of these numbers is in it."""
        return np.searchsorted(self.starts, numbers, "right") - np.searchsorted(self.stops, numbers, "right")

    def written_out(self) -> np.ndarray:
        return spread(self.starts, self.stops)[1]


NOTHING = Ranges(np.empty(0, np.int64), np.empty(0, np.int64))


def spread(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every number in these ranges: which range it is in, and the number."""
    lengths = np.maximum(stops - starts, 0)
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(lengths) + lengths)[owners]


def _ascending(edges: Any) -> np.ndarray:
    flat = np.asarray(edges, np.int64).ravel()
    return flat if np.all(flat[1:] >= flat[:-1]) else np.sort(flat)
