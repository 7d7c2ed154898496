"""Long sequences of item numbers that are computed where they are asked for, and never written out."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np

from wdsgen.plan.ranges import Ranges


class Numbers(Protocol):
    """What a plan needs of a sequence. A numpy array has both methods."""

    def __len__(self) -> int: ...

    def __getitem__(self, places: np.ndarray, /) -> np.ndarray: ...


def written_out(numbers: Numbers) -> np.ndarray:
    return numbers[np.arange(len(numbers))]


def mean_run(numbers: Numbers) -> float:
    """The mean length of the runs of consecutive numbers, estimated from the start of the sequence."""
    some = numbers[np.arange(min(len(numbers), 1 << 14))]
    return len(some) / (1 + np.count_nonzero(np.diff(some) != 1))


class Computed:
    """A sequence whose values `at` gives, for an array of places."""

    def __init__(self, length: int, at: Callable[[np.ndarray], np.ndarray]) -> None:
        self._length, self._at = length, at

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return self._at(places)


class Runs:
    """Runs of consecutive numbers, one after another."""

    def __init__(self, firsts: np.ndarray, lengths: np.ndarray) -> None:
        self._ends = np.cumsum(lengths, dtype=np.int64)
        self._shifts = firsts - (self._ends - lengths)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        return places + self._shifts[np.searchsorted(self._ends, places, "right")]

    @classmethod
    def of(cls, numbers: Numbers) -> "Runs":
        if isinstance(numbers, Runs):
            return numbers
        values = written_out(numbers).astype(np.int64)
        firsts = np.flatnonzero(np.diff(values, prepend=values[:1] - 2) != 1)
        return cls(values[firsts], np.diff(firsts, append=len(values)))

    def image(self, places: Ranges) -> Ranges:
        """The numbers at these places."""
        return places.moved(np.append(0, self._ends[:-1]), self._ends, self._shifts)

    def places_of(self, numbers: Ranges) -> Ranges:
        """Where it has any of these numbers. Its runs must be ascending."""
        return numbers.moved(
            np.append(0, self._ends[:-1]) + self._shifts, self._ends + self._shifts, -self._shifts
        )


def chained(parts: Sequence[Numbers]) -> Numbers:
    """The parts, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts)])

    def at(places: np.ndarray) -> np.ndarray:
        owners, found = np.searchsorted(starts, places, "right") - 1, np.empty(places.shape, np.int64)
        for number in np.unique(owners).tolist():
            found[owners == number] = parts[number][places[owners == number] - starts[number]]
        return found

    return Computed(int(starts[-1]), at)


def chained_places(places: Ranges, sizes: Sequence[int]) -> list[Ranges]:
    """For each part of a chain, which of its own places these are."""
    edges = np.cumsum([0, *sizes]).tolist()
    return [places] if len(sizes) == 1 else [places.within(*pair) for pair in pairwise(edges)]


def interleaved_places(places: Ranges, sizes: Sequence[int]) -> list[Ranges]:
    """For each part of an interleaving, which of its own places these are."""
    starts, stops = (taken_of_each(sizes, edges).T for edges in (places.starts, places.stops))
    return list(map(Ranges.of, starts, stops))


def interleaved(parts: Sequence[Numbers]) -> Numbers:
    """The parts merged, so that each keeps its order and is spread evenly over the whole."""
    total = sum(map(len, parts))

    def at(places: np.ndarray) -> np.ndarray:
        found = np.empty(places.size, np.int64)
        open_places, left, rest = np.arange(places.size), places.ravel(), total
        for part in parts:
            before = _share(left, len(part), rest)
            is_own = _share(left + 1, len(part), rest) > before
            if is_own.any():
                found[open_places[is_own]] = part[before[is_own]]
            open_places, left, rest = open_places[~is_own], (left - before)[~is_own], rest - len(part)
        return found.reshape(places.shape)

    return Computed(total, at)


def taken_of_each(sizes: Sequence[int], counts: np.ndarray) -> np.ndarray:
    """int64 [counts, sizes]: how many of each part are among the first `counts` of their interleaving.

    After its end, the interleaving starts again.
    """
    rest = sum(sizes)
    rounds, left = np.divmod(counts, rest)
    taken = rounds[:, None] * np.array(sizes)
    for number, size in enumerate(sizes):
        share = _share(left, size, rest)
        taken[:, number] += share
        left, rest = left - share, rest - size
    return taken


def _share(counts: np.ndarray, size: int, total: int) -> np.ndarray:
    """`counts` × `size` / `total`, rounded."""
    exact = counts.astype(object if size * total >= 2**62 else np.int64)
    return ((exact * size + total // 2) // total).astype(np.int64)
