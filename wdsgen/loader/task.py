"""A few steps that are made together, and where their samples lie."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from wdsgen.loader.schedule import Step
from wdsgen.read.fetched import Fetched
from wdsgen.read.index import Index
from wdsgen.read.reader import ShardReader


class Part(NamedTuple):
    """The samples that one set gives to a task."""

    set: int
    places: np.ndarray
    """Among all of the task's samples."""
    locations: np.ndarray


class Task(NamedTuple):
    steps: Sequence[Step]
    parts: Sequence[Part] = ()
    """Empty until the samples are located."""
    fetched: Sequence[Fetched] = ()
    """For each set, if any is remote."""

    @property
    def edges(self) -> list[int]:
        """Where each step's samples start, and where the last one's end."""
        return [0, *accumulate(len(step.rows) for step in self.steps)]

    def fetched_of(self, number: int) -> Fetched | None:
        return self.fetched[number] if self.fetched else None

    def portable(self, shelves: Sequence[ShardReader]) -> "Task":
        """With its own bytes alone, for another process."""
        if not self.fetched:
            return self
        fetched = [Fetched() for _ in shelves]
        for number, _, locations in self.parts:
            extents = shelves[number].extents(locations).reshape(-1, 4)[:, :3]
            fetched[number] = self.fetched[number].copy(extents.tolist())
        return self._replace(fetched=fetched)

    def column(self, name: str) -> np.ndarray:
        """A field of the locations, in the order of the samples."""
        if len(self.parts) == 1:
            return self.parts[0].locations[name]
        order = np.argsort(np.concatenate([part.places for part in self.parts]))
        return np.concatenate([part.locations[name] for part in self.parts])[order]

    def only(self, chosen: list[int]) -> "Task":
        """The task of some of the steps, given in order."""
        if len(chosen) == len(self.steps):
            return self
        is_kept = np.repeat([i in chosen for i in range(len(self.steps))], np.diff(self.edges))
        places = np.cumsum(is_kept) - 1
        parts = [
            Part(part.set, places[part.places[own]], part.locations.take(own))
            for part in self.parts
            if len(own := np.flatnonzero(is_kept[part.places]))
        ]
        return Task([self.steps[i] for i in chosen], parts, self.fetched)


def locate(indexes: Sequence[Index], steps: Sequence[Step]) -> Task:
    rows = np.concatenate([step.rows for step in steps])
    if steps[0].sets is None:
        return Task(steps, [Part(0, np.arange(len(rows)), indexes[0].locations(rows))])
    sets = np.concatenate([step.sets for step in steps])
    places = {number: np.flatnonzero(sets == number) for number in set(sets.tolist())}
    return Task(steps, [Part(n, own, indexes[n].locations(rows[own])) for n, own in places.items()])
