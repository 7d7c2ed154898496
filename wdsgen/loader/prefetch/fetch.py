"""Fetching a rank's samples from remote storage in merged ranges, ahead of need.

Tasks are located a window at a time, and many windows ahead. A range is requested when a window first needs a
part of it, and covers all that the windows ahead want next to that. So each lane of each bucket is fetched in
long ranges, even though a step takes only one sample of it.

An extent is a start and a stop, both in one numbering of all the bytes of all the sets' shards.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.format.shard_file import NOT_THERE
from wdsgen.loader.prefetch.assembler import Assembler
from wdsgen.loader.prefetch.task import Task
from wdsgen.loader.schedule.base import Step
from wdsgen.read.fetched import LONGEST_REQUEST, WASTE, Fetched
from wdsgen.runtime.errors import StorageUnavailable, WdsgenError
from wdsgen.runtime.threads import check_cancelled
from wdsgen.storage.ranges import LONGEST_GAP, plan_ranges

CONNECTIONS = 32

_FIRST_WINDOW = 4 << 20
_WINDOWS = 16
"""The memory budget holds this many windows of the largest size."""
_LOOKAHEAD = 12
_LEAD = range(2, 6)
"""How many windows are requested beyond the window in use. The most applies while half the memory is free."""
_MOST_SAMPLES = 1 << 14
_MOST_TASKS = 512
_WASTE_ON_RESUMING = 0.4
"""The waste allowed in the first window after a resume, whose samples lie among samples already used."""

PendingTask = tuple[Sequence[Step], Callable[[], Task]]
"""A task's steps, and a function that gives the task once its bytes are there."""

_NOTHING = np.empty((0, 2), np.int64)


@dataclass
class _Window:
    number: int
    tasks: list[tuple[Task, np.ndarray]]
    """Each task with its extents, as int64 [n, 2]."""
    missing: np.ndarray
    """The extents that no request covers yet, in the order of need."""


class _Held(NamedTuple):
    """The requested ranges that are still of use, in ascending order."""

    extents: np.ndarray
    data: np.ndarray
    """For each range, a future of its bytes."""
    last_use: np.ndarray
    """For each range, the last window that is known to need it."""

    @property
    def size(self) -> int:
        return _size(self.extents)

    def take(self, chosen: np.ndarray) -> "_Held":
        return _Held(*(column[chosen] for column in self))

    def joined(self, other: "_Held") -> "_Held":
        both = _Held(*map(np.concatenate, zip(self, other, strict=True)))
        return both.take(np.argsort(both.extents[:, 0], kind="stable"))

    def serve(self, window: _Window) -> None:
        numbers = _find(self.extents, window.missing)
        used = numbers[numbers >= 0]
        self.last_use[used] = np.maximum(self.last_use[used], window.number)
        window.missing = window.missing[numbers < 0]


