"""Replacing erased samples and, with `on_error="skip"`, all that spoil a batch, and keeping count."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from wdsgen.format.versions import require_kept
from wdsgen.loader.prefetch.assembler import Assembler, Result
from wdsgen.loader.prefetch.task import Task
from wdsgen.loader.schedule.base import Skipped, Step
from wdsgen.loader.schedule.items import Items
from wdsgen.plan.hashing import derive, permuted
from wdsgen.read.fetched import Fetched
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import DeniedError, MissingError, StorageUnavailable, WdsgenError, warn
from wdsgen.runtime.threads import check_cancelled
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey

_TRIES = 64
"""How many samples of a bucket are tried in the search for a readable stand-in."""
_ALL_ERASED = "A batch has only erased samples, and no other was found to pad it with. Make a new Loader."
_FIRST_REPEAT = 1 << 40
"""Replacements are numbered from here, above every number that the plan gives to padding."""


class _Fault(NamedTuple):
    key: str
    error: str


_ERASED = _Fault("", "")
"""An erased sample is no loss."""


class Replacer:
    """Replaces the samples that cannot be read with padding. It is safe for threads.

    It lasts for one epoch, so that a lost shard is tried again in the next epoch.

    Args:
        skips_errors: If false, it replaces only the samples that have been erased.
    """

    def __init__(
        self, sets: Sequence[Items], assembler: Assembler, batching: Batching, skips_errors: bool
    ) -> None:
        self._skips_errors = skips_errors
        self._splits = list(dict.fromkeys(items.table.shared for items in sets))
        self._sets, self._reader, self._batching = sets, assembler.without_stages(), batching
        self._lost_shards: dict[tuple[int, int], str] = {}

    def has_erased(self, steps: Sequence[Step]) -> bool:
        """Whether the steps have a sample that is known to be erased."""
        if not any(len(split.erased.rows) for split in self._splits):
            return False
        return any(self._is_erased(step).any() for step in steps)

    def _is_erased(self, step: Step) -> np.ndarray:
        sets = np.zeros(len(step.rows), np.int64) if step.sets is None else step.sets
        found = np.zeros(len(sets), bool)
        for number in np.unique(sets).tolist():
            found[sets == number] = self._sets[number].table.shared.erased.has(step.rows[sets == number])
        return found

    def completed(
        self, task: Task, result: Result, run: Callable[[Task], Result]
    ) -> tuple[list[Step], Result]:
        """Go on with a task from the step at which it failed. Returns its steps as they were made."""
        steps, (batches, error) = list(task.steps), result
        if isinstance(error, StorageUnavailable):
            return steps, result
        if error and not self._skips_errors:
            self._look_for_erasures()
            if not self.has_erased(steps[len(batches) :][:1]):
                return steps, result
        for i in range(len(batches), len(steps)):
            steps[i], (made, error) = self._made(task.only([i]), run)
            if error:
                break
            batches += made
        return steps, Result(batches, error)

    def _made(self, task: Task, run: Callable[[Task], Result]) -> tuple[Step, Result]:
        """A task's one step and its batch, with replacements if it needs any."""
        [step] = task.steps
        result = None if self.has_erased([step]) else run(task)
        while result is None or (result.error and not isinstance(result.error, StorageUnavailable)):
            if result:
                self._look_for_erasures()
            known = [split.erased.count for split in self._splits]
            if not (replaced := self._replaced(step, task.fetched)):
                return step, result or Result([], WdsgenError(_ALL_ERASED))
            result = run(self._reader.locate([replaced])._replace(fetched=task.fetched))
            if result.error:
                self._look_for_erasures()
            if not result.error or known == [split.erased.count for split in self._splits]:
                return replaced, result
        return step, result

    def _look_for_erasures(self) -> None:
        for split in self._splits:
            split.renew()
            split.clear_cache()

    def _replaced(self, step: Step, fetched: Sequence[Fetched]) -> Step | None:
        """The step with padding in place of what cannot be read. None if no single sample is at fault."""
        faults = [self._fault(step.take([place]), fetched) for place in range(len(step.rows))]
        is_lost = np.array([fault is not None for fault in faults])
        if not is_lost.any():
            return None
        is_erased = np.array([fault is _ERASED for fault in faults])
        # A group is valid as a whole or not at all: half of a preference pair is no pair. An erasure takes
        # both halves itself, and leaves the rest of any other group in the set.
        items = step.items if self._batching.takes_whole_groups else np.arange(len(faults))
        _, firsts, owners = np.unique(items, return_index=True, return_inverse=True)
        is_skipped = (np.isin(items, items[is_lost & ~is_erased]) | is_erased) & (step.repeats < 0)
        skipped = []
        for place in np.flatnonzero(is_skipped & ~is_erased).tolist():
            fault = faults[place]
            if fault is None:
                [other, *_] = filter(
                    None, (faults[i] for i in np.flatnonzero((items == items[place]) & ~is_erased))
                )
                fault = _Fault(self._key(step.take([place])), f"Its group has lost {other.key!r}.")
            skipped.append(Skipped(fault.key, step.epoch, step.number, fault.error))
        own = _FIRST_REPEAT + step.rows[firsts][owners].astype(np.int64)
        repeats = np.where(is_skipped, own, step.repeats)
        step = step._replace(repeats=repeats, skipped=tuple(skipped))

        sound = np.flatnonzero(~is_lost)
        if self._batching.patch and len(sound):  # a replacement could pass the budget, and a pack needs none
            return step.take(sound)
        if donors := step.take(sound) if len(sound) else self._stand_in(step):
            return _filled(step.take([0]) if self._batching.patch else step, is_lost, donors)
        return None

    def _stand_in(self, step: Step) -> Step | None:
        """A readable sample from the step's bucket or, if none is found there, from any bucket."""
        others = dict.fromkeys(key for items in self._sets for key in items.buckets if key != step.bucket_key)
        candidates = chain.from_iterable(self._candidates(step, key) for key in (step.bucket_key, *others))
        return next((one for one in islice(candidates, 16 * _TRIES) if not self._fault(one, ())), None)

    def _candidates(self, step: Step, key: BucketKey) -> Iterator[Step]:
        first = step.take([0])._replace(bucket_key=step.bucket_key if self._batching.patch else key)
        for number, items in enumerate(self._sets):
            if (own := items.buckets.get(key)) is not None:
                places = permuted(derive(step.key, "stand-in"), len(own), np.arange(min(len(own), _TRIES)))
                sets = None if step.sets is None else np.array([number])
                yield from (first._replace(rows=row, sets=sets) for row in items.rows(own[places])[:, None])

    def _fault(self, sample: Step, fetched: Sequence[Fetched]) -> _Fault | None:
        """Why a step of one sample cannot be made, or None if it can."""
        check_cancelled()
        if self.has_erased([sample]):
            return _ERASED
        if not self._skips_errors:
            return None
        shards: set[tuple[int, int]] = set()
        error: WdsgenError | None
        try:
            task = self._reader.locate([sample])._replace(fetched=fetched)
            shards = {
                (part.set, shard) for part in task.parts for shard in part.located.extents()[:, 0].tolist()
            }
            if known := next(filter(None, map(self._lost_shards.get, shards)), None):
                return _Fault(_key_of(task), known)
            error = self._reader(task).error
        except WdsgenError as failure:
            error = failure
        if error is None:
            return None
        if isinstance(error, StorageUnavailable):
            raise error
        if self.has_erased([sample]):  # as the failed read has found out
            return _ERASED
        table = self._items(sample).table
        require_kept(table.root, table.manifest)  # raises if the whole version has been deleted
        if isinstance(error, MissingError | DeniedError) and len(shards) == 1:
            self._lost_shards[shards.pop()] = str(error)
        return _Fault(self._key(sample), str(error))

    def _key(self, sample: Step) -> str:
        try:
            return _key_of(self._reader.locate([sample]))
        except WdsgenError:  # the catalog has the keys too
            return self._items(sample).table.catalog.cell("key", int(sample.rows[0]))

    def _items(self, sample: Step) -> Items:
        return self._sets[0 if sample.sets is None else int(sample.sets[0])]


