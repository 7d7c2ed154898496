"""The one way in which long work is done: as jobs that each leave a receipt, so that a rerun goes on."""

import math
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

from wdsgen.format.publish import remove_files
from wdsgen.jobs.pools import Placement, Pool, is_this_process, open_pool
from wdsgen.jobs.receipts import SUFFIX, Receipt, read_receipt, receipt_file, write_receipt
from wdsgen.jobs.report import Progress
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import StorageError, announce
from wdsgen.runtime.worker import Notify
from wdsgen.storage.location import Location

R = TypeVar("R")

WORTH_WORKERS = 16 << 20
"""A worker process takes longer to start than fewer bytes take to read."""
_NOTE_SECONDS = 0.2

Part = tuple[int, int]
"""One of so many shares of the work. They may be numbered from 0 or from 1."""


class UnfinishedError(Exception):
    """Other processes have yet to finish their parts, so there is nothing to commit."""


class Slot(NamedTuple):
    """What a job is given to run with."""

    cores: int
    note: Callable[[float], None]
    """Takes the share of the job that is done. It may be called as often as the job likes."""


class Job(Protocol):
    """A piece of work that can be pickled, and gives the same result whichever worker does it."""

    @property
    def fingerprint(self) -> str:
        """Changes with anything that would change its result."""

    @property
    def size(self) -> int:
        """Its share of the work, such as the bytes that it reads."""

    def run(self, shared: Any, slot: Slot) -> Receipt: ...


class Runner(ExitStack):
    """Runs jobs in this process, in workers or on Ray. The workers end with the `with` block.

    Args:
        shared: What all jobs need, such as a source with its models. Each worker gets it once.
        root: The folder of the set that the jobs write to.
        tolerance: The settings that decide which samples are skipped. A receipt that lists skipped samples
            is reused only under the same settings.
        most_jobs: How many jobs to start workers for. By default, those that the first `run` has to do.

    Attributes:
        reused: How many jobs an earlier run had finished.
        reused_shards: How many shards those had made.
    """

    def __init__(
        self,
        shared: Any,
        root: Location,
        placement: Placement,
        *,
        tolerance: str = "",
        most_jobs: int | None = None,
    ) -> None:
        super().__init__()
        self._shared, self._root, self._placement = shared, root, placement
        self._tolerance, self._most_jobs = tolerance, most_jobs
        self._pool: Pool | None = None
        self._marks: set[str] = set()
        self._folders: set[str] = set()
        self.reused = self.reused_shards = 0
        self.callback(self._keep_work)

    def ask(self, question: Callable[[Any], R]) -> R:
        """Call a function of the shared object in a worker, which may then keep the models that it loaded."""
        [answer] = self._pool_for(1).map([question])
        return answer

    def run(
        self,
        jobs: Sequence[Job],
        folder: str | None,
        progress: Progress | None = None,
        part: Part | None = None,
    ) -> Iterator[Receipt]:
        """Each job's receipt, in order and one at a time. A job that has one in `folder` is not run again.

        Args:
            folder: From the set's folder. With None, nothing is written, and a rerun starts afresh.
            part: Run only this share of the jobs, while other processes run the rest.

        Raises:
            UnfinishedError: This part is done, and another is not.
        """
        if part and folder:
            for _ in self.run(jobs[part[0] % part[1] :: part[1]], folder, progress):
                pass
            reused = self.reused, self.reused_shards
            if undone := len({job.fingerprint for job in jobs} - self._finished(jobs, folder)):
                raise UnfinishedError(
                    f"Part {part[0]}/{part[1]} is done, and the others have {counted(undone, 'job')} left. "
                    "The last one to end makes the version."
                )
            self.reused, self.reused_shards = reused
        receipts = None if folder is None else self._root / folder
        finished = set() if folder is None else self._finished(jobs, folder)
        if finished:
            announce(
                f"Going on from an earlier run: {receipts} lists {counted(len(finished), 'finished job')}."
            )
        tally = _Tally(jobs, finished, progress)
        left = [job for job in jobs if job.fingerprint not in finished]
        results = self._start(left, receipts, tally.note) if left else iter(())
        for job in jobs:
            receipt = None
            if job.fingerprint not in finished:
                receipt, staged = next(results)
                self._root.take_over(staged)
                tally.note((job.fingerprint, 1))
            if receipts:
                receipt = read_receipt(receipt_file(receipts, job.fingerprint))
            if receipt is None:
                raise StorageError(
                    f"What a worker wrote to {receipts} is not there. All workers must share that storage."
                )
            yield receipt
        self._root.flush()

    def clean_up(self) -> None:
        """After the commit: delete what only a rerun would have needed."""
        with self._root.batch():
            remove_files(self._root, self._marks)
            for folder in sorted(self._folders):
                (self._root / folder).remove_tree()

    def _keep_work(self) -> None:
        """After an error or Ctrl-C, store the receipts of the finished jobs for a rerun."""
        with suppress(StorageError):  # the commit notices a file that is missing
            self._root.flush()

    def _finished(self, jobs: Sequence[Job], folder: str) -> set[str]:
        """The fingerprints of the jobs whose receipt holds, and whose files are all there in full."""
        self._folders.add(folder)
        receipts = self._root / folder
        there, files, shards = receipts.children(), {}, {}
        for fingerprint in (job.fingerprint for job in jobs if job.fingerprint + SUFFIX in there):
            receipt = read_receipt(receipt_file(receipts, fingerprint))
            if receipt and (not receipt.skipped or receipt.tolerance == self._tolerance):
                files[fingerprint], shards[fingerprint] = receipt.files, len(receipt.shards)
        sizes: dict[str, int] = {}
        for name in {posixpath.dirname(path) for own in files.values() for path in own}:
            # Or `compact --prune` could take old work for abandoned.
            self._marks.add(f"{name}/resumed")
            (self._root / name / "resumed").write(b"")
            sizes |= {f"{name}/{entry.name}": entry.size for entry in (self._root / name).files()}
        finished = {fingerprint for fingerprint, own in files.items() if own.items() <= sizes.items()}
        self.reused += len(finished)
        self.reused_shards += sum(shards[fingerprint] for fingerprint in finished)
        return finished

    def _start(self, jobs: Sequence[Job], receipts: Location | None, notify: Notify) -> Iterator[Any]:
        pool = self._pool_for(len(jobs), sum(job.size for job in jobs))
        cores = _cores_of_each(jobs, pool)
        root = None if is_this_process(pool) else self._root
        tasks = [
            _Task(job, own, receipts, self._tolerance, root) for job, own in zip(jobs, cores, strict=True)
        ]
        # So that an error in the caller stops the jobs before their workers end.
        return self.enter_context(closing(pool.map(tasks, notify)))

    def _pool_for(self, jobs: int, size: float = math.inf) -> Pool:
        if self._pool is None:
            placement, jobs = self._placement, jobs if self._most_jobs is None else self._most_jobs
            if size < placement.least_size:
                placement, jobs = placement._replace(ray=None), 1
            self._pool = self.enter_context(open_pool(_Worker(self._shared), jobs, placement))
        if not is_this_process(self._pool):
            self._root.flush()  # the workers may read what this process has written
        return self._pool


