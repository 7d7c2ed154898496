"""The page's changes. Each is one version that `edit`, `remove` or `revert` makes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from wdsgen.browser import words
from wdsgen.browser.cards import all_captions, captions_in, tiles
from wdsgen.browser.opened import BrowsedSet
from wdsgen.browser.samples import Samples
from wdsgen.codecs.caption_lists import CAPTIONS
from wdsgen.editing.add.values import REPEATS, check_repeats
from wdsgen.editing.edit import edit_rows, with_companions
from wdsgen.editing.matching import Matches
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.remove import remove_rows
from wdsgen.editing.revert import revert_opened
from wdsgen.format.paths import check_split_name
from wdsgen.format.producers import SPLIT
from wdsgen.jobs.report import Report
from wdsgen.plan.ranges import Ranges
from wdsgen.read.lineage import lineage
from wdsgen.read.table import Table
from wdsgen.runtime.errors import ConflictError

_EXAMPLES = 20
_TRIES = 5


class CaptionConflict(ConflictError):
    """The sample's captions are not those that the typed text started from."""

    def __init__(self, captions: list[str]) -> None:
        super().__init__("Another tab or command has changed this caption.")
        self.captions = captions


class Made(NamedTuple):
    before: int
    """The version that the change started from."""
    version: int


def save_captions(
    browsed: BrowsedSet, split: str, key: str, likely: int | None, earlier: list[str], typed: list[str]
) -> tuple[Made, list[str]]:
    """Replace a sample's captions, if they are still the `earlier` ones. Gives the keys that it changed.

    The samples of its group that have the same captions get them too, since a group shares its prompt.
    """
    typed = list(dict.fromkeys(text for text in typed if text.strip())) or [""]

    def save() -> tuple[Made, list[str]]:
        opened = browsed.open_for_change()
        base = opened.manifest.version
        samples = browsed.samples(split, base)
        number = samples.find(key, likely)
        group = np.flatnonzero(samples.with_groups(np.arange(len(samples)) == number)).tolist()
        members = samples.read(group, ["caption", "meta"])
        stored = {own: captions_in(samples, one) for own, one in zip(group, members, strict=True)}
        if stored[number] == typed:
            return Made(base, base), [key]
        if stored[number] != earlier:
            raise CaptionConflict(stored[number])
        numbers = [own for own in group if stored[own] == earlier]
        name, value = ("caption", typed[0]) if len(earlier) == len(typed) == 1 else (CAPTIONS, typed)
        report = _edit(opened, {split: samples.rows_of(numbers)}, {name: [value] * len(numbers)})
        return _made(opened, report), samples.keys_of(numbers)

    with browsed.changing:
        for _ in range(_TRIES - 1):
            try:
                return save()
            except CaptionConflict:
                raise
            except ConflictError:  # a change to other samples got in first
                continue
        return save()


def restore(browsed: BrowsedSet, version: int, base: int) -> Made:
    """Revert to a version, unless that would take back a change that the page has not shown."""
    with browsed.changing:
        opened = _opened_at(browsed, base)
        return _made(opened, revert_opened(opened, version))


@dataclass
class Action:
    """What to do with the selected samples."""

    kind: Literal["remove", "move", "repeats", "add_words", "remove_words", "replace_words"]
    split: str = ""
    repeats: float = 1
    text: str = ""
    replacement: str = ""
    match: words.Match = "words"
    at_start: bool = False


@dataclass
class Plan:
    """What an action would do to the newest version."""

    base: int
    changed: int = 0
    """How many samples, those that go `along` included."""
    along: int = 0
    """The samples that are not selected, and share a pair, a group or a picture with one that is."""
    unchanged: int = 0
    gone: int = 0
    """The selected samples that have left their split since they were listed."""
    examples: list[dict[str, Any]] = field(default_factory=list)


Selected = Mapping[Samples, np.ndarray]
"""The numbers of the selected samples, by the split and version in which they were listed."""


def preview(browsed: BrowsedSet, selected: Selected, action: Action) -> Plan:
    return _planned(browsed, browsed.open_for_change(), selected, action, is_preview=True)[0]


def apply(browsed: BrowsedSet, selected: Selected, action: Action, base: int) -> Made:
    """Do what `preview` showed for version `base`."""
    with browsed.changing:
        opened = _opened_at(browsed, base)
        plan, run = _planned(browsed, opened, selected, action, is_preview=False)
        return _made(opened, run()) if plan.changed else Made(base, base)


def _opened_at(browsed: BrowsedSet, base: int) -> OpenedSet:
    opened = browsed.open_for_change()
    if (newest := opened.manifest.version) != base:
        raise ConflictError(
            f"Another tab or command has made version {newest} meanwhile, so nothing was changed."
        )
    return opened


def _made(opened: OpenedSet, report: Report) -> Made:
    return Made(opened.draft.base.version, report.version or 0)


def _planned(
    browsed: BrowsedSet, opened: OpenedSet, selected: Selected, action: Action, is_preview: bool
) -> tuple[Plan, Callable[[], Report]]:
    """The plan, and what carries it out."""
    plan, chosen = Plan(opened.manifest.version), dict[Samples, np.ndarray]()
    for listed, numbers in selected.items():
        if listed.split in opened.manifest.splits:
            samples = browsed.samples(listed.split, plan.base)
            chosen[samples] = _carried(listed, numbers, samples.table)
    count = sum(int(is_chosen.sum()) for is_chosen in chosen.values())
    if action.kind in ("remove", "move", "repeats"):
        run = _plan_samples(opened, chosen, action, plan)
    else:
        run = _plan_words(opened, chosen, _rewrite_of(action), plan, is_preview)
    plan.gone = sum(map(len, selected.values())) - count
    plan.unchanged = count - (plan.changed - plan.along)
    return plan, run


