"""A Loader's batches by their numbers, for trainers that want `__getitem__`."""

import copy
import operator
import os
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Any

import torch

from wdsgen.loader.course import Course
from wdsgen.loader.passes import Passes
from wdsgen.loader.planner import Planner
from wdsgen.loader.supply import Supply
from wdsgen.runtime.errors import WdsgenError

_IN_A_ROW = 2
"""After so many items in order, the next ones are made ahead."""


class BatchDataset(torch.utils.data.Dataset[Any]):
    """Item i is batch i of the Loader's epoch. Reading does not move the Loader.

    Args:
        loader: The public Loader, whose parts `passes` holds.
    """

    def __init__(self, loader: Any, passes: Passes) -> None:
        if passes.planner.follows:
            raise WdsgenError(
                "With follow=True an epoch's length changes, and a dataset's cannot. Leave it out."
            )
        self._loader, self._passes = loader, passes
        self._epoch = passes.cursor.shared_epoch()
        self._source: Course | None = None
        """The Loader's course, as it was when `_planner` was made."""
        self._planner: Planner
        self._ahead: Generator[Any, None, None] | None = None
        self._next, self._in_a_row = (-1, -1), 0
        self._process: int | None = None
        """The process that the supplies and `_ahead` were made in."""
        self._supply = self._single = passes.supply

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": None, "_process": None}

    def __len__(self) -> int:
        return len(self._current().schedule())

    def __getitem__(self, index: int) -> Any:
        length, number = len(self), operator.index(index)
        if not -length <= number < length:
            raise IndexError(f"An epoch has {length} batches, and none with the number {number}.")
        if self._process != os.getpid():
            self._forget()
        place = int(self._epoch), number % length
        self._in_a_row = self._in_a_row + 1 if place == self._next else 0
        self._next = place[0], place[1] + 1
        if self._in_a_row < _IN_A_ROW or torch.utils.data.get_worker_info():
            self._stop()
            with closing(self._batches(self._single, *place, count=1)) as batches:
                return next(batches)
        self._ahead = self._ahead or self._batches(self._supply, *place, count=None)
        try:
            return next(self._ahead)
        except BaseException:
            self._stop()
            raise

    def set_epoch(self, epoch: int) -> None:
        """As the Loader's `set_epoch`. Worker processes that are running follow too."""
        self._loader.set_epoch(epoch)

    def _batches(
        self, supply: Supply, epoch: int, start: int, count: int | None
    ) -> Generator[Any, None, None]:
        steps = islice(self._planner.steps(epoch, start)[0], count)
        with closing(self._passes.batches(self._loader, supply, self._planner.course, steps)) as pairs:
            for _, batch in pairs:
                yield batch

    def _current(self) -> Planner:
        """The plan for the Loader's stages and version, which a restore may have changed."""
        planner = self._passes.planner
        planner.use_stages(self._loader.pipeline)
        course, before = planner.course, self._source
        if not before or (before.program, before.schedule) != (course.program, course.schedule):
            self._source, self._planner = course, planner.for_a_sampler()
            self._stop()
        return self._planner

    def _stop(self) -> None:
        if self._ahead and self._process == os.getpid():
            self._ahead.close()
            self._ahead = None

    def _forget(self) -> None:
        """Start afresh in this process. A forked child has none of its parent's threads."""
        self._inherited = self._ahead  # closing it would wait for those threads
        self._ahead, self._process, self._next = None, os.getpid(), (-1, -1)
        self._supply = copy.copy(self._passes.supply)
        self._single = self._supply.without_prefetching(torch.utils.data.get_worker_info() is not None)
