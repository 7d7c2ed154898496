"""Running tasks in worker processes, and on the calling thread while none is ready.

Threads share the interpreter lock with each other and with the training loop. Workers do not.
"""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import cloudpickle
import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.loader.prefetch.arena import JoinedKeys, Receiver, Sender, SharedBatch, open_arena
from wdsgen.loader.prefetch.assembler import Assemble, Mapped, Result
from wdsgen.loader.prefetch.memory import MemoryPool
from wdsgen.loader.prefetch.task import Task
from wdsgen.runtime.errors import cause_of, warn
from wdsgen.runtime.gpus import NO_GPU
from wdsgen.runtime.worker import ONE_THREAD, Notify, Worker, WorkerDied
from wdsgen.storage.traffic import Traffic, count, counting

_RESTED_SECONDS = 0.02
_PATIENCE_SECONDS = 2
"""Workers start when each thread has worked about this long. Shorter work would not repay their start."""


class _Service:
    """What runs in a worker."""

    def __init__(self, pickled: bytes, descriptor: int) -> None:
        self._pickled, self._descriptor = pickled, descriptor

    def __call__(self, request: tuple[Task, list[int]] | None, notify: Notify) -> SharedBatch | None:
        if request is None:
            self._assemble, self._sender = pickle.loads(self._pickled), Sender(self._descriptor)
            del self._pickled  # it holds a copy of the whole manifest
            with suppress(AttributeError, OSError):  # so that waking a worker never takes the trainer's core
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            self._finished = time.perf_counter()
            return None
        task, released = request
        if time.perf_counter() - self._finished > _RESTED_SECONDS:
            time.sleep(0.001)  # there is no hurry, and the trainer's thread may be about to wake on this core
        self._sender.release(released)
        # A user's function may keep its input, so the input must not lie in memory that is used again.
        allocate: Allocate = np.empty if isinstance(self._assemble, Mapped) else self._sender.allocate
        with counting(Traffic()) as traffic:
            result = self._assemble(task, allocate)
        if not isinstance(self._assemble, Mapped):
            for batch in result.batches:
                if isinstance(batch, dict):
                    batch["__key__"] = JoinedKeys(batch["__key__"])
        shared = self._sender.pack((result, traffic.bytes, traffic.requests))
        self._finished = time.perf_counter()
        return shared


class _WorkerProcess:
    def __init__(self, pickled: bytes, memory: int) -> None:
        descriptor = open_arena(memory)
        try:
            self._receiver = Receiver(descriptor)
            service = _Service(pickled, descriptor)
            environment = ONE_THREAD | NO_GPU | {"TOKENIZERS_PARALLELISM": "false"}
            self.process = Worker(service, environment=environment, inherit=[descriptor])
        finally:
            os.close(descriptor)

    def __call__(self, task: Task) -> Result:
        result, size, requests = self._receiver.unpack(self.process((task, self._receiver.returned())))
        count(size, requests)
        return result


class WorkerPool:
    """Runs each task in an idle worker, or else on the calling thread. It is kept from epoch to epoch.

    Args:
        at_once: Whether the first task starts the workers, and waits for them.
        threads_memory: Where the threads make their batches. It is given back once the workers take over.
    """

    def __init__(
        self, assemble: Assemble, size: int, memory: int, at_once: bool, threads_memory: MemoryPool | None
    ) -> None:
        self._owner = os.getpid()
        self._assemble, self._size, self._at_once = assemble, size, at_once
        self._patience: float = 0 if at_once else _PATIENCE_SECONDS * size
        self._arena_size = max(memory, 1 << 30)
        self._workers: list[_WorkerProcess] = []
        self._idle: deque[_WorkerProcess] = deque()
        self._starter: threading.Thread | None = None
        self._lock = threading.Lock()
        self._has_ended = False
        self._threads_memory, self._needs_trim = threads_memory, False

    def __call__(self, task: Task, allocate: Allocate) -> Result:
        if self._patience <= 0:
            self._start()
        with self._idle_worker() as worker:
            if worker:
                if self._needs_trim and self.has_taken_over:
                    self._trim_threads_memory()
                return worker(task.portable())
        start = time.perf_counter()
        result = self._assemble(task, allocate)
        self._patience -= time.perf_counter() - start
        self._needs_trim = True
        return result

    @property
    def has_taken_over(self) -> bool:
        return bool(self._starter and not self._starter.is_alive() and not self._has_ended)

    def close(self) -> None:
        if os.getpid() == self._owner:  # in a forked child, the workers and the lock are the parent's
            with self._lock:
                self._has_ended = True
            for worker in self._workers:
                worker.process.kill()
            if self._starter:
                self._starter.join()
        for worker in self._workers:
            worker.process.close()
        self._idle.clear()

    def _trim_threads_memory(self) -> None:
        """Batches that the threads made may still be in use, so this is repeated until all are dropped."""
        self._needs_trim = False
        if self._threads_memory and not self._threads_memory.trim():
            self._needs_trim = True

    @contextmanager
    def _idle_worker(self) -> Iterator[_WorkerProcess | None]:
        """An idle worker or None. If the worker dies in the block, the code after the block runs."""
        worker = None
        with suppress(IndexError):
            worker = self._idle.pop()  # the most recently used, so that a slow trainer keeps few workers warm
        try:
            yield worker
        except WorkerDied:
            worker = None
            self._give_up("a worker has died, perhaps for lack of memory")
        finally:
            if worker:
                self._idle.append(worker)

    def _start(self) -> None:
        with self._lock:
            if not (self._starter or self._has_ended):
                self._starter = self._in_thread(self._spawn_all)
        if self._at_once and self._starter:
            self._starter.join()

    def _spawn_all(self) -> None:
        # Unlike pickle, cloudpickle takes lambdas and the functions of the user's script.
        spawn = partial(self._spawn, cloudpickle.dumps(self._assemble))
        threads = [self._in_thread(spawn) for _ in range(self._size)]
        for thread in threads:
            if thread:
                thread.join()

    def _spawn(self, pickled: bytes) -> None:
        with self._lock:
            if self._has_ended:
                return
            worker = _WorkerProcess(pickled, self._arena_size)
            self._workers.append(worker)
        worker.process(None)
        self._idle.append(worker)

    def _in_thread(self, start: Callable[[], None]) -> threading.Thread | None:
        def guarded() -> None:
            try:
                start()
            except WorkerDied:
                self._give_up("a worker did not start")
            except Exception as error:
                self._give_up(cause_of(error))

        try:
            thread = threading.Thread(target=guarded, name="wdsgen-start", daemon=True)
            thread.start()
        except RuntimeError as error:
            self._give_up(cause_of(error))
            return None
        return thread

    def _give_up(self, cause: str) -> None:
        # The interpreter's exit ends the workers too, and that is no fault.
        if not self._has_ended and threading.main_thread().is_alive():
            self._has_ended = True
            warn(f"The Loader goes on with threads in place of worker processes: {cause}.")
