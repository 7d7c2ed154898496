"""Writing files on threads, while the next samples are read."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from wdsgen.storage.large import AnyBytes, blocks
from wdsgen.storage.location import Location

T = TypeVar("T")

_THREADS = 3
_TASK_BYTES = 2 << 20
_TASKS_AHEAD = 16
_LEAST_WEIGHT = 16 << 10
"""Creating a file takes about as long as writing this many bytes."""


class Writers(Generic[T]):
    """Each file comes with a label, which `finished` gives back with the file's status."""

    def __init__(self, root: Location) -> None:
        self._root, self._pool = root, ThreadPoolExecutor(_THREADS)
        self._next: list[tuple[T, str, AnyBytes]] = []
        self._weight = 0
        self._tasks: deque[Future[list[tuple[T, os.stat_result]]]] = deque()
        self._done: list[tuple[T, os.stat_result]] = []

    def add(self, label: T, path: str, data: AnyBytes) -> None:
        if not isinstance(data, bytes):  # it may hold a temporary file, or be read from the set
            self._done += self._write_all([(label, path, data)])
            return
        self._next.append((label, path, data))
        self._weight += len(data) + _LEAST_WEIGHT
        if self._weight >= _TASK_BYTES:
            self._start()
        while len(self._tasks) > _TASKS_AHEAD:
            self._done += self._tasks.popleft().result()

    def finished(self, *, waits: bool = False) -> Iterator[tuple[T, os.stat_result]]:
        """The files that have been written since the last call. `waits` makes that all of them."""
        if waits:
            self._start()
        while self._tasks and (waits or self._tasks[0].done()):
            self._done += self._tasks.popleft().result()
        done, self._done = self._done, []
        return iter(done)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._tasks.append(self._pool.submit(self._write_all, self._next))
        self._next, self._weight = [], 0

    def _write_all(self, files: list[tuple[T, str, AnyBytes]]) -> list[tuple[T, os.stat_result]]:
        done = []
        for label, path, data in files:
            try:
                done.append((label, _write(path, data)))
            except OSError:
                with self._root.at(path).explaining("write", OSError):
                    raise
        return done


def _write(path: str, data: AnyBytes) -> os.stat_result:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    try:
        file = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = os.open(path, flags, 0o666)
    except FileExistsError:
        os.remove(path)  # it may be a link, whose other name must keep its content
        file = os.open(path, flags, 0o666)
    try:
        for block in blocks(data):
            while block:
                block = block[os.write(file, block) :]
        return os.fstat(file)
    finally:
        os.close(file)
