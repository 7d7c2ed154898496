"""Fetching a rank's samples from remote storage in merged ranges, ahead of need.

Tasks are taken a window at a time. A range is requested when a window first needs a part of it, and also
covers whatever the following window wants next to that, so a window's edge costs no small requests.

An extent is a start and a stop, both in one numbering of all the bytes of all the sets' shards.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.format.shard_file import NOT_THERE
from wdsgen.loader.assembler import Assembler
from wdsgen.loader.schedule import Step
from wdsgen.loader.task import Task
from wdsgen.read.fetched import LONGEST_REQUEST, WASTE, Fetched
from wdsgen.runtime.threads import check_cancelled
from wdsgen.storage.ranges import LONGEST_GAP, plan_ranges

CONNECTIONS = 32

_FIRST_WINDOW = 4 << 20
_WASTE_ON_RESUMING = 0.4
"""For the first window, whose samples lie among those of steps that are done."""

PendingTask = tuple[Sequence[Step], Callable[[], Task]]
"""A task's steps, and a function that gives the task once its bytes are there."""

_Window = list[tuple[Task, np.ndarray]]
"""Tasks, each with its extents as int64 [n, 2]."""
_NOTHING = np.empty((0, 2), np.int64)


class _Requests(NamedTuple):
    """The ranges requested for one window, in ascending order."""

    extents: np.ndarray
    data: "list[Future[memoryview]]"

    def find(self, extents: np.ndarray) -> np.ndarray:
        """The range that holds each extent, or -1."""
        numbers = np.searchsorted(self.extents[:, 0], extents[:, 0], "right") - 1
        return np.where(extents[:, 1] <= np.append(self.extents[:, 1], -1)[numbers], numbers, -1)


class Fetcher:
    """Locates tasks ahead of need, and has `pool` request their bytes."""

    def __init__(self, assembler: Assembler, pool: Executor, allocate: Allocate) -> None:
        self._assembler, self._tables, self._pool, self._allocate = (
            assembler,
            assembler.tables,
            pool,
            allocate,
        )
        sizes = [table.shard_sizes for table in self._tables]
        self._shards = [(number, shard) for number, own in enumerate(sizes) for shard in range(len(own))]
        self._firsts = np.cumsum([0, *map(len, sizes)])
        # Shards are numbered too far apart for a range to join two of them.
        self._bases = np.cumsum([0, *(size + 2 * LONGEST_GAP for own in sizes for size in own)])

    def pending_tasks(self, tasks: Iterable[Sequence[Step]], memory: int) -> Iterator[PendingTask]:
        """About `memory` bytes are held: the window in use, two ahead, and one behind that shares ranges."""
        requests = _Requests(_NOTHING, [])
        requested: list[PendingTask] = []
        for number, (window, following) in enumerate(
            pairwise(chain(self._windows(tasks, memory // 4), [[]]))
        ):
            needed, wanted = (np.concatenate([_NOTHING, *(e for _, e in one)]) for one in (window, following))
            # The first batch waits for the first window, so that takes in little of the second.
            is_trimmed = not number and np.diff(wanted).sum() > LONGEST_REQUEST
            waste = _WASTE_ON_RESUMING if not number and window[0][0].steps[0].number else WASTE
            earlier, requests = (
                requests,
                self._request(needed[requests.find(needed) < 0], wanted, is_trimmed, waste),
            )
            ready, requested = (
                requested,
                [
                    (task.steps, partial(self._arrived, task, extents, (earlier, requests)))
                    for task, extents in reversed(window)
                ],
            )
            del earlier
            while ready:
                yield ready.pop()
        while requested:
            yield requested.pop()

    def _windows(self, tasks: Iterable[Sequence[Step]], largest: int) -> Iterator[_Window]:
        """They grow, so that the first batch comes soon."""
        window: _Window = []
        size, limit = 0, min(_FIRST_WINDOW, largest)
        for steps in tasks:
            task, extents = self._assembler.locate(steps), [_NOTHING]
            for number, _, located in task.parts:
                if not self._tables[number].is_local:
                    shards, offsets, sizes = located.extents().T
                    starts = self._bases[self._firsts[number] + shards] + offsets
                    extents.append(np.stack([starts, starts + sizes], axis=1)[sizes > 0])
            window.append((task, _distinct(np.concatenate(extents))))
            added = int(np.diff(window[-1][1]).sum())
            size += added
            if size + added > limit or len(window) >= 4096:
                yield window
                window, size, limit = [], 0, min(2 * max(limit, size), largest)
        if window:
            yield window

    def _request(self, needed: np.ndarray, wanted: np.ndarray, is_trimmed: bool, waste: float) -> _Requests:
        """Request the ranges that hold the `needed` extents, in the order of need."""
        if not len(needed):
            return _Requests(_NOTHING, [])
        ranges = _merged(_distinct(np.concatenate([needed, wanted])), waste)
        numbers = _Requests(ranges, []).find(needed)
        if is_trimmed:
            ranges = ranges[:, ::-1].copy()
            np.minimum.at(ranges[:, 0], numbers, needed[:, 0])
            np.maximum.at(ranges[:, 1], numbers, needed[:, 1])
        used, first_needs = np.unique(numbers, return_index=True)
        ranges = ranges[used]
        data = {
            i: self._pool.submit(self._read, *ranges[i].tolist()) for i in np.argsort(first_needs).tolist()
        }
        return _Requests(ranges, [data[i] for i in range(len(ranges))])

    def _place(self, start: int) -> tuple[int, int, int]:
        """The set, the shard and the offset."""
        number = int(np.searchsorted(self._bases, start, "right")) - 1
        return *self._shards[number], start - int(self._bases[number])

    def _read(self, start: int, stop: int) -> memoryview:
        memory = self._allocate((stop - start,), np.dtype(np.uint8)).data
        number, shard, offset = self._place(start)
        self._tables[number].shard_file(shard).blob.read_into(offset, memory)
        return memory

    def _arrived(self, task: Task, extents: np.ndarray, windows: Sequence[_Requests]) -> Task:
        ranges: list[list[tuple[int, int, memoryview]]] = [[] for _ in self._tables]
        for requests in windows:
            numbers = requests.find(extents)
            for i in np.unique(numbers[numbers >= 0]).tolist():
                while not requests.data[i].done():
                    wait([requests.data[i]], 0.1)
                    check_cancelled()
                number, shard, offset = self._place(int(requests.extents[i, 0]))
                with suppress(*NOT_THERE):
                    ranges[number].append((shard, offset, requests.data[i].result()))
            extents = extents[numbers < 0]
        return task._replace(fetched=list(map(Fetched, ranges)))


def _distinct(extents: np.ndarray) -> np.ndarray:
    """In ascending order."""
    return extents[np.unique(extents[:, 0], return_index=True)[1]]


def _merged(extents: np.ndarray, waste: float) -> np.ndarray:
    starts, stops = extents.T
    firsts, ends = plan_ranges(starts, stops, waste=waste, longest=LONGEST_REQUEST)
    return np.stack([starts[firsts], stops[ends - 1]], axis=1)
