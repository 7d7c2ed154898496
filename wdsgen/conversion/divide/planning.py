"""The pass before the jobs, which turns whole tars and row groups into chunks small enough to shuffle."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from wdsgen import __version__
from wdsgen.conversion.cutting import ShardJob, cut_jobs, filled, is_shuffled, split_of
from wdsgen.conversion.divide.files import Part, file_name, list_name
from wdsgen.conversion.divide.worker import DivideRequest, ListedPart
from wdsgen.conversion.settings import Settings
from wdsgen.jobs.pools import Executor
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress
from wdsgen.runtime.errors import StorageError
from wdsgen.sources.base import InputChunk
from wdsgen.storage.location import Location
from wdsgen.write.destination import read_json

_FEWEST_JOBS = 16
"""A split that is not shuffled is divided only if it would have fewer jobs than about this."""
_SPEEDUP = 4
"""For the progress: about how much faster bytes are divided than converted."""


class Division:
    """Chooses the chunks to divide, and has the workers divide them.

    Everything is by a chunk's number in the source. A set knows nothing of the parts: its positions and
    hashes are those of the whole chunks, so an update reads no chunk that has not changed.
    """

    def __init__(self, chunks: Mapping[int, InputChunk], settings: Settings, progress: Progress) -> None:
        """`chunks` are those to be written, each with the size of what is wanted from it."""
        self._chunks, self._settings, self._progress = chunks, settings, progress
        totals: Counter[str] = Counter()
        for chunk in chunks.values():
            totals[split_of(chunk, settings)] += chunk.size
        self.numbers = [
            number
            for number, chunk in chunks.items()
            if chunk.is_coarse and _is_worth_dividing(chunk, totals[split_of(chunk, settings)], settings)
        ]
        self._parts: dict[int, list[InputChunk]] = {}
        self._total = totals.total()
        self._work = sum(chunks[number].size for number in self.numbers) // _SPEEDUP

    def run(
        self,
        executor: Executor,
        folder: Location,
        whole: Sequence[InputChunk],
        hashes: Sequence[int],
        wanted: Mapping[int, Collection[int]] | None,
    ) -> None:
        """Divide the chosen chunks. What an earlier run left in `folder` is used, or else deleted."""
        if not self.numbers:
            return
        settings = self._settings
        tasks = [own for own, _ in filled(self.numbers, self._chunks, settings.shard_size)]
        requests = []
        for own in tasks:
            rows = [None if wanted is None else wanted[number] for number in own]
            inputs = [(hashes[n], one and sorted(one)) for n, one in zip(own, rows, strict=True)]
            fingerprint = digest(__version__, inputs, settings.shard_size, settings.reading.limits)
            sets = [None if one is None else set(one) for one in rows]
            requests.append(DivideRequest([whole[number] for number in own], sets, fingerprint))
        for own, lists in zip(tasks, self._lists(executor, requests, folder), strict=True):
            for number, listed in zip(own, lists, strict=True):
                self._parts[number] = _as_chunks(whole[number], listed)

    def jobs(self) -> list[tuple[ShardJob, list[int]]]:
        """Each job, and the chunk that each of its own is or comes from. After `run` they have parts."""
        numbers: list[int] = []
        smaller: list[InputChunk] = []
        for number, chunk in self._chunks.items():
            smaller += self._parts.get(number, [chunk])
            numbers += [number] * (len(smaller) - len(numbers))
        return [(job, [numbers[i] for i in own]) for job, own in cut_jobs(smaller, self._settings)]

    def chunk_samples(self) -> dict[int, int]:
        """How many samples the parts of each divided chunk have."""
        return {number: sum(part.samples for part in parts) for number, parts in self._parts.items()}

    def job_progress(self, done: int, total: int) -> None:
        """Report the jobs' progress as going on from this pass, though their sizes are now exact."""
        if self.numbers:
            done, total = self._work + done * self._total // max(total, 1), self._work + self._total
        self._progress(done, total)

    def _lists(self, executor: Executor, requests: list[DivideRequest], folder: Location) -> list[Any]:
        sizes = {request.fingerprint: request.size for request in requests}
        lists = _finished(folder, sizes.keys())
        done = {task: sizes[task] for task in lists}
        total = max(sum(sizes.values()), 1)

        def notify(note: tuple[str, float]) -> None:
            done[note[0]] = int(sizes[note[0]] * note[1])
            self._progress(sum(list(done.values())) * self._work // total, self._work + self._total)

        left = [request for request in requests if request.fingerprint not in lists]
        for _, request in zip(executor.map(left, notify), left, strict=True):
            if not (listed := read_json(folder / list_name(request.fingerprint))):
                raise StorageError(
                    f"What a worker wrote to {folder} is not there. All workers must share that storage."
                )
            lists[request.fingerprint] = listed["chunks"]
            notify((request.fingerprint, 1))
        return [lists[request.fingerprint] for request in requests]


def _is_worth_dividing(chunk: InputChunk, split_size: int, settings: Settings) -> bool:
    if is_shuffled(split_of(chunk, settings), settings):
        return split_size > settings.shard_size  # or else one job shuffles all of it
    return chunk.size > max(2 * settings.shard_size, split_size // _FEWEST_JOBS)


def _finished(folder: Location, tasks: Collection[str]) -> dict[str, Any]:
    """The lists of those tasks whose files are all there. The files of other tasks only take room."""
    sizes = {entry.name: entry.size for entry in folder.files()}
    for name in sizes:
        if name.partition(".")[0] not in tasks and not name.endswith(".partial"):
            (folder / name).remove()
    lists = {task: read_json(folder / list_name(task)) for task in tasks if list_name(task) in sizes}
    return {
        task: listed["chunks"]
        for task, listed in lists.items()
        if listed and all(sizes.get(file_name(task, i)) == size for i, size in enumerate(listed["sizes"]))
    }


def _as_chunks(whole: InputChunk, rows: list[Any]) -> list[InputChunk]:
    """Parts that share a group, and those between them, get one `start`, which keeps them in one job."""
    listed = [ListedPart(size, samples, tied_to, Part(*part)) for size, samples, tied_to, part in rows]
    # For each part, the earliest one that it or any later part is tied to.
    reach = list(accumulate((one.tied_to for one in reversed(listed)), min))[::-1]
    chunks, start = [], whole.start
    for number, one in enumerate(listed):
        if reach[number] == number:
            start = whole.start + one.part.first
        chunks.append(InputChunk(whole.name, one.size, one.samples, start, split=whole.split, data=one.part))
    return chunks
