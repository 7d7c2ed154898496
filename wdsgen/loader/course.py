"""A Loader's epochs, for one version of its sets, one list of stages and one world size."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from wdsgen.loader.mixture import Mixture
from wdsgen.loader.program import Program
from wdsgen.loader.schedule.base import Terms
from wdsgen.loader.schedule.items import Items, require_samples
from wdsgen.loader.schedule.kinds import schedule_for
from wdsgen.loader.schedule.segments import Epoch, Record, Segment
from wdsgen.loader.schedule.shapes import wanted_shapes
from wdsgen.loader.state import with_segments
from wdsgen.read.table import Table


class Order(NamedTuple):
    """The Loader's arguments that decide the order of its batches, apart from its sets and stages."""

    seed: int
    shuffle: bool | str
    mixture: Mixture | None
    rank: int | None
    world_size: int | None


class Course:
    """It never changes: each method that would change it returns another.

    Attributes:
        program: The stages, bound to the sets.
        sets: The samples of each set, sorted into buckets.
        schedule: The plan of a whole epoch. Under a schedule of weights, it has their mean.
    """

    _resumed: Epoch | None
    _latest: Epoch | None

    def __init__(self, tables: Sequence[Table], stages: Sequence[Any], order: Order, world_size: int) -> None:
        self.order, self.sets = order, list[Items]()
        self._open(tables, stages)
        self._terms = Terms(order.seed, order.shuffle, world_size, [], None)
        self._shift = 0
        """How many steps the run has taken, beyond those that its epoch and step would make."""
        self._plan()

    def on(self, tables: Sequence[Table], stages: Sequence[Any] | None = None, **terms: Any) -> Self:
        """The course on these sets, with these stages and `Terms`. It begins no epoch in its middle."""
        other = copy.copy(self)
        other._terms = replace(self._terms, **terms)
        is_same = [one.fingerprint for one in tables] == [one.fingerprint for one in self.tables]
        if stages is not None or not is_same or _versions(tables) != _versions(self.tables):
            other._open(tables, self.program.stages if stages is None else stages)
        if other._terms != self._terms or other.sets != self.sets:
            other._plan()
        elif stages is None:
            other._resumed = other._latest = None
        return other

    def items_of(self, tables: Sequence[Table], program: Program | None = None) -> list[Items]:
        """These sets' samples in the stages' buckets. Those that the course has are not sorted again."""
        program = program or self.program
        wanted = wanted_shapes(tables, program.batching, program.decoding, program.keys)
        known = {id(one.table): one for one in self.sets if one.wanted == wanted}
        in_order = not self.order.shuffle
        return [known.get(id(table)) or Items(table, program.batching, wanted, in_order) for table in tables]

    @property
    def has_schedule(self) -> bool:
        return bool(self.order.mixture and self.order.mixture.changes)

    def terms_at(self, total_steps: int) -> tuple[Mixture | None, Terms]:
        """The mixture that holds after so many steps of the run, and the terms of an epoch of it."""
        if not (self.order.mixture and self.has_schedule):
            return self.order.mixture, self.schedule.terms
        mixture = self.order.mixture.at(total_steps)
        counts = mixture.counts([one.size for one in self.sets])
        return mixture, replace(self.schedule.terms, counts=counts, mixture=mixture.identity())

    def total_steps(self, epoch: int, step: int) -> int:
        return epoch * len(self.schedule) + step + self._shift

    def counting_from(self, total_steps: int | None, epoch: int, step: int) -> Self:
        """The course on which this step of this epoch comes after so many steps of the run."""
        other = copy.copy(self)
        other._shift = 0 if total_steps is None else total_steps - epoch * len(self.schedule) - step
        other._latest = None
        return other

    def resumed(
        self, epoch: int, segment: Segment, start: int, length: int, earlier: Sequence[Record]
    ) -> Self:
        """The course on which this epoch goes on with `segment`, from the step `start`."""
        other = copy.copy(self)
        other._resumed = self._epoch(epoch, segment, start, length, earlier)
        return other

    def seeking(self, epoch: int, step: int) -> Self:
        """The course for going to any step. Outside the rest of a resumed epoch, epochs are whole again."""
        resumed = self._resumed
        if resumed is None or (resumed.number == epoch and step >= max(resumed.start, 1)):
            return self
        other = copy.copy(self)
        other._resumed = other._latest = None
        return other

    def length(self, epoch: int) -> int:
        return self._resumed.length if self._resumed and self._resumed.number == epoch else len(self.schedule)

    def epoch(self, number: int) -> Epoch:
        for known in (self._resumed, self._latest):
            if known and known.number == number:
                return known
        schedule = self.schedule
        if self.has_schedule:
            schedule = schedule.with_terms(self.terms_at(self.total_steps(number, 0))[1])
        return self._epoch(number, Segment(schedule, None), 0, len(self.schedule), ())

    def begin(self, number: int) -> Epoch:
        """The epoch that is delivered now. It is kept, so that a state need not plan its segments again."""
        self._latest = self.epoch(number)
        return self._latest

    def state(self, epoch: int, step: int) -> dict[str, Any]:
        record, versions, own = self.schedule.record(), _versions(self.tables), self.epoch(epoch)
        state = self.schedule.identity() | {"version": versions if self.order.mixture else versions[0]}
        state |= {"epoch": epoch, "step": step}
        if self.order.mixture:
            state |= {name: record[name] for name in ("sets", "mixture", "counts", "outline")}
            state["total_steps"] = self.total_steps(epoch, step)
        elif not own.is_plain or record["sets"][0].keys() > {"version", "data"}:
            state |= {name: record[name] for name in ("sets", "counts")}
        if own.is_plain:
            return with_segments(state, [])
        return with_segments(state | {"length": own.length}, own.records(step))

    def _open(self, tables: Sequence[Table], stages: Sequence[Any]) -> None:
        program = Program(stages, tables)
        self.sets = self.items_of(tables, program)
        self.tables, self.program = list(tables), program

    def _plan(self) -> None:
        mixture, sizes = self.order.mixture, [one.size for one in self.sets]
        require_samples(self.sets)
        counts = mixture.counts(sizes) if mixture else sizes
        terms = replace(self._terms, counts=counts, mixture=mixture.identity() if mixture else None)
        self.schedule = schedule_for(self.sets, self.program.batching, terms)
        self.schedule.check()
        access = self.schedule.access
        for table in self.tables:
            table.expect(access)
            table.shared.forget_columns()
        self._resumed = self._latest = None

    def _epoch(
        self, number: int, first: Segment, start: int, length: int, earlier: Sequence[Record]
    ) -> Epoch:
        mixture = self.order.mixture if self.has_schedule else None
        weights_at = partial(_weights_at, mixture, self.total_steps(number, 0)) if mixture else None
        return Epoch(number, first, start, length, earlier, weights_at)


def _weights_at(mixture: Mixture, first: int, step: int) -> tuple[Mixture, float]:
    """For a step of the epoch that starts after `first` steps of the run."""
    later = (change - first for change in mixture.changes if change > first + step)
    return mixture.at(first + step), next(later, float("inf"))


def _versions(tables: Sequence[Table]) -> list[int]:
    return [table.manifest.version for table in tables]
