"""Where tasks run: in this process, or in workers on this machine."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, Protocol

from wdsgen.runtime.threads import cpu_count, thread_pool
from wdsgen.runtime.worker import Notify, Worker

Function = Callable[[Any, Notify], Any]


class Pool(Protocol):
    cores: int
    """How many each task may use."""

    def map(self, tasks: Sequence[Any], notify: Notify = ...) -> Iterator[Any]:
        """Each task's result, in order. `notify` gets the notes, one at a time, on any thread."""


@contextmanager
def open_pool(
    function: Function, tasks: int, *, workers: int | None, ray: str | None = None, runs_models: bool = False
) -> Iterator[Pool]:
    """A pool for about so many `tasks`. Each worker keeps one copy of `function(task, notify)`."""
    cores = workers or cpu_count()
    count = 1 if runs_models else min(cores, tasks)
    if count <= 1:
        yield _ThisProcess(function, cores)
        return
    pool = _Processes(function, count, cores // count)
    try:
        yield pool
    finally:
        pool.close()


class _ThisProcess:
    def __init__(self, function: Function, cores: int) -> None:
        self._function, self.cores = function, cores

    def map(self, tasks: Sequence[Any], notify: Notify = lambda note: None) -> Iterator[Any]:
        return (self._function(task, notify) for task in tasks)


class _Processes:
    def __init__(self, function: Function, count: int, cores: int) -> None:
        self.cores = cores
        self._workers = [Worker(function) for _ in range(count)]
        self._idle = self._workers[::-1]
        self._lock = threading.Lock()

    def map(self, tasks: Sequence[Any], notify: Notify = lambda note: None) -> Iterator[Any]:
        failed = threading.Event()

        def in_turn(note: Any) -> None:
            with self._lock:
                notify(note)

        def run(task: Any) -> Any:
            if failed.is_set():
                raise CancelledError
            worker = self._idle.pop()
            try:
                return worker(task, in_turn)
            except BaseException:
                failed.set()  # earlier tasks may finish, and their work is kept
                raise
            finally:
                self._idle.append(worker)

        with thread_pool(len(self._workers)) as threads:
            futures = [threads.submit(run, task) for task in tasks]
            try:
                for future in futures:
                    yield future.result()
            finally:
                if not all(future.done() for future in futures):
                    for worker in self._workers:
                        worker.kill()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
