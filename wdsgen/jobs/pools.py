"""Where tasks run: in this process, in workers on this machine, or on Ray."""

import gc
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.gpus import one_gpu_each
from wdsgen.runtime.threads import thread_pool
from wdsgen.runtime.worker import ONE_THREAD, Notify, Worker

Function = Callable[[Any, Notify], Any]


class Placement(NamedTuple):
    """Where jobs run."""

    workers: int | None = None
    """How many processes. By default, one for each core, or for each GPU where models run."""
    ray: str | None = None
    ray_gpus: int | None = None
    runs_models: bool = False
    least_size: int = 0
    """Jobs that add up to less run in this process."""


class Pool(Protocol):
    cores: int
    """How many each task may use."""
    shared_cores: int
    """How many all its workers have together, where one can use those that another leaves idle. Else 0."""

    def map(self, tasks: Sequence[Any], notify: Notify = ...) -> Generator[Any, None, None]:
        """Each task's result, in order. `notify` gets the notes, one at a time, on any thread."""


@contextmanager
def open_pool(function: Function, tasks: int, placement: Placement) -> Iterator[Pool]:
    """A pool for about so many `tasks`. Each worker keeps one copy of `function(task, notify)`."""
    workers, runs_models = placement.workers, placement.runs_models
    if placement.ray is not None:
        from wdsgen.jobs.ray import ray_pool

        with ray_pool(placement.ray, function, tasks, workers, runs_models, placement.ray_gpus) as actors:
            yield actors
        return
    cores = workers or cpu_count()
    # A model uses a whole GPU, or else all the cores at once.
    gpus = one_gpu_each()[:workers] if runs_models else [{}] * cores
    environments = [ONE_THREAD | gpu for gpu in gpus[:tasks]]
    if len(environments) <= 1:
        yield _ThisProcess(function, cores)
        return
    with closing(_Processes(function, environments, cores)) as processes:
        yield processes


def is_this_process(pool: Pool) -> bool:
    return isinstance(pool, _ThisProcess)


def _with_rare_collections(function: Function, task: Any, notify: Notify) -> Any:
    """For a process of our own. A job keeps a few objects for each sample, which Python would scan often."""
    gc.set_threshold(100_000)
    return function(task, notify)


class _ThisProcess:
    def __init__(self, function: Function, cores: int) -> None:
        self._function, self.cores, self.shared_cores = function, cores, cores

    def map(self, tasks: Sequence[Any], notify: Notify = lambda note: None) -> Generator[Any, None, None]:
        return (self._function(task, notify) for task in tasks)


class _Processes:
    def __init__(self, function: Function, environments: Sequence[Mapping[str, str]], cores: int) -> None:
        self.cores, self.shared_cores = max(cores // len(environments), 1), cores
        function = partial(_with_rare_collections, function)
        self._workers = [Worker(function, environment=environment) for environment in environments]
        self._idle = self._workers[::-1]
        self._lock = threading.Lock()

    def map(self, tasks: Sequence[Any], notify: Notify = lambda note: None) -> Generator[Any, None, None]:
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
