"""Getting a receipt for each task, from an earlier run or from a pool, and telling how far that is."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

from wdsgen.jobs.pools import Executor
from wdsgen.jobs.receipts import Receipt, read_receipt
from wdsgen.jobs.report import Progress
from wdsgen.runtime.errors import StorageError
from wdsgen.runtime.worker import Notify
from wdsgen.storage.location import Location

_NOTE_SECONDS = 0.2


class Request(Protocol):
    """A task that ends by writing a receipt."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def size(self) -> int: ...


def share_noter(task: Request, notify: Notify) -> Callable[[float], None]:
    """For the worker to call with the share of the task that is done, as often as it likes."""
    due = time.monotonic() + _NOTE_SECONDS

    def note(share: float) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _NOTE_SECONDS
            notify((task.fingerprint, min(share, 1)))

    return note


def receipts_of(
    pool: Executor, tasks: Sequence[Request], kept: Collection[str], folder: Location, progress: Progress
) -> Iterator[Receipt]:
    """In order, and one at a time. Tasks whose fingerprints are `kept` are not run again."""
    sizes = {task.fingerprint: task.size for task in tasks}
    done = {fingerprint: sizes[fingerprint] for fingerprint in kept}
    total = sum(sizes.values())

    def notify(note: tuple[str, float]) -> None:
        done[note[0]] = int(sizes[note[0]] * note[1])
        progress(sum(list(done.values())), total)

    progress(sum(done.values()), total)
    results = pool.map([task for task in tasks if task.fingerprint not in kept], notify)
    for task in tasks:
        if task.fingerprint not in kept:
            next(results)
            notify((task.fingerprint, 1))
        if not (receipt := read_receipt(folder, task.fingerprint)):
            raise StorageError(
                f"What a worker wrote to {folder} is not there. All workers must share that storage."
            )
        yield receipt