class Fetcher:
    """Locates tasks ahead of need, and has `pool` request their bytes. It holds about `memory` bytes.

    Args:
        starts_small: Look less far ahead at first. That takes more requests, but gives a batch sooner.
    """

    def __init__(
        self, assembler: Assembler, pool: Executor, allocate: Allocate, memory: int, starts_small: bool
    ) -> None:
        self._starts_small = starts_small
        self._assembler, self._tables = assembler, assembler.tables
        self._pool, self._allocate, self._memory = pool, allocate, memory
        firsts = enumerate(assembler.first_views.tolist())
        sizes: list[list[int]] = [
            self._tables[first].reader.shard_sizes if first == number else [] for number, first in firsts
        ]
        self._shards = [(number, shard) for number, own in enumerate(sizes) for shard in range(len(own))]
        self._firsts = np.cumsum([0, *map(len, sizes)])
        # Shards are numbered too far apart for a range to join two of them.
        self._bases = np.cumsum([0, *(size + 2 * LONGEST_GAP for own in sizes for size in own)])
        self._held = _Held(_NOTHING, np.empty(0, object), np.empty(0, np.int64))

    def pending_tasks(self, tasks: Iterable[Sequence[Step]]) -> Iterator[PendingTask]:
        windows = self._windows(tasks)
        ahead: deque[_Window] = deque()
        requested: deque[_Window] = deque()
        number = 0 if self._starts_small else _WINDOWS
        while True:
            # The first batch waits for the first windows, so they look less far ahead.
            for window in islice(windows, min(2 << number // 2, _LOOKAHEAD + 1) - len(ahead)):
                self._held.serve(window)
                ahead.append(window)
            if not ahead:
                break
            self._request(ahead)
            requested.append(ahead.popleft())
            number = min(number + 1, _WINDOWS)
            if number == _WINDOWS and self._held.size < self._memory // 2:
                lead = _LEAD[-1]
            else:
                lead = _LEAD[0] if number > 2 else 1
            while len(requested) > lead:
                yield from self._released(requested.popleft())
        while requested:
            yield from self._released(requested.popleft())

    def _windows(self, tasks: Iterable[Sequence[Step]]) -> Iterator[_Window]:
        """Group the tasks into windows. The first windows are small, so that the first batch comes soon."""
        largest = self._memory // _WINDOWS
        located: list[tuple[Task, np.ndarray]] = []
        number, size, samples = 0, 0, 0
        limit = min(_FIRST_WINDOW, largest) if self._starts_small else largest
        for steps in tasks:
            located.append(self._located(steps))
            added = _size(located[-1][1])
            size, samples = size + added, samples + sum(len(step.rows) for step in steps)
            if size + added > limit or samples >= _MOST_SAMPLES or len(located) >= _MOST_TASKS:
                yield _Window(number, located, np.concatenate([extents for _, extents in located]))
                located, number, limit = [], number + 1, min(2 * max(limit, size), largest)
                size = samples = 0
        if located:
            yield _Window(number, located, np.concatenate([extents for _, extents in located]))

    def _located(self, steps: Sequence[Step]) -> tuple[Task, np.ndarray]:
        try:
            task, extents = self._assembler.locate(steps), [_NOTHING]
        except StorageUnavailable:
            raise
        except WdsgenError:  # it is raised again when the task is made, where it may be skipped
            return Task(steps), _NOTHING
        for number, _, located in task.parts:
            if not self._tables[number].is_local:
                shards, offsets, sizes = located.extents().T
                starts = self._bases[self._firsts[number] + shards] + offsets
                extents.append(np.stack([starts, starts + sizes], axis=1)[sizes > 0])
        return task, _distinct(np.concatenate(extents))

    def _request(self, ahead: Sequence[_Window]) -> None:
        """Request the ranges that the first of these windows lacks, in the order of need."""
        window, count = ahead[0], len(ahead)
        if not len(needed := window.missing):
            return
        is_resuming = window.number == 0 and window.tasks[0][0].steps[0].number > 0
        waste = _WASTE_ON_RESUMING if is_resuming else WASTE
        is_urgent = self._starts_small and window.number == 0
        if is_urgent and sum(_size(one.missing) for one in islice(ahead, 1, None)) > LONGEST_REQUEST:
            count = 1
        while True:
            wanted = _distinct(np.concatenate([one.missing for one in islice(ahead, count)]))
            ranges = self._merged(wanted, waste)
            used, first_needs = np.unique(_find(ranges, needed), return_index=True)
            ranges, first_needs = ranges[used[used >= 0]], first_needs[used >= 0]
            if count == 1 or self._held.size + _size(ranges) <= self._memory:
                break
            count = count * 2 // 3
        new = _Held(ranges, np.empty(len(ranges), object), np.zeros(len(ranges), np.int64))
        for i in np.argsort(first_needs).tolist():
            new.data[i] = self._pool.submit(self._read, *ranges[i].tolist())
        for one in ahead:
            new.serve(one)
        self._held = self._held.joined(new)

    def _merged(self, extents: np.ndarray, waste: float) -> np.ndarray:
        """Merge extents into ranges to request. No new range spans a range that is held."""
        starts, stops = extents.T
        apart = np.diff(np.searchsorted(self._held.extents[:, 0], starts)) != 0
        firsts, ends = plan_ranges(starts, stops, apart=apart, waste=waste, longest=LONGEST_REQUEST)
        return np.stack([starts[firsts], stops[ends - 1]], axis=1)

    def _released(self, window: _Window) -> Iterator[PendingTask]:
        """Hand a window's ranges over to its tasks, and keep only the ranges that a later window needs."""
        pending: deque[PendingTask] = deque()
        for task, extents in window.tasks:
            numbers = np.unique(_find(self._held.extents, extents))
            pending.append((task.steps, partial(self._arrived, task, self._held.take(numbers[numbers >= 0]))))
        self._held = self._held.take(self._held.last_use > window.number)
        window.tasks.clear()
        while pending:
            yield pending.popleft()

    def _read(self, start: int, stop: int) -> tuple[int, tuple[int, int, memoryview]]:
        """Fetch a range. Returns its set's number, and its shard, offset and bytes."""
        number = int(np.searchsorted(self._bases, start, "right")) - 1
        (own, shard), offset = self._shards[number], start - int(self._bases[number])
        memory = self._allocate((stop - start,), np.dtype(np.uint8)).data
        self._tables[own].reader.shard_file(shard).blob.read_into(offset, memory)
        return own, (shard, offset, memory)

    def _arrived(self, task: Task, held: _Held) -> Task:
        ranges: list[list[tuple[int, int, memoryview]]] = [[] for _ in self._tables]
        request: Future[tuple[int, tuple[int, int, memoryview]]]
        for request in held.data:
            while not request.done():
                wait([request], 0.1)
                check_cancelled()
            with suppress(*NOT_THERE):
                number, found = request.result()
                ranges[number].append(found)
        return task._replace(fetched=list(map(Fetched, ranges)))


def _size(extents: np.ndarray) -> int:
    return int(np.diff(extents).sum())


def _find(ranges: np.ndarray, extents: np.ndarray) -> np.ndarray:
    """The range that holds each extent, or -1."""
    numbers = np.searchsorted(ranges[:, 0], extents[:, 0], "right") - 1
    return np.where(extents[:, 1] <= np.append(ranges[:, 1], -1)[numbers], numbers, -1)


def _distinct(extents: np.ndarray) -> np.ndarray:
    """The extents without duplicates, in ascending order."""
    return extents[np.unique(extents[:, 0], return_index=True)[1]]
