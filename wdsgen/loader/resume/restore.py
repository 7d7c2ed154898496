"""From a saved state to the rest of its epoch, under a Loader's own settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, product
from typing import Any, NamedTuple

from wdsgen.loader.course import Course
from wdsgen.loader.resume.erased import erasure_note, possible_tables
from wdsgen.loader.resume.replay import Replay
from wdsgen.loader.resume.sets import SavedSets
from wdsgen.loader.schedule.items import Items
from wdsgen.loader.schedule.segments import Record, Segment, quotas_for, rest_of
from wdsgen.loader.state import SORTED_BLOCKS, from_first_release, require_same, segments_in, versions_in
from wdsgen.loader.versions import described, without_erased, without_removed
from wdsgen.plan.hashing import derive
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError


class Opened(NamedTuple):
    """A Loader's sets as the user gave them."""

    tables: Sequence[Table]
    is_pinned: Sequence[bool]
    """Whether the user named each one's version."""


def restore(
    course: Course, opened: Opened, newest: Sequence[int], state: dict[str, Any]
) -> tuple[Course, int]:
    """The course that goes on from a state, and the step of the state's epoch at which it does.

    Args:
        newest: Each set's newest version. What it no longer has stays out.
    """
    require_same(state, {"seed": course.order.seed, "shuffle": course.order.shuffle})
    saved_sets = SavedSets(opened.tables)
    described_state = {"sets": None, "counts": None} | state
    if "sets" not in state:
        described_state |= _sets_of_a_plain_state(course, saved_sets, len(opened.tables), state)
    records = segments_in(described_state)
    found = saved_sets.match(records[-1]["sets"], is_needed=True)
    if not any(found):
        require_same(state, {"data": course.schedule.identity()["data"]})
        raise WdsgenError("The state was saved with another order of batches: it has none of these sets.")

    tables, keeps_sets = (
        list(opened.tables),
        [match and match[0] for match in found] == [*range(len(opened.tables))],
    )
    for number, saved in filter(None, found):
        if not opened.is_pinned[number]:
            tables[number] = without_removed(saved, newest[number])
        elif saved.manifest.version == tables[number].manifest.version:
            tables[number] = without_erased(saved, newest[number])
        else:
            keeps_sets = False
    course = course.on(tables, sorts_blocks=state["plan_version"] == SORTED_BLOCKS)
    if "small_blocks" not in state and "small_blocks" in course.schedule.identity():
        clumped = course.on(tables, small_blocks=False)
        course = clumped if _is_unchanged(clumped, state) else course
    if (
        state["plan_version"] == SORTED_BLOCKS
        and isinstance(state.get("version", []), list)
        and course.order.mixture
    ):
        state = from_first_release(state, course.schedule.identity(), len(course.schedule))

    replay = Replay(saved_sets, course.program, course.sets, course.schedule.terms, state["epoch"])
    if _is_unchanged(course, state):
        return _unchanged(course, state, records, replay), state["step"]
    _require_same_kind(course, state)
    return _changed(course, state, [one for one in records if one["steps"]], replay, keeps_sets)


def _is_unchanged(course: Course, state: Mapping[str, Any]) -> bool:
    schedule = course.schedule
    is_same_mixture = state.get("mixture", schedule.terms.mixture) == schedule.terms.mixture
    return (
        is_same_mixture
        and all(state.get(name) == value for name, value in schedule.identity().items())
        and (state.get("small_blocks") == schedule.identity().get("small_blocks"))
    )


def _require_same_kind(course: Course, state: Mapping[str, Any]) -> None:
    """Only the size of the batches may differ."""
    batching = course.program.batching
    if not batching.is_like(str(state.get("batching"))):
        require_same(state, {"batching": batching.identity()})
    if not state["step"] and "segments" not in state:
        return
    if state["plan_version"] not in (1, 2):
        require_same(state, {"plan_version": course.schedule.identity()["plan_version"]})


def _unchanged(course: Course, state: Mapping[str, Any], records: Sequence[Record], replay: Replay) -> Course:
    epoch, step = state["epoch"], state["step"]
    course = course.counting_from(state.get("total_steps"), epoch, step)
    if "segments" not in state:
        return course
    *earlier, last = records
    for record in earlier:
        replay.add(record)
    terms = replace(course.schedule.terms, counts=last["counts"], mixture=last["mixture"])
    if earlier:
        segment = rest_of(course.schedule, terms, replay.progress, last["quotas"], epoch, len(earlier))
    else:
        segment = Segment(course.schedule.with_terms(terms), None)
    return course.resumed(epoch, segment, step - last["steps"], state["length"], earlier)


