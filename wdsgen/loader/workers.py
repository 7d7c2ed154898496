"""Running tasks on the calling thread at first, and in worker processes once the work proves worth them.

Threads start at once, but share the interpreter lock with each other and with the training loop. Workers
have their own, and take a second or two to start.
"""

import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from wdsgen.codecs.base import Allocate
from wdsgen.loader.arena import Receiver, Sender, SharedBatch, open_arena
from wdsgen.loader.assembler import Assembler, Result
from wdsgen.loader.task import Task
from wdsgen.runtime.errors import cause_of, warn
from wdsgen.runtime.worker import ONE_THREAD, Notify, Worker, WorkerDied

_BUSY_SECONDS = 0.25
"""Threads work this long before workers are started."""
_RESTED_SECONDS = 0.02


class _Service:
    """What runs in a worker."""

    def __init__(self, assembler: Assembler, descriptor: int, needs_torch: bool) -> None:
        self._pickled, self._descriptor, self._needs_torch = pickle.dumps(assembler), descriptor, needs_torch

    def __call__(self, request: tuple[Task, list[int]] | None, notify: Notify) -> SharedBatch | None:
        if request is None:
            self._assembler, self._sender = pickle.loads(self._pickled), Sender(self._descriptor)
            with suppress(AttributeError, OSError):  # so that waking a worker never takes the trainer's core
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            if self._needs_torch:
                import torch  # noqa: F401
            self._finished = time.perf_counter()
            return None
        task, released = request
        if time.perf_counter() - self._finished > _RESTED_SECONDS:
            time.sleep(0.001)  # there is no hurry, and the trainer's thread may be about to wake on this core
        self._sender.blocks.release(released)
        shared = self._sender.pack(self._assembler(task, self._sender.allocate))
        self._finished = time.perf_counter()
        return shared


class _WorkerProcess:
    def __init__(self, assembler: Assembler, memory: int, needs_torch: bool) -> None:
        descriptor = open_arena(memory)
        try:
            self._receiver = Receiver(descriptor)
            service = _Service(assembler, descriptor, needs_torch)
            environment = ONE_THREAD | {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
            self.process = Worker(service, environment=environment, inherit=[descriptor])
        finally:
            os.close(descriptor)

    def __call__(self, task: Task) -> Result:
        return self._receiver.unpack(self.process((task, self._receiver.returned())))


class WorkerPool:
    """Outlives epochs, so that workers start once. `processes` is the Loader's argument."""

    def __init__(
        self, assembler: Assembler, size: int, processes: bool | None, memory: int, needs_torch: bool
    ) -> None:
        self._owner = os.getpid()
        self._assembler, self._size, self._processes = assembler, size, processes
        self._arguments = (assembler, max(memory, 1 << 30), needs_torch)
        self._workers: list[_WorkerProcess] = []
        self._idle: deque[_WorkerProcess] = deque()
        self._starters: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._busy = 0.0

    def __call__(self, task: Task, allocate: Allocate) -> Result:
        if self._processes or (self._processes is None and self._busy > _BUSY_SECONDS):
            self._start()
        with self._idle_worker() as worker:
            if worker:
                return worker(task.portable())
        started = time.perf_counter()
        result = self._assembler(task, allocate)
        self._busy += time.perf_counter() - started
        return result

    def close(self) -> None:
        if os.getpid() == self._owner:  # in a forked child, the workers and the lock are the parent's
            with self._lock:
                self._processes = False
            for worker in self._workers:
                worker.process.kill()
            for starter in self._starters:
                starter.join()
        for worker in self._workers:
            worker.process.close()
        self._idle.clear()

    @contextmanager
    def _idle_worker(self) -> Iterator[_WorkerProcess | None]:
        """An idle worker, if there is one. If it dies in the block, its task falls to the calling thread."""
        worker = None
        with suppress(IndexError):
            worker = self._idle.pop()  # the last one used, so that a slow trainer keeps few of them warm
        try:
            yield worker
        except WorkerDied:
            self._give_up("one has died, perhaps for lack of memory")
        else:
            if worker:
                self._idle.append(worker)

    def _start(self) -> None:
        with self._lock:
            while len(self._starters) < self._size and self._processes is not False:
                self._starters.append(threading.Thread(target=self._spawn, name="wdsgen-start", daemon=True))
                self._starters[-1].start()
        if self._processes:
            for starter in self._starters:
                starter.join()

    def _spawn(self) -> None:
        try:
            with self._lock:
                if self._processes is False:
                    return
                worker = _WorkerProcess(*self._arguments)
                self._workers.append(worker)
            worker.process(None)
            self._idle.append(worker)
        except WorkerDied:
            self._give_up("one did not start")
        except Exception as error:
            self._give_up(cause_of(error))

    def _give_up(self, cause: str) -> None:
        # The interpreter's exit ends the workers too, and that is no fault.
        if self._processes is not False and threading.main_thread().is_alive():
            self._processes = False
            warn(f"The Loader goes on with threads in place of worker processes: {cause}.")
