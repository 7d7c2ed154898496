"""The pass before the jobs, which turns whole tars and row groups into chunks small enough to shuffle."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any

from wdsgen import __version__
from wdsgen.conversion.cutting import ChunkRun, cut_jobs, filled, is_shuffled, split_of
from wdsgen.conversion.divide.files import Part
from wdsgen.conversion.divide.worker import DivideJob, ListedPart
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.workspace import Workspace
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, stretch_of
from wdsgen.jobs.runner import Runner
from wdsgen.sources.base import AnyChunk, InputChunk
from wdsgen.storage.location import Location

_FEWEST_JOBS = 16
"""A split that is not shuffled is divided only if it would have fewer jobs than about this."""
_SPEEDUP = 4
"""For the progress: about how much faster bytes are divided than converted."""


class Division:
    """Chooses the chunks to divide, and has the workers divide them.

    Everything is by a chunk's number in the source. A set knows nothing of the parts: its positions and
    hashes are those of the whole chunks, so an update reads no chunk that has not changed.
    """

    def __init__(
        self, chunks: Mapping[int, AnyChunk], settings: Settings, progress: Progress | None, growth: float = 1
    ) -> None:
        """`chunks` are those to be written, each with the size of what is wanted from it."""
        self._chunks, self._settings, self._progress = chunks, settings, progress
        self._growth = growth
        totals: Counter[str] = Counter()
        for chunk in chunks.values():
            totals[split_of(chunk, settings)] += chunk.size
        self.numbers = [
            number
            for number, chunk in chunks.items()
            if chunk.is_coarse and _is_worth_dividing(chunk, totals[split_of(chunk, settings)], settings)
        ]
        self._parts: dict[int, list[AnyChunk]] = {}
        self._total = totals.total()
        self._work = sum(chunks[number].size for number in self.numbers) // _SPEEDUP

    def run(
        self,
        runner: Runner,
        workspace: Workspace,
        whole: Sequence[AnyChunk],
        hashes: Sequence[int],
        wanted: Mapping[int, Collection[int]] | None,
    ) -> None:
        """Divide the chosen chunks. The parts that an earlier run left are used, or else deleted."""
        if not self.numbers:
            return
        settings = self._settings
        runs = [own for own, _ in filled(self.numbers, self._chunks, settings.shard_size)]
        jobs = []
        for own in runs:
            rows = [None if wanted is None else set(wanted[number]) for number in own]
            inputs = [(hashes[n], one and sorted(one)) for n, one in zip(own, rows, strict=True)]
            fingerprint = digest(__version__, inputs, settings.shard_size, settings.reading.limits)
            jobs.append(DivideJob([whole[number] for number in own], rows, fingerprint))
        _remove_other_parts(workspace.parts, {job.fingerprint for job in jobs})
        progress = stretch_of(self._progress, 0, self._work, self._work + self._total)
        for own, receipt in zip(runs, runner.run(jobs, workspace.parts_folder, progress), strict=True):
            for number, listed in zip(own, receipt.result, strict=True):
                self._parts[number] = _as_chunks(whole[number], listed)

    def jobs(self) -> list[tuple[ChunkRun, list[int]]]:
        """Each job's chunks, and their numbers in the source. After `run`, a divided chunk is in parts."""
        numbers: list[int] = []
        smaller: list[AnyChunk] = []
        for number, chunk in self._chunks.items():
            smaller += self._parts.get(number, [chunk])
            numbers += [number] * (len(smaller) - len(numbers))
        return [
            (job, [numbers[i] for i in own]) for job, own in cut_jobs(smaller, self._settings, self._growth)
        ]

    def chunk_samples(self) -> dict[int, int]:
        """How many samples the parts of each divided chunk have."""
        return {number: sum(part.samples for part in parts) for number, parts in self._parts.items()}

    @property
    def later_progress(self) -> Progress | None:
        """For the jobs that write the shards, so that their progress goes on from that of this pass."""
        if not self.numbers:
            return self._progress
        return stretch_of(self._progress, self._work, self._total, self._work + self._total)


def _is_worth_dividing(chunk: AnyChunk, split_size: int, settings: Settings) -> bool:
    if settings.clips:  # a part cannot hold a span
        return False
    if is_shuffled(split_of(chunk, settings), settings):
        return split_size > settings.shard_size  # or else one job shuffles all of it
    return chunk.size > max(2 * settings.shard_size, split_size // _FEWEST_JOBS)


def _remove_other_parts(folder: Location, fingerprints: Collection[str]) -> None:
    """Delete the parts of jobs that this run does not have, since they only take room."""
    for name in folder.children():
        if name.partition(".")[0] not in fingerprints and not name.endswith(".partial"):
            (folder / name).remove()


def _as_chunks(whole: AnyChunk, rows: list[Any]) -> list[AnyChunk]:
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
