"""Batches made ahead of need, within a budget of memory, and delivered in order."""

import os
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from wdsgen.codecs.base import Allocate
from wdsgen.loader.assembler import Assembler, Result
from wdsgen.loader.fetch import CONNECTIONS, Fetcher, PendingTask
from wdsgen.loader.items import Items
from wdsgen.loader.memory import MemoryPool
from wdsgen.loader.program import Program
from wdsgen.loader.schedule import Step
from wdsgen.loader.task import Task
from wdsgen.loader.workers import WorkerPool
from wdsgen.plan.lanes import CELL
from wdsgen.read.collate import to_tensors
from wdsgen.read.gather import LARGE_RECORD
from wdsgen.runtime.ranks import ranks_on_this_machine
from wdsgen.runtime.threads import cpu_count, ordered_map, read_ahead, thread_pool

_TASK_BYTES = 56 << 20


@dataclass(frozen=True)
class Resources:
    """The Loader's arguments that decide how batches are made, and never which."""

    threads: int | None
    processes: bool | None
    memory: int
    pin_memory: bool


class Prefetcher:
    """Cuts an epoch's steps into tasks, and runs a few of them ahead of the one that is being used."""

    def __init__(
        self, sets: Sequence[Items], program: Program, resources: Resources, batch_size: float
    ) -> None:
        tables = [items.table for items in sets]
        self._program, self._resources = program, resources
        self._assembler = Assembler(
            tables,
            program.decoder,
            program.early,
            program.index_scores,
            program.choosers,
            program.batching.patch,
        )
        self._is_remote = not all(table.is_local for table in tables)
        self._has_images = bool(
            program.decoder and (program.keys & {"image", "loss_mask"} or program.wanted.has_clips)
        )
        self._sample_bytes = max(items.sample_bytes for items in sets)
        cores = max(cpu_count() // ranks_on_this_machine(), 2)
        # A quarter of the budget is for batches, and most of the rest for fetches. Images need more threads.
        self._room = resources.memory // (2 if self._has_images and not self._is_remote else 4)
        # Each worker keeps the memory of a few batches, so very large ones are left to fewer workers.
        affordable = int(self._room / (2 * batch_size * self._sample_bytes))
        most = 16 if self._has_images else min(max(affordable, 1), 4)
        self._threads = min(cores, most) if resources.threads is None else resources.threads
        self._owner = os.getpid()
        self._workers: WorkerPool | None = None
        self._pool: MemoryPool | None = None
        self._head: dict[Hashable, list[Any]] = {}
        """The next epoch's first batches."""

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = self._pool = None
        self._head.clear()

    def batches(
        self, steps: Iterable[Step], following: Iterable[Step]
    ) -> Generator[tuple[Step, Any], None, None]:
        """The rest of an epoch. From local sets, the first of the `following` epoch's are made ready too."""
        if self._owner != os.getpid():  # workers and locks are the parent's
            self._owner, self._workers, self._pool = os.getpid(), None, None
        limit = self._room // (self._threads + 1)
        # A cell of small samples that is cut into two tasks takes four times the reads.
        limit = limit if self._sample_bytes < LARGE_RECORD else min(limit, _TASK_BYTES)
        upcoming: list[Sequence[Step]] = []

        def tasks() -> Iterator[Sequence[Step]]:
            yield from self._tasks(steps, limit)
            if self._threads and not self._is_remote:
                upcoming.append(next(self._tasks(following, limit)))
                yield upcoming[0]

        with ExitStack() as stack:
            for task, (batches, error) in self._results(tasks(), stack):
                if upcoming and task is upcoming[0]:
                    self._head = {} if error else {_name(task): batches}
                    return
                batches.reverse()
                for step in task[: len(batches)]:
                    yield step, batches.pop()
                if error:
                    raise error

    def _results(
        self, tasks: Iterator[Sequence[Step]], stack: ExitStack
    ) -> Iterator[tuple[Sequence[Step], Result]]:
        memory, room, threads = self._resources.memory, self._room, self._threads
        allocate: Allocate = np.empty
        pending: Iterator[PendingTask] = ((task, partial(Task, task)) for task in tasks)
        if self._is_remote:
            self._pool = self._pool or MemoryPool(2 * memory)
            allocate, connections = self._pool.allocate, stack.enter_context(thread_pool(CONNECTIONS))
            pending = Fetcher(self._assembler, connections, allocate).pending_tasks(tasks, memory * 5 // 8)
            pending = stack.enter_context(closing(read_ahead(pending, 2)))
        run = self._worker_pool() if threads else self._assembler
        device = torch.cuda.current_device() if self._resources.pin_memory else None
        head, self._head = self._head, {}

        def make(one: PendingTask) -> tuple[Sequence[Step], Result]:
            steps, task = one
            if head and (batches := head.pop(_name(steps), None)):
                return steps, Result(batches)
            result = run(task(), allocate)
            if self._program.decoder:
                batches = [
                    self._mapped(to_tensors(one), step)
                    for one, step in zip(result.batches, steps, strict=False)
                ]
                result = result._replace(batches=[_pinned(batch, device) for batch in batches])
            return steps, result

        def weigh(one: PendingTask) -> float:
            return max(sum(map(self._bytes, one[0])), room / (threads + 2))

        return stack.enter_context(
            closing(ordered_map(make, pending, threads=threads, ahead=room, weigh=weigh))
        )

    def _mapped(self, batch: dict[str, Any], step: Step) -> dict[str, Any]:
        for stage in self._program.mapping:
            batch = stage.apply_to_tensors(batch, step.context)
        return batch

    def _worker_pool(self) -> WorkerPool:
        if self._workers is None:
            resources, decoder = self._resources, self._program.decoder
            # Fetched bytes would have to be copied to a worker, which only decoding images makes up for.
            stays = resources.processes is None and (
                not decoder or (self._is_remote and not self._has_images)
            )
            needs_torch = bool(decoder and ("image" in self._program.keys or decoder.dtype))
            processes = False if stays else resources.processes
            self._workers = WorkerPool(
                self._assembler, self._threads, processes, resources.memory, needs_torch
            )
        return self._workers

    def _bytes(self, step: Step) -> float:
        """About what the step's batch takes."""
        decoder = self._program.decoder
        if not (decoder and self._has_images):
            return len(step.rows) * self._sample_bytes
        size = step.bucket_key.crop or decoder.options.size
        channels = 3 * ("image" in self._program.keys) + 4 * ("loss_mask" in self._program.keys)
        pixels = channels * size[0] * size[1] if size else 8 * self._sample_bytes
        return len(step.rows) * (self._sample_bytes + pixels)

    def _tasks(self, steps: Iterable[Step], limit: int) -> Iterator[Sequence[Step]]:
        """Small samples are read a cell of steps at a time, which is one run on disk for each lane."""
        limit = 0 if self._has_images else limit
        # Large samples gain little by that, so their tasks start small, and the first batch comes soon.
        room: float = limit if self._sample_bytes < LARGE_RECORD else 0
        task: list[Step] = []
        size = 0.0
        for step in steps:
            task.append(step)
            size += self._bytes(step)
            if size + self._bytes(step) > room or (step.number + 1) % CELL == 0:
                yield task
                task, size, room = [], 0, min(max(room, 2 * size + 1), limit)
        if task:
            yield task


def _name(steps: Sequence[Step]) -> Hashable:
    return tuple((step.key, step.rows.tobytes(), step.slots.tobytes()) for step in steps)


def _pinned(batch: dict[str, Any], device: int | None) -> dict[str, Any]:
    if device is None:
        return batch
    with torch.cuda.device(device):  # or this thread would open a context on the first GPU
        return {key: value.pin_memory() if torch.is_tensor(value) else value for key, value in batch.items()}
