"""Fetching a rank's samples from remote storage in merged ranges, ahead of need.

Tasks are taken a window at a time. A range is requested when a window first needs a part of it, and also
covers whatever the following window wants next to that, so a window's edge costs no small requests.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from wdsgen.loader.assembler import Assembler
from wdsgen.loader.schedule import Step
from wdsgen.loader.task import Task, locate
from wdsgen.runtime.errors import DamagedError
from wdsgen.runtime.threads import pause
from wdsgen.shards.npy import Buffer

CONNECTIONS = 32

_FIRST_WINDOW = 4 << 20
_LONGEST_RANGE = 4 << 20
_LONGEST_GAP = 1 << 18
_WASTE = 0.1
"""The share of a window's bytes that may go to gaps, in return for fewer requests."""

Extent = tuple[int, int, int, int]
"""Set, shard, offset and size."""


class _Range(NamedTuple):
    data: "Future[bytes]"
    start: int


Window = list[tuple[Task, list[Extent]]]
Work = tuple[Sequence[Step], Callable[[], Task]]
"""A task's steps, and a function that gives the task once its bytes are there."""


def fetch_ahead(
    tasks: Iterable[Sequence[Step]], assembler: Assembler, pool: Executor, memory: int
) -> Iterator[Work]:
    """About `memory` bytes are held."""
    held: dict[Extent, _Range] = {}
    requested: list[Work] = []
    # At most four windows are held: the one in use, two ahead, and one behind that shares their ranges.
    for window, following in pairwise(chain(_windows(tasks, assembler, memory // 4), [[]])):
        needed = dict.fromkeys(extent for _, extents in window for extent in extents)
        wanted = {extent for _, extents in following for extent in extents}
        _request([extent for extent in needed if extent not in held], wanted, held, assembler, pool)
        sets = len(assembler.shelves)
        earlier, requested = (
            requested,
            [
                (task.steps, partial(_arrived, task, [(extent, held[extent]) for extent in extents], sets))
                for task, extents in reversed(window)
            ],
        )
        held = {extent: held[extent] for extent in wanted if extent in held}
        while earlier:
            yield earlier.pop()
    while requested:
        yield requested.pop()


def _windows(tasks: Iterable[Sequence[Step]], assembler: Assembler, largest: int) -> Iterator[Window]:
    """They grow, so that the first batch comes soon."""
    window: Window = []
    size, limit = 0, min(_FIRST_WINDOW, largest)
    for steps in tasks:
        extents: dict[Extent, None] = {}
        task = locate(assembler.indexes, steps)
        for number, _, locations in task.parts:
            if not assembler.shelves[number].is_local:
                ranges = assembler.shelves[number].extents(locations)[..., :3].reshape(-1, 3).tolist()
                extents |= dict.fromkeys((number, shard, offset, size) for shard, offset, size in ranges)
        window.append((task, list(extents)))
        size += sum(extent[3] for extent in extents)
        if size >= limit or len(window) >= 4096:
            yield window
            window, size, limit = [], 0, min(2 * max(limit, size), largest)
    if window:
        yield window


def _request(
    needed: list[Extent],
    wanted: set[Extent],
    held: dict[Extent, _Range],
    assembler: Assembler,
    pool: Executor,
) -> None:
    """Request the ranges that hold the `needed` extents, in the order of need."""
    if not needed:
        return
    extents = sorted({*needed, *(extent for extent in wanted if extent not in held)})
    edges = _range_edges(np.array(extents, np.int64))
    range_of = dict(zip(extents, np.repeat(np.arange(len(edges) - 1), np.diff(edges)).tolist(), strict=True))
    for number in dict.fromkeys(range_of[extent] for extent in needed):
        members = extents[edges[number] : edges[number + 1]]
        (dataset, shard, start, _), (_, _, offset, size) = members[0], members[-1]
        data = pool.submit(assembler.shelves[dataset].shards[shard].read, start, offset + size)
        held |= dict.fromkeys(members, _Range(data, start))


def _range_edges(extents: np.ndarray) -> list[int]:
    """Where to cut sorted extents into ranges. The smallest gaps are bridged, as far as the waste allows."""
    sets, shards, offsets, sizes = extents.T
    gaps = offsets[1:] - offsets[:-1] - sizes[:-1]
    near = np.flatnonzero((sets[1:] == sets[:-1]) & (shards[1:] == shards[:-1]) & (gaps <= _LONGEST_GAP))
    near = near[np.argsort(gaps[near], kind="stable")]
    is_first = np.ones(len(extents), bool)
    is_first[near[np.cumsum(gaps[near]) <= _WASTE * sizes.sum()] + 1] = False
    starts = offsets[np.flatnonzero(is_first)[np.cumsum(is_first) - 1]]
    is_first[1:] |= np.diff((offsets - starts) // _LONGEST_RANGE) != 0
    return [*np.flatnonzero(is_first).tolist(), len(extents)]


def _arrived(task: Task, ranges: list[tuple[Extent, _Range]], sets: int) -> Task:
    views: dict[Future[bytes], memoryview] = {}
    for data in dict.fromkeys(data for _, (data, _) in ranges):
        while not wait([data], 0.1).done:
            pause()
        with suppress(DamagedError):  # the assembler reads those samples again, and names the first
            views[data] = memoryview(data.result())
    fetched: list[dict[tuple[int, int], Buffer]] = [{} for _ in range(sets)]
    for (dataset, shard, offset, size), (data, start) in ranges:
        if data in views:
            fetched[dataset][shard, offset] = views[data][offset - start : offset - start + size]
    return task._replace(fetched=fetched)
