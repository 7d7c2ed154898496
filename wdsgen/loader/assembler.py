"""From steps to batches of arrays: the work that is done ahead, on a thread or in a helper process."""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsgen.loader.schedule import Step
from wdsgen.plan.hashing import bits, derive
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.threads import pause
from wdsgen.shards.collate import Allocate, Collator, collate
from wdsgen.shards.index import Index
from wdsgen.shards.reader import Fetched, LocalReader, Shelf
from wdsgen.stages.base import BatchStage, Context, changed
from wdsgen.stages.batching import CROP, GROUP_ID, VALID, Sample
from wdsgen.stages.decode import decode

_OPEN_FILES = 16
"""For each thread and set. A task reads a shard's samples together, so more would gain little."""


class Task(NamedTuple):
    steps: Sequence[Step]
    fetched: Sequence[Fetched] | None = None
    """For each set."""


class Result(NamedTuple):
    batches: list[Any]
    error: WdsgenError | None = None
    """Why the next step has no batch."""


class Part(NamedTuple):
    """The samples that one set gives to some steps."""

    set: int
    places: np.ndarray
    """Among all the samples of those steps."""
    locations: np.ndarray


def locate(indexes: Sequence[Index], steps: Sequence[Step]) -> list[Part]:
    rows = np.concatenate([step.rows for step in steps])
    if steps[0].sets is None:
        return [Part(0, np.arange(len(rows)), indexes[0].locations(rows))]
    sets = np.concatenate([step.sets for step in steps])
    places = {number: np.flatnonzero(sets == number) for number in set(sets.tolist())}
    return [Part(number, own, indexes[number].locations(rows[own])) for number, own in places.items()]


def stamped(batch: dict[str, Any], step: Step) -> dict[str, Any]:
    if step.sets is not None:
        batch["dataset"] = step.sets
    batch["__epoch__"], batch["__step__"] = step.epoch, step.number
    return batch


