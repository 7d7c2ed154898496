"""A few steps that are made together, and where their samples lie."""

from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from wdsgen.loader.schedule.base import Step
from wdsgen.read.choices import Choices
from wdsgen.read.fetched import Fetched
from wdsgen.read.reads import Located
from wdsgen.read.table import Table


class Part(NamedTuple):
    """The samples that one set gives to a task. Views of one split give one part together."""

    set: int
    """The number of the set, or of the first of those views."""
    places: np.ndarray
    """The places of these samples among all of the task's samples."""
    located: Located


class Task(NamedTuple):
    steps: Sequence[Step]
    parts: Sequence[Part] = ()
    """Empty until the samples are located."""
    fetched: Sequence[Fetched] = ()
    """The fetched bytes of each set. Empty if all sets are local."""

    @property
    def edges(self) -> list[int]:
        """Where each step's samples start, and where the last step's samples end."""
        return [0, *accumulate(len(step.rows) for step in self.steps)]

    def fetched_of(self, number: int) -> Fetched | None:
        return self.fetched[number] if self.fetched else None

    def portable(self) -> "Task":
        """A copy to send to another process, with only the fetched bytes that this task needs."""
        if not self.fetched:
            return self
        fetched = [Fetched() for _ in self.fetched]
        for number, _, located in self.parts:
            fetched[number] = self.fetched[number].copy(located.extents().tolist())
        return self._replace(fetched=fetched)

    def column(self, name: str) -> np.ndarray:
        """An attribute of `Located`, in the order of the samples."""
        columns = [getattr(part.located, name) for part in self.parts]
        if len(columns) == 1:
            return columns[0]
        return np.concatenate(columns)[np.argsort(np.concatenate([part.places for part in self.parts]))]

    def only(self, chosen: list[int]) -> "Task":
        """A task with only the chosen steps, whose places are given in ascending order."""
        if len(chosen) == len(self.steps):
            return self
        is_kept = np.repeat([i in chosen for i in range(len(self.steps))], np.diff(self.edges))
        places = np.cumsum(is_kept) - 1
        parts = []
        for part in self.parts:
            kept = np.flatnonzero(is_kept[part.places])
            if len(kept):
                parts.append(Part(part.set, places[part.places[kept]], part.located.take(kept)))
        return Task([self.steps[i] for i in chosen], parts, self.fetched)


def first_views(tables: Sequence[Table]) -> np.ndarray:
    """For each set, the number of the first set that reads the same rows from the same bytes."""
    firsts: dict[Hashable, int] = {}
    return np.array(
        [firsts.setdefault((one.shared, one.schema.resolution_tag), n) for n, one in enumerate(tables)]
    )


def locate(
    tables: Sequence[Table],
    firsts: np.ndarray,
    steps: Sequence[Step],
    keys: Collection[str] | None,
    choices: Choices,
    by_page: bool = False,
) -> Task:
    """Look up what these steps must read for the batch `keys`. None means all keys.

    Args:
        firsts: From `first_views`.
    """
    rows = np.concatenate([step.rows for step in steps])
    if steps[0].sets is None:
        return Task(
            steps,
            [Part(0, np.arange(len(rows)), tables[0].reader.locate(rows, keys, choices, by_page=by_page))],
        )
    sets = firsts[np.concatenate([step.sets for step in steps])]
    places = {number: np.flatnonzero(sets == number) for number in set(sets.tolist())}
    return Task(
        steps,
        [
            Part(n, own, tables[n].reader.locate(rows[own], keys, choices.take(own), by_page=by_page))
            for n, own in places.items()
        ],
    )
