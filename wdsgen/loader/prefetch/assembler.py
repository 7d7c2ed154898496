"""From steps to batches of arrays: the work that is done ahead, on a thread or in a worker process."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.loader.prefetch.task import Task, first_views, locate
from wdsgen.loader.schedule.base import Step
from wdsgen.plan.hashing import bits, derive
from wdsgen.plan.slices import padding_group
from wdsgen.read.choices import Choices
from wdsgen.read.collate import Collator, RawSamples, to_tensors
from wdsgen.read.table import Table
from wdsgen.runtime.errors import StorageError, StorageUnavailable, WdsgenError
from wdsgen.runtime.threads import check_cancelled
from wdsgen.stages.base import BatchStage, Context
from wdsgen.stages.decode.stage import decode
from wdsgen.stages.samples import FACTS, RawSample, SampleFacts


class Result(NamedTuple):
    batches: list[Any]
    error: WdsgenError | None = None
    """Why the next step has no batch."""


Assemble = Callable[[Task, Allocate], Result]


def stamped(batch: dict[str, Any], step: Step) -> dict[str, Any]:
    """Add to a batch its epoch, its step and, in a mixture, the set of each sample."""
    if step.sets is not None:
        batch["dataset"] = step.sets
    batch["__epoch__"], batch["__step__"] = step.epoch, step.number
    return batch


class Assembler:
    """Reads a task's samples and makes its batches. Safe for threads, and can be pickled.

    Args:
        decoder: The `decode` stage. If it is None, a batch is a list of raw samples.
        stages: The stages to apply after the decoder.
        scores: The scores to take from the index.
        choosers: The stages that draw among stored variants.
        patch: If the batches are packs, the side of a token.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        decoder: decode | None,
        stages: Sequence[BatchStage],
        scores: Sequence[str],
        choosers: Sequence[BatchStage],
        patch: int | None,
    ) -> None:
        self.tables, self._decoder, self._stages, self._scores = tables, decoder, stages, scores
        self._choosers, self._patch = choosers, patch
        self.first_views = first_views(tables)
        # Classes come from the index, since parsing a class takes longer than reading a small sample.
        names = {key: name for table in reversed(tables) for key, name in table.schema.member_names.items()}
        self._keys = decoder.options.stored_keys(names.values()) if decoder else None
        self._has_classes = decoder is not None and decoder.options.wants("cls") and "cls" in names
        if self._has_classes:
            del names["cls"]
        self._names = list(names.values())

    def without_stages(self) -> "Assembler":
        """An assembler that reads and decodes the same bytes, and applies no further stage."""
        other = copy.copy(self)
        other._stages = ()
        return other

    def locate(self, steps: Sequence[Step]) -> Task:
        by_page = bool(self._decoder and self._decoder.options.frames)
        return locate(self.tables, self.first_views, steps, self._keys, self._choices(steps), by_page)

    def _choices(self, steps: Sequence[Step]) -> Choices:
        contexts, choices = [step.context for step in steps], Choices()
        if any(stage.draws_by_group for stage in self._choosers):
            contexts = _contexts(locate(self.tables, self.first_views, steps, (), Choices()))
        for stage in self._choosers:
            choices = stage.choices(contexts, choices)
        return choices

    def __call__(self, task: Task, allocate: Allocate = np.empty) -> Result:
        result = self._until_fault(task, allocate)
        if result.error and not isinstance(result.error, StorageUnavailable) and self._renew():
            # The other rows of a stacked record have a new checksum once one is erased.
            return self._until_fault(Task(task.steps), allocate)
        return result

    def _renew(self) -> bool:
        """Whether samples have been erased from any set since it was opened."""
        renewed = [shared.renew() for shared in {table.shared for table in self.tables}]
        return any(renewed)

    def _until_fault(self, task: Task, allocate: Allocate) -> Result:
        try:
            if not task.parts:
                task = self.locate(task.steps)._replace(fetched=task.fetched)
            return Result(self._batches(task, allocate))
        except WdsgenError as error:
            is_final = not task.parts or (isinstance(error, StorageError) and task.fetched)
            if len(task.steps) == 1 or is_final:
                return Result([], error)
        # One at a time, so that every batch before the fault is delivered.
        batches: list[Any] = []
        for i in range(len(task.steps)):
            result = self._until_fault(task.only([i]), allocate)
            batches += result.batches
            if result.error:
                break
        return Result(batches, result.error)

    def _batches(self, task: Task, allocate: Allocate) -> list[Any]:
        # Steps of one shape are read as one batch and then cut apart, since neighbours on disk go to
        # neighbouring steps, and can be read with one call.
        longest_texts = np.maximum.reduceat(task.column("text_lengths"), task.edges[:-1]).tolist()
        alike: dict[Any, list[int]] = {}
        for i, step in enumerate(task.steps):
            shape = i if self._patch else step.bucket_key  # a pack cannot be cut, so it is read alone
            alike.setdefault((shape, longest_texts[i]), []).append(i)
        batches: dict[int, Any] = {}
        for (_, length), chosen in alike.items():
            check_cancelled()
            batches.update(zip(chosen, self._alike(task.only(chosen), length, allocate), strict=True))
        return [batches[i] for i in range(len(task.steps))]

    def _alike(self, task: Task, length: int, allocate: Allocate) -> list[Any]:
        """The batches of steps that have one bucket, and whose longest text has `length` tokens."""
        steps = task.steps
        spans = [slice(*pair) for pair in pairwise(task.edges)]
        valid, groups = np.concatenate([step.repeats for step in steps]) < 0, _groups(task)
        keys = list(map(bytes.decode, task.column("keys").tolist()))
        if self._decoder is None:
            samples = self._raw(task, keys, valid, groups)
            return [samples[span] for span in spans]

        contexts = [
            Context(step.key, step.slots, True, allocate, step.epoch_key, groups[span])
            for step, span in zip(steps, spans, strict=True)
        ]
        options = self._decoder.options_for(steps[0].bucket_key.crop, self._patch)
        collator = Collator(options, self._names, keys, length, self._decoder.views(contexts), allocate)
        self._gather(task, collator)
        whole = collator.finish()
        if self._has_classes:
            whole["cls"] = task.column("classes").copy()
        if self._scores:
            whole[FACTS] = [SampleFacts(scores=scores) for scores in self._scores_of(task)]
        whole = self._decoder.finish_batch(whole, keys, valid, groups, contexts[0])

        batches = []
        for step, span, context in zip(steps, spans, contexts, strict=True):
            batch = stamped(whole if self._patch else {key: whole[key][span] for key in whole}, step)
            for stage in self._stages:
                batch = stage.transform(batch, context)
            batches.append(batch)
        return batches

    def _gather(self, task: Task, sink: Collator | RawSamples) -> None:
        for number, places, located in task.parts:
            self.tables[number].reader.gather(located, sink, places, task.fetched_of(number))

    def _raw(self, task: Task, keys: list[str], valid: np.ndarray, groups: np.ndarray) -> list[RawSample]:
        """The undecoded samples, each with the facts that a later `decode` needs."""
        sink = RawSamples(keys)
        self._gather(task, sink)
        crop, patch = task.steps[0].bucket_key.crop or (), self._patch or 0
        scores = self._scores_of(task) if self._scores else [{} for _ in keys]
        flips = self._choices(task.steps).flips
        mirrored = [False] * len(keys) if flips is None else flips.tolist()
        columns = zip(sink.samples, scores, groups.tolist(), valid.tolist(), mirrored, strict=True)
        for sample, found, group, is_valid, is_mirrored in columns:
            sample[FACTS] = SampleFacts(
                scores=found, batch_group=group, valid=is_valid, crop=crop, patch=patch, mirrored=is_mirrored
            )
        return sink.samples

    def _scores_of(self, task: Task) -> list[dict[str, float]]:
        rows = np.concatenate([step.rows for step in task.steps])
        scores: dict[int, dict[str, float]] = {}
        for number, places, _ in task.parts:
            scores.update(
                zip(
                    places.tolist(), self.tables[number].index.scores(self._scores, rows[places]), strict=True
                )
            )
        return [scores[place] for place in range(len(rows))]