class _Tally:
    """Adds up how far the jobs are."""

    def __init__(self, jobs: Sequence[Job], finished: set[str], progress: Progress | None) -> None:
        self._sizes = {job.fingerprint: job.size for job in jobs}
        self._done = {fingerprint: self._sizes[fingerprint] for fingerprint in finished}
        self._total, self._progress = sum(self._sizes.values()), progress
        self._report()

    def note(self, note: tuple[str, float]) -> None:
        fingerprint, share = note
        self._done[fingerprint] = int(self._sizes[fingerprint] * share)
        self._report()

    def _report(self) -> None:
        if self._progress:
            self._progress(sum(list(self._done.values())), self._total)  # a list, as other threads add to it


class _Task(NamedTuple):
    job: Job
    cores: int
    receipts: Location | None
    tolerance: str
    root: Location | None
    """For a worker in another process: the set's folder, whose staged files it hands over."""


@dataclass
class _Worker:
    shared: Any

    def __call__(self, task: _Task | Callable[[Any], Any], notify: Notify) -> Any:
        if not isinstance(task, _Task):
            return task(self.shared)
        job, due = task.job, time.monotonic() + _NOTE_SECONDS

        def note(share: float) -> None:
            nonlocal due
            if time.monotonic() > due:
                due = time.monotonic() + _NOTE_SECONDS
                notify((job.fingerprint, min(share, 1)))

        receipt = job.run(self.shared, Slot(task.cores, note))
        receipt.tolerance = task.tolerance
        if task.receipts:
            write_receipt(receipt_file(task.receipts, job.fingerprint), receipt)
        return None if task.receipts else receipt, task.root.hand_over() if task.root else None


def _cores_of_each(jobs: Sequence[Job], pool: Pool) -> list[int]:
    """The last jobs get more, for the cores that the other workers are about to leave idle."""
    sizes = [max(job.size, 1) for job in jobs]
    rests = reversed(list(accumulate(reversed(sizes))))
    shares = (math.ceil(pool.shared_cores * size / rest) for size, rest in zip(sizes, rests, strict=True))
    return [max(pool.cores, share) for share in shares]
