"""Batches made ahead of need, within a budget of memory, and delivered in order."""

import os
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, takewhile
from time import perf_counter
from typing import Any, NamedTuple

import torch

from wdsgen.loader.device import pinned
from wdsgen.loader.prefetch.assembler import Assemble, Assembler, Mapped, Result
from wdsgen.loader.prefetch.fetch import CONNECTIONS, Fetcher, PendingTask
from wdsgen.loader.prefetch.footprint import Footprint
from wdsgen.loader.prefetch.memory import MemoryPool
from wdsgen.loader.prefetch.skipping import Replacer
from wdsgen.loader.prefetch.task import Task
from wdsgen.loader.prefetch.workers import WorkerPool
from wdsgen.loader.program import Program
from wdsgen.loader.schedule.base import Schedule, Step
from wdsgen.loader.schedule.items import Items
from wdsgen.plan.lanes import CELL
from wdsgen.read.gather import LARGE_RECORD
from wdsgen.runtime.cores import cores_of_rank
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import batched, ordered_map, read_ahead, thread_pool

_TASK_BYTES = 112 << 20
_LITTLE_USE = 0.25
"""If using the batches takes less than this share of a pass, fetching them is what limits the run."""
_GROWTH = 1 / 16
"""A task of large samples has at most this share of the bytes before it. So the first batch comes soon, and
fresh memory, which costs many times more to fault in than to fill, is only taken as a run repays it."""


@dataclass(frozen=True)
class Resources:
    """The Loader's arguments that decide how batches are made. None of them changes the plan."""

    threads: int | None
    processes: bool | None
    memory: int
    pin_memory: bool
    skips_errors: bool
    """Whether a sample that cannot be read is replaced."""


class _Made(NamedTuple):
    planned: Sequence[Step]
    pairs: list[tuple[Step, Any]]
    """Each batch with its step, in which skipped samples have been replaced."""
    error: WdsgenError | None