@dataclass(frozen=True)
class Mapped:
    """Turns the batches of `assemble` into tensors, and applies the stages that work on tensors."""

    assemble: Assemble
    stages: Sequence[BatchStage]

    def __call__(self, task: Task, allocate: Allocate) -> Result:
        arrays, error = self.assemble(task, allocate)
        batches = []
        for step, batch in zip(task.steps, map(to_tensors, arrays), strict=False):
            for stage in self.stages:
                batch = stage.apply_to_tensors(batch, step.context)
            batches.append(batch)
        return Result(batches, error)


def _contexts(task: Task) -> list[Context]:
    groups = np.split(_groups(task), task.edges[1:-1])
    return [step.context._replace(groups=part) for step, part in zip(task.steps, groups, strict=True)]


def _groups(task: Task) -> np.ndarray:
    """Each sample's value in `batch["group"]`."""
    steps, groups = task.steps, task.column("groups")
    if steps[0].sets is not None:
        # Sets may use the same ids, and each pass through a set counts as new groups.
        sets, copies = np.concatenate([(step.sets, step.copies) for step in steps], axis=1)
        origins = bits(derive("mixture"), sets << 32 | copies)
        groups = (bits(0, origins ^ groups.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
    repeats = np.concatenate([step.repeats for step in steps])
    return np.where(repeats < 0, groups, padding_group(repeats))