def _plan_samples(
    opened: OpenedSet, chosen: Mapping[Samples, np.ndarray], action: Action, plan: Plan
) -> Callable[[], Report]:
    if action.kind == "move":
        target = check_split_name(action.split)
        chosen = {samples: is_chosen for samples, is_chosen in chosen.items() if samples.split != target}
    elif action.kind == "repeats":
        repeats = check_repeats(action.repeats)
        selected = chosen
        chosen = {one: one.with_groups(own) & (one.repeats() != repeats) for one, own in selected.items()}
        plan.along = sum(int((chosen[one] & ~own).sum()) for one, own in selected.items())
    tables = {samples.split: samples.table for samples in chosen}
    rows = {samples.split: samples.table.selected_rows()[is_chosen] for samples, is_chosen in chosen.items()}
    plan.changed = count = sum(map(len, rows.values()))
    plan.examples = _examples(chosen)
    if action.kind == "repeats":
        return partial(_edit, opened, rows, {REPEATS: [repeats] * count})
    if action.kind == "move":
        plan.changed = sum(int(with_companions(tables[split], own).sum()) for split, own in rows.items())
        run = partial(_edit, opened, rows, {SPLIT: [target] * count})
    else:
        plan.changed = remove_rows(opened, tables, rows, dry_run=True).changes["removed"]
        run = partial(remove_rows, opened, tables, rows)
    plan.along = plan.changed - count
    return run


def _carried(listed: Samples, numbers: np.ndarray, table: Table) -> np.ndarray:
    """For each sample of a later version, whether it is one of those that had these numbers."""
    rows = Ranges.each(np.sort(listed.rows_of(numbers)))
    return lineage(listed.table, table).rows_of(rows).times(table.selected_rows()) > 0


def _examples(chosen: Mapping[Samples, np.ndarray]) -> list[dict[str, Any]]:
    first = (
        (samples, np.flatnonzero(is_chosen)[:_EXAMPLES].tolist()) for samples, is_chosen in chosen.items()
    )
    return [
        tile | {"split": samples.split}
        for samples, numbers in first
        if numbers
        for tile in tiles(samples, numbers)
    ][:_EXAMPLES]


def _rewrite_of(action: Action) -> words.Rewrite:
    if action.kind == "add_words":
        return words.adding(action.text, action.match, action.at_start)
    if action.kind == "remove_words":
        return words.removing(action.text, action.match)
    return words.replacing(action.text, action.match, action.replacement)


def _rewritten(
    chosen: Mapping[Samples, np.ndarray], rewrite: words.Rewrite
) -> Iterator[tuple[Samples, int, list[str], list[str]]]:
    """Each sample of which any caption changes: its number, and its captions before and after."""
    for samples, is_chosen in chosen.items():
        numbers, has_meta = np.flatnonzero(is_chosen), "meta" in samples.table.schema.fields
        for part in samples.texts("caption", is_chosen):
            own, numbers = numbers[: len(part)], numbers[len(part) :]
            members = samples.read(own, ["meta"]) if has_meta else [{}] * len(own)
            for number, caption, one in zip(own.tolist(), part.to_pylist(), members, strict=True):
                before = all_captions(caption, samples.decoded(one, "meta"))
                if (after := list(map(rewrite, before))) != before:
                    yield samples, number, before, after


def _plan_words(
    opened: OpenedSet,
    chosen: Mapping[Samples, np.ndarray],
    rewrite: words.Rewrite,
    plan: Plan,
    is_preview: bool,
) -> Callable[[], Report]:
    """A preview holds no caption but its examples."""
    numbers: dict[Samples, list[int]] = {samples: [] for samples in chosen}
    columns: dict[str, list[Any]] = {"caption": [], CAPTIONS: []}
    for samples, number, before, after in _rewritten(
        {one: one.with_groups(own) for one, own in chosen.items()}, rewrite
    ):
        plan.changed += 1
        plan.along += not chosen[samples][number]
        if len(plan.examples) < _EXAMPLES:
            plan.examples.append({"split": samples.split, "number": number, "before": before, "after": after})
        if not is_preview:
            numbers[samples].append(number)
            columns["caption"].append(after[0] if len(after) == 1 else None)
            columns[CAPTIONS].append(None if len(after) == 1 else list(filter(None, after)) or [""])
    rows = {samples.split: samples.rows_of(own) for samples, own in numbers.items()}
    return partial(
        _edit, opened, rows, {name: own for name, own in columns.items() if own.count(None) < len(own)}
    )


def _edit(opened: OpenedSet, rows: Mapping[str, np.ndarray], columns: Mapping[str, Any]) -> Report:
    """The columns have a value for each of the rows, split by split."""
    tables, first = opened.tables(), 0
    matches = dict.fromkeys(tables, Matches(np.arange(0), np.arange(0)))
    for split, own in rows.items():
        matches[split] = Matches(own, np.arange(first, first + len(own)))
        first += len(own)
    return edit_rows(opened, tables, matches, columns)