class Assembler:
    """Safe for threads. Without a `decoder`, a batch is a list of raw samples."""

    def __init__(
        self,
        indexes: Sequence[Index],
        shelves: Sequence[Shelf],
        decoder: decode | None,
        stages: Sequence[BatchStage],
    ) -> None:
        self._arguments = (indexes, shelves, decoder, stages)
        self.indexes, self.shelves, self._decoder, self._stages = self._arguments
        self._is_plain = all(shelf.is_local and not shelf.stacked for shelf in shelves)
        self._thread = threading.local()

    def __reduce__(self) -> tuple[type["Assembler"], tuple[Any, ...]]:
        return Assembler, self._arguments

    def __call__(self, task: Task, allocate: Allocate = np.empty) -> Result:
        try:
            return Result(self._batches(task, allocate))
        except WdsgenError as error:
            if len(task.steps) == 1 or (isinstance(error, StorageError) and not self._is_plain):
                return Result([], error)
        # One at a time, so that every batch before the fault is delivered.
        batches: list[Any] = []
        for step in task.steps:
            result = self(task._replace(steps=[step]), allocate)
            batches += result.batches
            if result.error:
                break
        return Result(batches, result.error)

    def _batches(self, task: Task, allocate: Allocate) -> list[Any]:
        # Steps of one shape are read as one batch and then cut apart, since neighbours on disk go to
        # neighbouring steps, and can be read with one call.
        alike: dict[Any, list[Step]] = {}
        for step, length in zip(task.steps, self._text_lengths(task.steps), strict=True):
            alike.setdefault((step.label, length), []).append(step)
        batches: dict[int, Any] = {}
        for (_, length), steps in alike.items():
            pause()
            made = self._alike(steps, length, task.fetched, allocate)
            batches.update(zip((step.number for step in steps), made, strict=True))
        return [batches[step.number] for step in task.steps]

    def _text_lengths(self, steps: Sequence[Step]) -> list[int]:
        """The longest text of each step."""
        if not any(name.startswith("text.") for name in self.shelves[0].names):
            return [0] * len(steps)
        lengths = _column(locate(self.indexes, steps), "text_length")
        return np.maximum.reduceat(lengths, _edges(steps)[:-1]).tolist()

    def _alike(
        self, steps: list[Step], length: int, fetched: Sequence[Fetched] | None, allocate: Allocate
    ) -> list[Any]:
        parts, edges = locate(self.indexes, steps), _edges(steps)
        spans = [slice(*pair) for pair in pairwise(edges)]
        repeats = np.concatenate([step.repeats for step in steps])
        valid, groups = repeats < 0, np.where(repeats < 0, _groups(parts, steps), -1 - repeats)
        if self._decoder is None:
            samples = self._raw(parts, fetched, valid, groups, steps[0])
            return [samples[span] for span in spans]

        contexts = [Context(step.key, step.slots, True, allocate) for step in steps]
        decoding, views = self._decoder._decoding_for(steps[0].label.crop), self._decoder._views(contexts)
        keys = b"\n".join(_column(parts, "key").tolist()).decode().split("\n")
        if len(keys) != edges[-1]:  # a key in another tool's tar may hold anything
            keys = [key.decode() for key in _column(parts, "key").tolist()]
        if self._is_plain:
            collator = Collator(decoding, keys, length, views, allocate)
            for number, places, locations in parts:
                names = list(filter(decoding.wants, self.shelves[number].names))
                for rows, columns in self._reader(number).parts(locations, names):
                    collator.add(places[rows], columns)
            whole = collator.finish()
        else:
            whole = collate(self._samples(parts, fetched, fill=True), decoding, views, allocate)
        whole = self._decoder._finish(whole, keys, valid, groups, contexts[0])

        batches = []
        for step, span, context in zip(steps, spans, contexts, strict=True):
            batch = {key: values[span] for key, values in whole.items()}
            for stage in self._stages:
                batch = changed(batch, stage._apply(batch, context))
            batches.append(stamped(batch, step))
        return batches

    def _reader(self, number: int) -> LocalReader:
        readers = vars(self._thread).setdefault("readers", {})
        if number not in readers:
            readers[number] = LocalReader(self.shelves[number], _OPEN_FILES)
        return readers[number]

    def _samples(self, parts: list[Part], fetched: Sequence[Fetched] | None, *, fill: bool) -> list[Sample]:
        """With `fill`, a member that a sample lacks is None, so that every batch has every key."""
        samples: dict[int, Sample] = {}
        for number, places, locations in parts:
            shelf = self.shelves[number]
            read = shelf.read(locations, fetched[number] if fetched else None)
            if fill and not locations["start"].all():
                read = [dict.fromkeys(shelf.names) | sample for sample in read]
            samples.update(zip(places.tolist(), read, strict=True))
        return [samples[place] for place in range(len(samples))]

    def _raw(
        self,
        parts: list[Part],
        fetched: Sequence[Fetched] | None,
        valid: np.ndarray,
        groups: np.ndarray,
        step: Step,
    ) -> list[Sample]:
        def own(value: Any) -> Any:
            return bytes(value) if isinstance(value, memoryview) else value

        crop = {CROP: step.label.crop} if step.label.crop else {}
        facts = zip(self._samples(parts, fetched, fill=False), valid.tolist(), groups.tolist(), strict=True)
        return [
            {**{name: own(value) for name, value in sample.items()}, VALID: is_valid, GROUP_ID: group, **crop}
            for sample, is_valid, group in facts
        ]


def _edges(steps: Sequence[Step]) -> list[int]:
    return np.cumsum([0, *(len(step.rows) for step in steps)]).tolist()


def _column(parts: list[Part], name: str) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].locations[name]
    order = np.argsort(np.concatenate([part.places for part in parts]))
    return np.concatenate([part.locations[name] for part in parts])[order]


def _groups(parts: list[Part], steps: list[Step]) -> np.ndarray:
    groups = _column(parts, "group")
    if steps[0].sets is None:
        return groups
    # Sets may use the same ids, and a repeated group is a group of its own.
    sets, copies = np.concatenate([(step.sets, step.copies) for step in steps], axis=1)
    origins = bits(derive("mixture"), sets << 32 | copies)
    return (bits(0, origins ^ groups.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
