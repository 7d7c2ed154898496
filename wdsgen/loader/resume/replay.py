"""Working out what a saved run has seen, by planning its segments again. No sample is read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from wdsgen.loader.program import Program
from wdsgen.loader.resume.sets import SavedSets
from wdsgen.loader.schedule.absent import unpacked, with_absent
from wdsgen.loader.schedule.base import Terms
from wdsgen.loader.schedule.items import Items
from wdsgen.loader.schedule.kinds import schedule_for
from wdsgen.loader.schedule.progress import Progress
from wdsgen.loader.schedule.segments import Record, Segment, owing
from wdsgen.loader.schedule.shapes import wanted_shapes
from wdsgen.loader.state import require_same
from wdsgen.plan.ranges import Ranges
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.buckets import bucket_order


class Replay:
    """Goes through the segments of one epoch.

    Args:
        current: The Loader's sets as it will read them.
        terms: The Loader's, of which the seed and the shuffle hold for every segment.

    Attributes:
        others: How many items the epoch has had of sets that the Loader lacks.
        first_length: How many steps the first segment was planned to have.
        is_finished: Whether the last segment was taken to its end.
    """

    def __init__(
        self, saved_sets: SavedSets, program: Program, current: Sequence[Items], terms: Terms, epoch: int
    ) -> None:
        self._saved_sets, self._program, self._terms, self._epoch = saved_sets, program, terms, epoch
        self._current = current
        self._progress: dict[int, Progress] = {}
        self._count = self.others = self.first_length = 0
        self.is_finished = False

    @property
    def progress(self) -> list[Progress]:
        """Of each of the Loader's sets."""
        return [self._progress_in(number, items) for number, items in enumerate(self._current)]

    def add(self, record: Record) -> None:
        found = self._saved_sets.match(record["sets"])
        if any(found):
            self._replay(record, found)
        self._count += 1

    def _replay(self, record: Record, found: Sequence[tuple[int, Table] | None]) -> None:
        terms, sets = Terms.of_record(record, self._terms), self._items_of(found)
        progress: list[Any] = [
            match and self._progress_in(match[0], own) for match, own in zip(found, sets, strict=True)
        ]
        progress = list(owing(progress, record["quotas"], terms, self._epoch, self._count))
        if not all(found):
            terms = self._add_absent(record, terms, progress)
        owed = [one.owed for one in progress] if self._count else None
        schedule = schedule_for(
            [one.items for one in progress], self._program.batching, terms, owed, self._count
        )
        if not 0 < record["steps"] <= len(schedule):
            raise WdsgenError(f"The saved epoch has {len(schedule):,} steps, and no step {record['steps']}.")
        require_same(record, schedule.settings())

        after = Segment(schedule, progress if self._count else None).after(self._epoch, record["steps"])
        self._progress |= {match[0]: one for match, one in zip(found, after, strict=True) if match}
        self.others += sum(one.seen_count for match, one in zip(found, after, strict=True) if not match)
        self.first_length = self.first_length or len(schedule)
        self.is_finished = record["steps"] == len(schedule)

    def _progress_in(self, number: int, items: Items) -> Progress:
        return self._progress[number].carried_to(items) if number in self._progress else Progress(items)

    def _items_of(self, found: Sequence[tuple[int, Table] | None]) -> list[Any]:
        """Each saved set's items, or None for a set that the Loader lacks."""
        program = self._program
        tables = [match[1] for match in found if match]
        wanted = wanted_shapes(tables, program.batching, program.decoding, program.keys)

        def items_of(number: int, table: Table) -> Items:
            known = [self._current[number], *(one.items for one in [self._progress.get(number)] if one)]
            same = (
                one for one in known if (one.table.fingerprint, one.wanted) == (table.fingerprint, wanted)
            )
            return next(same, None) or Items(table, program.batching, wanted, not self._terms.shuffle)

        return [match and items_of(*match) for match in found]

    def _add_absent(self, record: Record, terms: Terms, progress: list[Any]) -> Terms:
        """Put stand-ins in the places of the sets that the Loader lacks. Returns the terms for that."""
        if not record.get("outline"):
            raise WdsgenError(
                "The state has a set that this Loader lacks, and is too small to describe it. "
                "Keep that set in the mixture until the epoch ends, with a weight of 0."
            )
        present = [one and sorted(one.items.buckets, key=bucket_order) for one in progress]
        keys, absent = with_absent(unpacked(record["outline"]), present)
        for number, one in absent.items():
            owed = {key: Ranges.below(len(own)) for key, own in one.buckets.items()}
            progress[number] = Progress(cast(Items, one), owed=owed)
        return replace(terms, keys=keys)