def _key_of(task: Task) -> str:
    return task.column("keys")[0].decode()


def _filled(step: Step, is_lost: np.ndarray, donors: Step) -> Step:
    """Put a donor's row in each lost sample's place. The place keeps its random draws."""
    lost = np.flatnonzero(is_lost[: len(step.rows)])
    step, donors = step.take(np.arange(len(step.rows))), donors.take(np.arange(len(lost)) % len(donors.rows))
    step.rows[lost] = donors.rows
    if step.sets is not None:
        step.sets[lost] = donors.sets
    return step._replace(bucket_key=donors.bucket_key)


class Losses:
    """The samples that a Loader has skipped, counted as their batches are delivered."""

    def __init__(self, share: float) -> None:
        self.listed: list[Skipped] = []
        self._share = share
        self._epoch = -1
        self._counts: dict[int, int] = {}
        """The skipped samples of each step of that epoch. A step that is delivered again is counted once."""
        self._count = 0

    def add(self, step: Step, samples: float) -> None:
        """`samples` is how many the rank has in an epoch."""
        if step.epoch != self._epoch:
            self._epoch, self._counts, self._count = step.epoch, {}, 0
        if step.number in self._counts:
            return
        count, last = self._count + len(step.skipped), step.skipped[-1]
        if count > self._share * samples:
            raise WdsgenError(
                f"This rank has lost {count:,} of its {samples:,.0f} samples in epoch {step.epoch}, which is "
                f"more than max_errors={self._share:g} allows. The last was {last.key!r}: {last.error} "
                "Restore the data, or raise max_errors."
            )
        # Warn at the first loss, and then at each power of ten.
        if not self._count or len(str(count)) > len(str(self._count)):
            warn(
                f"{counted(count, 'sample')} skipped so far in epoch {step.epoch}: see loader.skipped. "
                f"The last was {last.key!r}: {last.error}"
            )
        self._counts[step.number], self._count = len(step.skipped), count
        self.listed += step.skipped
