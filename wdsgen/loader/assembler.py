"""From steps to batches of arrays: the work that is done ahead, on a thread or in a worker process."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsgen.loader.schedule import Step
from wdsgen.loader.task import Task, locate
from wdsgen.plan.hashing import bits, derive
from wdsgen.read.batch_reader import BatchReader
from wdsgen.read.collate import Allocate, Collator, DecodeOptions, collate
from wdsgen.read.index import Index
from wdsgen.read.reader import ShardReader
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError
from wdsgen.runtime.threads import check_cancelled
from wdsgen.stages.base import BatchStage, Context, changed
from wdsgen.stages.batching import CROP, GROUP_ID, VALID, Sample
from wdsgen.stages.decode import decode

_OPEN_FILES = 16
"""For each thread and set. A task reads a shard's samples together, so more would gain little."""


class Result(NamedTuple):
    batches: list[Any]
    error: WdsgenError | None = None
    """Why the next step has no batch."""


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
        shelves: Sequence[ShardReader],
        decoder: decode | None,
        stages: Sequence[BatchStage],
    ) -> None:
        self._arguments = (indexes, shelves, decoder, stages)
        self.indexes, self.shelves, self._decoder, self._stages = self._arguments
        self._thread = threading.local()

    def __reduce__(self) -> tuple[type["Assembler"], tuple[Any, ...]]:
        return Assembler, self._arguments

    def __call__(self, task: Task, allocate: Allocate = np.empty) -> Result:
        try:
            task = task if task.parts else locate(self.indexes, task.steps)
            return Result(self._batches(task, allocate))
        except WdsgenError as error:
            is_final = not task.parts or (isinstance(error, StorageError) and task.fetched)
            if len(task.steps) == 1 or is_final:
                return Result([], error)
        # One at a time, so that every batch before the fault is delivered.
        batches: list[Any] = []
        for i in range(len(task.steps)):
            result = self(task.only([i]), allocate)
            batches += result.batches
            if result.error:
                break
        return Result(batches, result.error)

    def _batches(self, task: Task, allocate: Allocate) -> list[Any]:
        # Steps of one shape are read as one batch and then cut apart, since neighbours on disk go to
        # neighbouring steps, and can be read with one call.
        longest_texts = np.maximum.reduceat(task.column("text_length"), task.edges[:-1]).tolist()
        alike: dict[Any, list[int]] = {}
        for i, step in enumerate(task.steps):
            alike.setdefault((step.bucket_key, longest_texts[i]), []).append(i)
        batches: dict[int, Any] = {}
        for (_, length), chosen in alike.items():
            check_cancelled()
            batches.update(zip(chosen, self._alike(task.only(chosen), length, allocate), strict=True))
        return [batches[i] for i in range(len(task.steps))]

    def _alike(self, task: Task, length: int, allocate: Allocate) -> list[Any]:
        steps = task.steps
        spans = [slice(*pair) for pair in pairwise(task.edges)]
        repeats = np.concatenate([step.repeats for step in steps])
        valid, groups = repeats < 0, np.where(repeats < 0, _groups(task), -1 - repeats)
        if self._decoder is None:
            samples = self._raw(task, valid, groups)
            return [samples[span] for span in spans]

        contexts = [Context(step.key, step.slots, True, allocate) for step in steps]
        decoding, views = self._decoder.options_for(steps[0].bucket_key.crop), self._decoder.views(contexts)
        keys = list(map(bytes.decode, task.column("key").tolist()))
        whole = None
        # Bytes that were damaged on their way get a second try, which only the slow way gives.
        with suppress(DamagedError) if task.fetched else nullcontext():
            if not any(shelf.stacked for shelf in self.shelves):
                whole = self._read_plain(task, decoding, Collator(decoding, keys, length, views, allocate))
        if whole is None:
            whole = collate(self._samples(task, fill=True), decoding, views, allocate)
        whole = self._decoder._finish(whole, keys, valid, groups, contexts[0])

        batches = []
        for step, span, context in zip(steps, spans, contexts, strict=True):
            batch = {key: values[span] for key, values in whole.items()}
            for stage in self._stages:
                batch = changed(batch, stage._apply(batch, context))
            batches.append(stamped(batch, step))
        return batches

    def _read_plain(self, task: Task, decoding: DecodeOptions, collator: Collator) -> dict[str, Any]:
        readers = vars(self._thread).setdefault("readers", {})
        for number, places, locations in task.parts:
            shelf = self.shelves[number]
            if number not in readers:
                readers[number] = BatchReader(shelf, _OPEN_FILES)
            names = [name for name in shelf.names if decoding.wants(name) and name != "cls"]
            readers[number].read(locations, names, collator, places, task.fetched_of(number))
        batch = collator.finish()
        if decoding.wants("cls") and "cls" in shelf.names:
            batch["cls"] = task.column("cls").copy()  # parsing it is slow beside a small sample's read
        return batch

    def _samples(self, task: Task, *, fill: bool) -> list[Sample]:
        """With `fill`, a member that a sample lacks is None, so that every batch has every key."""
        samples: dict[int, Sample] = {}
        for number, places, locations in task.parts:
            shelf = self.shelves[number]
            read = shelf.read(locations, task.fetched_of(number))
            if fill and not locations["start"].all():
                read = [dict.fromkeys(shelf.names) | sample for sample in read]
            samples.update(zip(places.tolist(), read, strict=True))
        return [samples[place] for place in range(len(samples))]

    def _raw(self, task: Task, valid: np.ndarray, groups: np.ndarray) -> list[Sample]:
        def own(value: Any) -> Any:
            return bytes(value) if isinstance(value, memoryview) else value

        crop = {CROP: task.steps[0].bucket_key.crop} if task.steps[0].bucket_key.crop else {}
        facts = zip(self._samples(task, fill=False), valid.tolist(), groups.tolist(), strict=True)
        return [
            {**{name: own(value) for name, value in sample.items()}, VALID: is_valid, GROUP_ID: group, **crop}
            for sample, is_valid, group in facts
        ]


def _groups(task: Task) -> np.ndarray:
    steps, groups = task.steps, task.column("group")
    if steps[0].sets is None:
        return groups
    # Sets may use the same ids, and a repeated group is a group of its own.
    sets, copies = np.concatenate([(step.sets, step.copies) for step in steps], axis=1)
    origins = bits(derive("mixture"), sets << 32 | copies)
    return (bits(0, origins ^ groups.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