class Prefetcher:
    """Cuts an epoch's steps into tasks, and runs a few of them ahead of the task that is being used."""

    def __init__(
        self, sets: Sequence[Items], program: Program, schedule: Schedule, resources: Resources
    ) -> None:
        tables = [items.table for items in sets]
        self._sets, self._program, self._resources = sets, program, resources
        self._assembler = Assembler(
            tables,
            program.decoder,
            program.early,
            program.index_scores,
            program.choosers,
            program.batching.patch,
        )
        self._is_remote = not all(table.is_local for table in tables)
        self._footprint = footprint = Footprint(sets, program, schedule)
        self._is_small = footprint.stored < LARGE_RECORD
        self._computes = footprint.has_pixels or bool(program.mapping)
        # The part of the budget that is for batches. Computing gets more, since it runs on more threads.
        self._room = resources.memory // (2 if self._computes else 4)
        if self._is_remote:
            self._room //= 2  # the rest is for fetched bytes
        # Each worker keeps the memory of a few batches, so very large batches get fewer workers.
        affordable = int(self._room / (footprint.largest_batch * (1 if self._computes else 2)))
        most = min(max(affordable, 1), 16 if self._computes else 4)
        self._thread_count = (
            min(max(cores_of_rank(), 2), most) if resources.threads is None else resources.threads
        )
        # Fetched bytes would have to be copied to a worker, which only decoding pixels makes up for.
        wants_workers = resources.processes
        if wants_workers is None:
            wants_workers = footprint.has_pixels or bool(program.decoder and not self._is_remote)
        self._has_workers = bool(self._thread_count and wants_workers)
        self._owner = os.getpid()
        self._workers: WorkerPool | None = None
        self._pool: MemoryPool | None = None
        self._head: dict[Hashable, list[tuple[Step, Any]]] = {}
        """The next epoch's first batches."""
        self._bytes_so_far = 0.0
        self._is_bottleneck = False
        """Whether the last whole pass of a remote set was spent mostly in waiting for batches."""

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = self._pool = None
        self._head.clear()

    def batches(
        self, steps: Iterable[Step], following: Iterable[Step] | None = None
    ) -> Generator[tuple[Step, Any], None, None]:
        """The batches of `steps`. For local sets, the first task of the `following` epoch is made too."""
        if self._owner != os.getpid():  # workers and locks are the parent's
            self._owner, self._workers, self._pool = os.getpid(), None, None
        for split in dict.fromkeys(items.table.shared for items in self._sets):
            split.look_for_erasures()
        upcoming: list[Sequence[Step]] = []

        def tasks() -> Iterator[Sequence[Step]]:
            yield from self._tasks(steps)
            if following and self._thread_count and not self._is_remote:
                upcoming.append(next(self._tasks(following)))
                yield upcoming[0]

        start, in_use = perf_counter(), 0.0
        with ExitStack() as stack:
            for planned, pairs, error in self._results(tasks(), stack):
                if upcoming and planned is upcoming[0]:
                    self._head = {} if error else {_name(planned): pairs}
                    return
                pairs.reverse()
                arrival = perf_counter()
                while pairs:
                    yield pairs.pop()
                in_use += perf_counter() - arrival
                if error:
                    raise error
        self._is_bottleneck = in_use < _LITTLE_USE * (perf_counter() - start)

    def _results(self, tasks: Iterator[Sequence[Step]], stack: ExitStack) -> Iterator[_Made]:
        memory, room, threads = self._resources.memory, self._room, self._thread_count
        self._pool = self._pool or MemoryPool(2 * memory)
        allocate = self._pool.allocate
        pending: Iterator[PendingTask] = ((task, partial(Task, task)) for task in tasks)
        if self._is_remote:
            connections = stack.enter_context(thread_pool(CONNECTIONS))
            # An early first batch only helps a run that then has work to do while the rest arrives.
            fetcher = Fetcher(self._assembler, connections, allocate, memory - room, not self._is_bottleneck)
            pending = stack.enter_context(closing(read_ahead(fetcher.pending_tasks(tasks), 2)))
        assemble = self._assemble()
        replacer = Replacer(self._sets, self._assembler, self._program.batching, self._resources.skips_errors)
        device = torch.cuda.current_device() if self._resources.pin_memory and self._program.decoder else None
        head, self._head = self._head, {}

        def make(pending_task: PendingTask) -> _Made:
            planned, arrived = pending_task
            has_erased = replacer.has_erased(planned)
            if (
                head
                and (pairs := head.pop(_name(planned), None))
                and not replacer.has_erased([step for step, _ in pairs])
            ):
                return _Made(planned, pairs, None)
            task = arrived()
            steps, result = planned, Result([]) if has_erased else assemble(task, allocate)
            if result.error or has_erased:
                steps, result = replacer.completed(task, result, lambda part: assemble(part, allocate))
            pairs = [
                (step, _pinned(batch, device)) for step, batch in zip(steps, result.batches, strict=False)
            ]
            return _Made(planned, pairs, result.error)

        def weigh(pending_task: PendingTask) -> float:
            planned, _ = pending_task
            return max(sum(map(self._footprint, planned)), room / (threads + 2))

        return stack.enter_context(
            closing(ordered_map(make, pending, threads=threads, ahead=room, weigh=weigh))
        )

    def _assemble(self) -> Assemble:
        """The function that makes a task's batches, with all the stages that run ahead."""
        program, resources = self._program, self._resources
        assemble: Assemble = self._assembler
        # A user's function may rely on its process's state, so it goes to workers only with processes=True.
        may_go = program.mapping if resources.processes and self._has_workers else []
        sent = list(takewhile(lambda stage: not stage.runs_model, may_go))
        if sent:
            assemble = Mapped(assemble, sent)
        if self._has_workers:
            if self._workers is None:
                self._workers = WorkerPool(
                    assemble,
                    self._thread_count,
                    resources.memory,
                    at_once=bool(resources.processes),
                    threads_memory=None if self._is_remote else self._pool,  # fetches go on using the pool
                )
            assemble = self._workers
        kept = program.mapping[len(sent) :]
        return Mapped(assemble, kept) if kept or (program.decoder and not sent) else assemble

    def _tasks(self, steps: Iterable[Step]) -> Iterator[Sequence[Step]]:
        """Cut steps into tasks. Small samples are read a cell at a time: one run on disk for each lane."""
        limit = 0 if self._computes else self._room // max(self._thread_count, 1)
        if not self._is_small:  # a cell of small samples that is cut in two takes four times the reads
            limit = min(limit, _TASK_BYTES)
        task: list[Step] = []
        size = 0.0
        for step in _in_bursts(steps):
            task.append(step)
            step_size = self._footprint(step)
            size += step_size
            room = limit if self._is_small else min(limit, _GROWTH * self._bytes_so_far)
            if size + step_size > room or (step.number - step.first + 1) % CELL == 0:
                yield task
                self._bytes_so_far += size
                task, size = [], 0
        if task:
            yield task


def _in_bursts(steps: Iterable[Step]) -> Iterator[Step]:
    """Plan several steps at a time, because a training step leaves the CPU's caches cold for planning."""
    return chain.from_iterable(batched(steps, CELL))


def _name(steps: Sequence[Step]) -> Hashable:
    """A key that is equal for tasks that give the same batches."""
    return tuple((step.key, step.rows.tobytes(), step.slots.tobytes()) for step in steps)


def _pinned(batch: Any, device: int | None) -> Any:
    if device is None:
        return batch
    with torch.cuda.device(device):  # or this thread would open a context on the first GPU
        return pinned(batch)
