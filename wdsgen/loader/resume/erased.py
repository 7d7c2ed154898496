"""The tables that a saved run may have had, if samples have been erased from its version since.

An erased row keeps what a plan needs, so it can be put back in a table that is never read. But `where` cannot
be asked about it again, so the state's sketch must tell whether it was selected.
"""

from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.format.fragments import FragmentList
from wdsgen.loader.versions import at_version, described, without_removed
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sketch import choices_for
from wdsgen.read.lineage import lineage
from wdsgen.read.shared import SharedSplit, manifest_of, once
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError

_MOST_GUESSED = 10
"""Every choice among so many rows is tried against the state's hash."""


def as_described(table: Table, description: Mapping[str, Any]) -> Table:
    """The same split and `where` as a saved run had them, with the rows that have been erased since."""
    tables = possible_tables(table, description)
    first = next(tables)
    if "data" not in description or described(first)["data"] == description["data"]:
        return first
    if not description["data"].startswith(first.whole_fingerprint[:6]):
        return first
    whole = first.whole_fingerprint[:6]
    return next((one for one in tables if whole + one.fingerprint[:8] == description["data"]), first)


def possible_tables(
    table: Table, description: Mapping[str, Any], *, before_all: bool = False
) -> Iterator[Table]:
    """The table at the described version as it is now, and then as it may have been before each erasure.

    Args:
        before_all: The run is known to have begun before any erasure.
    """
    version, less = description["version"], description.get("less")
    table = once((table, "at", version), lambda: at_version(table, version))
    has_erasures = manifest_of(table.root).erasures > table.manifest.erasures
    if not (before_all and has_erasures):
        yield once((table, "less", less), lambda: without_removed(table, less)) if less else table
    if not has_erasures:
        return
    table, sketch = once((table, "reopened"), table.reopened), b64decode(description.get("sketch", ""))
    numbers = np.unique(table.shared.erased_rows()[:, 1]).tolist()
    later = [number for number in reversed(numbers) if number > table.manifest.erasures]
    for erasures in [0] if before_all else [max(numbers, default=0), *(number - 1 for number in later)]:
        whole = table.on(_before(table.shared, erasures))
        if less:
            whole = whole.without(_gone(whole, less, erasures), less)
        yield from _selections(table, whole, sketch) if table.select else [whole]


def erasure_note(table: Table) -> str:
    """What to add to the refusal of a state whose selection cannot be found again."""
    if not table.select or not manifest_of(table.root).erasures:
        return ""
    return (
        f" If `where` is the same, the samples that were erased from {table.root} are too many for the state "
        "to tell which of them it had selected: call set_epoch with the next epoch, and load no state."
    )


def _before(split: SharedSplit, erasures: int) -> SharedSplit:
    """The split as it was when the set had had so many erasures."""

    def make() -> SharedSplit:
        root, cache, own = split.root, split.cache, split.manifest.splits[split.name]
        lists = [
            FragmentList.of([one.recounted(root, cache, erasures) for one in listed.read(root, cache)], None)
            for listed in own.lists
        ]
        splits = split.manifest.splits | {split.name: replace(own, lists=lists)}
        return SharedSplit(root, replace(split.manifest, splits=splits), split.name, cache, split.newest)

    return once((split, "before", erasures), make)


def _gone(table: Table, version: int, erasures: int) -> Ranges:
    if table.name not in manifest_of(table.root, version).splits:
        return Ranges.below(table.split.rows)
    return once(
        (table.shared, version),
        lambda: lineage(table, table.on(_before(table.whole(version).shared, erasures))).gone,
    )


def _selections(now: Table, whole: Table, sketch: bytes) -> Iterator[Table]:
    """`whole` with the rows that `now` selects, and with each possible choice of the erased ones."""
    rows = whole.selected_rows()
    is_erased = np.isin(rows, now.shared.erased_rows()[:, 0])
    is_kept = np.isin(rows, now.selected_rows())

    def choices() -> Iterator[np.ndarray | bool]:
        if not sketch or is_erased.sum() > 8 * len(sketch):
            yield from _guesses(whole, rows[is_erased])
        yield from choices_for(sketch, rows[is_kept & ~is_erased], rows[is_erased], _MOST_GUESSED)

    for choice in choices():
        is_kept[is_erased] = choice
        if is_kept.all():  # a `where` that passes every sample has the hash of a table without one
            yield whole
        if is_kept.any():
            yield whole.narrowed(is_kept)


def _guesses(whole: Table, erased: np.ndarray) -> Iterator[np.ndarray | bool]:
    """All of them or none, and what `where` makes of them now, which is right if it asks only for shapes."""
    yield from (True, False)
    guess = None
    with suppress(WdsgenError):
        guess = np.isin(erased, whole.at(whole.manifest.version).selected_rows())
    if guess is not None:
        yield guess
