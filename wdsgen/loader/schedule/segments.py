"""An epoch as a list of segments. Each plans what the segments before it have left."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from wdsgen.loader.mixture import Mixture
from wdsgen.loader.schedule.base import Schedule, Step, Terms
from wdsgen.loader.schedule.progress import Progress
from wdsgen.plan.hashing import derive

Record = dict[str, Any]
"""A segment as a saved state has it: its plan's settings, and the "steps" that were taken under it."""


class Segment(NamedTuple):
    schedule: Schedule
    progress: Sequence[Progress] | None
    """Of each set, before the segment's first step. None if nothing comes before it."""
    quotas: list[int] | None = None
    """How many items it takes of each set. None if it takes what the segment before it had left."""

    def record(self, steps: int) -> Record:
        return self.schedule.record() | {"quotas": self.quotas, "steps": steps}

    def after(self, epoch: int, steps: int) -> list[Progress]:
        """Each set's progress after so many of its steps."""
        progress = self.progress or self.schedule.planned(epoch)
        return list(map(Progress.after, progress, self.schedule.used(epoch, steps)))


def rest_of(
    like: Schedule,
    terms: Terms,
    progress: Sequence[Progress],
    quotas: list[int] | None,
    epoch: int,
    number: int,
) -> Segment:
    """The epoch's segment `number`, on the sets and stages of `like`."""
    progress = owing(progress, quotas, terms, epoch, number)
    return Segment(like.of_rest(terms, [one.owed for one in progress], number), progress, quotas)


def owing(
    progress: Sequence[Any], quotas: list[int] | None, terms: Terms, epoch: int, number: int
) -> Sequence[Any]:
    """Each set's progress, with what a segment takes of it as owed. A None stays None."""
    if quotas is None:
        return progress
    key = derive(terms.seed, epoch, "quota", number) if terms.shuffle else None
    return [one and one.owing(quota, key) for one, quota in zip(progress, quotas, strict=True)]


def quotas_for(
    mixture: Mixture | None, terms: Terms, progress: Sequence[Progress], others: int = 0
) -> list[int]:
    """How much of each set completes an epoch. `others` have been seen of sets that are no longer there."""
    if mixture is None or not mixture.is_weighted:
        return [one.lacking(count) if count else 0 for one, count in zip(progress, terms.counts, strict=True)]
    seen = sum(one.seen_count for one in progress) + (others if mixture.has_fixed_length else 0)
    return mixture.shares(max(sum(terms.counts) - seen, 0), [one.items.size for one in progress])


class Epoch:
    """The steps of one epoch from `start` on. The segments before that are only records.

    Args:
        first: The segment that begins at `start`.
        earlier: The segments before it.
        weights_at: Under a schedule of weights, gives the mixture at a step of this epoch, and the next step
            at which it changes.

    Attributes:
        length: The number of the step after its last.
    """

    def __init__(
        self,
        number: int,
        first: Segment,
        start: int,
        length: int,
        earlier: Sequence[Record] = (),
        weights_at: Callable[[int], tuple[Mixture, float]] | None = None,
    ) -> None:
        self.number, self.start, self.length = number, start, length
        self._earlier, self._weights_at = list(earlier), weights_at
        self._segments = [(first, self._steps_from(first, start))]

    @property
    def is_plain(self) -> bool:
        """Whether its number and the Loader's settings say all about it."""
        return not (self._earlier or self._weights_at)

    def steps(self, rank: int, start: int) -> Iterator[Step]:
        for segment, own in self._each():
            if own.stop > start:
                steps = segment.schedule.steps(rank, self.number, max(start - own.start, 0), own.start)
                yield from (
                    step for _, step in zip(range(max(start, own.start), own.stop), steps, strict=False)
                )

    def records(self, step: int) -> list[Record]:
        """The segments up to this step."""
        records = list(self._earlier)
        for segment, own in self._each():
            records.append(segment.record(min(step, own.stop) - own.start))
            if own.stop >= step:
                break
        return records

    def _each(self) -> Iterator[tuple[Segment, range]]:
        number = 0
        while True:
            segments = self._segments
            if number == len(segments):  # the list is replaced whole, as the prefetching thread reads it too
                self._segments = segments = [*segments, self._following(*segments[-1], number)]
            yield segments[number]
            if segments[number][1].stop >= self.length:
                return
            number += 1

    def _steps_from(self, segment: Segment, start: int) -> range:
        change = self._weights_at(start)[1] if self._weights_at else self.length
        return range(start, int(min(start + len(segment.schedule), change, self.length)))

    def _following(self, last: Segment, steps: range, number: int) -> tuple[Segment, range]:
        """The next weights' segment. Where a plan ends before the epoch does, another makes up the steps."""
        assert self._weights_at, "only a schedule of weights adds segments to an epoch"
        mixture, _ = self._weights_at(steps.stop)
        progress = last.after(self.number, len(steps))
        sizes = [one.items.size for one in progress]
        terms = replace(last.schedule.terms, counts=mixture.counts(sizes), mixture=mixture.identity())
        per_step = max(sum(terms.counts) // self.length, 1)
        count = sum(quotas_for(mixture, terms, progress)) or per_step * (self.length - steps.stop)
        number += len(self._earlier)
        while True:
            segment = rest_of(
                last.schedule, terms, progress, mixture.shares(count, sizes), self.number, number
            )
            if len(segment.schedule):
                return segment, self._steps_from(segment, steps.stop)
            count *= 2