def _changed(
    course: Course, state: Mapping[str, Any], records: Sequence[Record], replay: Replay, keeps_sets: bool
) -> tuple[Course, int]:
    """The rest of the epoch becomes its last steps, so that it keeps the length that all epochs have."""
    epoch, length = state["epoch"], len(course.schedule)
    for record in records:
        replay.add(record)
    total = state.get("total_steps", epoch * replay.first_length + state["step"] if records else None)
    if not records:
        return course.counting_from(total, epoch, 0), 0
    is_over = state["step"] == state["length"] if "length" in state else replay.is_finished
    mixture, terms = course.terms_at(total or 0)
    progress, last = replay.progress, records[-1]
    keeps_plan = keeps_sets and last["mixture"] in (terms.mixture, _AS_GIVEN)
    keeps_plan = keeps_plan and _versions(last["sets"]) == _versions(map(described, course.tables))
    quotas = None if keeps_plan else quotas_for(mixture, terms, progress, replay.others)
    segment = rest_of(course.schedule, terms, progress, quotas, epoch, len(records))
    left = 0 if is_over else len(segment.schedule)
    start = max(length - left, 0)
    course = course.counting_from(total, epoch, start)
    if not left:
        return course, length
    records = [one | {"mixture": terms.mixture} if one["mixture"] == _AS_GIVEN else one for one in records]
    return course.resumed(
        epoch, segment, start, length if course.has_schedule else start + left, records
    ), start


_MOST_TRIED = 4096
_AS_GIVEN = "as given"
"""In place of the "mixture" of a state from wdsgen 0.2, whose counts show that it is the Loader's."""


def _versions(sets: Any) -> list[int]:
    return [one["version"] for one in sets]


def _before_erasures(saved: Sequence[Table | WdsgenError]) -> Iterator[Sequence[Table]]:
    """What these sets may have been. A mixture's state that only has a hash is older than any erasure."""
    tables = [one for one in saved if isinstance(one, Table)]
    if len(tables) < len(saved):
        return
    choices = [
        possible_tables(one, {"version": one.manifest.version}, before_all=len(tables) > 1) for one in tables
    ]
    if len(choices) == 1:
        yield from ([one] for one in islice(choices[0], 1, None))
    else:
        yield from islice(product(*choices), _MOST_TRIED)


def _sets_of_a_plain_state(
    course: Course, saved_sets: SavedSets, count: int, state: Mapping[str, Any]
) -> dict[str, Any]:
    """The "sets" and "counts" of a state that has only a hash of them, as that of a single set has."""
    mixture = course.order.mixture
    versions = versions_in(state, count if mixture else 1)
    is_single = not isinstance(state.get("version", versions if mixture else 0), list)
    choices = [[number] for number in range(count)] if is_single else [[*range(count)]]
    fault: WdsgenError | None = None
    for numbers in (one for one in choices if len(one) == len(versions)):
        saved = [
            saved_sets.at(number, {"version": version})
            for number, version in zip(numbers, versions, strict=True)
        ]
        fault = fault or next((one for one in saved if isinstance(one, WdsgenError)), None)
        # A copy of a set may have the same samples under another version number.
        current: list[Sequence[Table | WdsgenError]] = [saved, [saved_sets.opened[one] for one in numbers]]
        for tables in chain(current, _before_erasures(saved)):
            if all(isinstance(one, Table) for one in tables):
                sets: list[Items] = course.items_of(tables)  # type: ignore[arg-type]
                sizes = [one.size for one in sets]
                counts = mixture.counts(sizes) if mixture and not is_single else sizes
                if state.get("data") == f"{derive(*(one.table.fingerprint for one in sets), *counts):016x}":
                    kind = None if is_single else _AS_GIVEN
                    return {"sets": [described(one.table) for one in sets], "counts": counts, "mixture": kind}
    if fault:
        raise fault
    if note := next(filter(None, map(erasure_note, saved_sets.opened)), None):
        raise WdsgenError(
            f"The state was saved with other samples. Use the same sets, split and `where`.{note}"
        )
    require_same(state, {"data": course.schedule.identity()["data"]})
    raise WdsgenError("The state was saved with another order of batches: it has other sets.")
