"""`edit`: a person's values for single samples."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.conversion.bases import Earlier
from wdsgen.conversion.hashes import SUBJECT
from wdsgen.conversion.identity import name_in, plain_hash
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.workspace import Workspace
from wdsgen.conversion.writing import Conversion
from wdsgen.editing.add.addition import Addition, placement_of
from wdsgen.editing.add.cutting import table_jobs
from wdsgen.editing.add.worker import GivenValues
from wdsgen.editing.matching import Matches, by_fragment, match
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import EDIT
from wdsgen.editing.rewriting import set_source, unlimited
from wdsgen.format.catalog import Catalog
from wdsgen.format.change import Change, SplitChange, deleting_moved
from wdsgen.format.fragments import Fragment
from wdsgen.format.paths import WORK, check_split_name, private_folder
from wdsgen.format.producers import BY, GIVEN, HAND, SPLIT
from wdsgen.jobs.report import Report
from wdsgen.read.schema import Schema
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import takes
from wdsgen.sources.sets.union import can_stay_stacked
from wdsgen.storage.location import Options, Url
from wdsgen.write.index_writer import write_columns


@takes(EDIT)
def edit(
    url: Url, values: Mapping[str, Mapping[str, Any]], *, storage_options: Options = None, **options: Any
) -> Report:
    """Make a version in which some samples have other values. It writes only the new bytes.

    >>> edit("set", {"KEY": {"caption": "a cat", "split": "val", "repeats": 3}})

    Such a value stands until a person or the source changes that same field. What was computed from the
    earlier value is pending, until `update`.

    Args:
        values: By each sample's key, its new values by name: any field or score, "captions" for a list of
            them, "repeats" or "split". A sample takes its group, and its picture's other captions, along
            to another split.
    """
    if not isinstance(values, Mapping) or not values or not all(map(_is_edit, values.items())):
        raise WdsgenError('edit takes new values by key, such as {"KEY": {"caption": "a cat"}}.')
    opened = OpenedSet(url, storage_options)
    tables, edits = opened.tables(), list(values.values())
    for one in edits:
        if SPLIT in one:
            check_split_name(one[SPLIT])
    matches, _ = match(tables, "key", pa.array(list(values)), "The edit", must_all_match=True)
    if Settings(**options).dry_run:
        return opened.dry_report("edit", {"changed": len(values)})

    names = dict.fromkeys(name for one in edits for name in one)
    return edit_rows(opened, tables, matches, {name: [one.get(name) for one in edits] for name in names})


def edit_rows(
    opened: OpenedSet, tables: Mapping[str, Table], matches: Mapping[str, Matches], columns: Mapping[str, Any]
) -> Report:
    """`edit`, for samples that have been found. It conflicts with a change to them since `opened`.

    Args:
        tables, matches: Every split, and the samples to edit in it.
        columns: By name, a list with a value or None for each entry of the matches.
    """
    values = {name: column for name, column in columns.items() if name != SPLIT}
    addition = Addition(opened, tables, None)
    jobs = [job for name, table in tables.items() for job in table_jobs(table, matches[name], values)]
    addition.run(GivenValues(), jobs, None, placement_of(Settings()))
    addition.stage({})
    changes = {"changed": sum(len(found.rows) for found in matches.values())}
    if SPLIT in columns and (moved := _move(opened, matches, columns[SPLIT])):
        changes["moved"] = moved
    return opened.finish("edit", changes, {"fields": list(columns)})


def _is_edit(item: tuple[Any, Any]) -> bool:
    key, own = item
    return (
        isinstance(key, str)
        and isinstance(own, Mapping)
        and bool(own)
        and all(isinstance(name, str) and value is not None for name, value in own.items())
    )


def _move(opened: OpenedSet, matches: Mapping[str, Matches], targets: list[str | None]) -> int:
    """Write samples to the splits that they were given, and delete them from their own. Returns how many."""
    change, count = Change("edit", {}, moves_rows=True, names_rows=True), 0
    folder = private_folder()
    for name, table in opened.tables().items():
        wanted = np.array([targets[entry] or "" for entry in matches[name].entries], str)
        chosen = {
            one: with_companions(table, matches[name].rows[wanted == one])
            for one in {*wanted.tolist()} - {""}
        }
        if chosen and (np.sum(list(chosen.values()), axis=0) > 1).any():
            raise WdsgenError(
                "Samples of one group or one picture must lie in one split. Give them the same."
            )
        chosen.pop(name, None)
        for target, is_moved in sorted(chosen.items()):
            into = change.splits.setdefault(target, SplitChange(folder))
            into.new.append(_rewritten(opened, table.narrowed(is_moved), target, folder))
            into.added = table.split.added | into.added
        rows = table.selected_rows()[np.logical_or.reduce(list(chosen.values()))] if chosen else np.arange(0)
        for number, own in by_fragment(table, rows).items():
            fragment, within = table.fragments[number], rows[own] - table.catalog.starts[number]
            edits = change.splits.setdefault(name, SplitChange(folder)).edits
            edits[fragment.id] = deleting_moved(opened.root, folder, fragment, within)
        count += len(rows)
    if count:
        opened.draft.add(change)
    return count


def with_companions(table: Table, rows: np.ndarray) -> np.ndarray:
    """Whether each sample is one of these rows, or shares a group or a picture with one."""
    is_chosen = np.isin(table.selected_rows(), rows)
    together = table.index.column("group")
    if together is None:
        origins = table.selected(table.catalog.column("origin")).tolist()
        subjects = table.selected(table.marks.numbers(SUBJECT)).tolist()
        names = (name_in(one) or str(subject or one) for one, subject in zip(origins, subjects, strict=True))
        together = np.fromiter(map(plain_hash, names), np.uint64, len(origins))
    return np.isin(together, together[is_chosen])


def _rewritten(opened: OpenedSet, table: Table, target: str, folder: str) -> Fragment:
    """The selected samples as a fragment of another split, marked as put there by hand."""
    if opened.manifest.foreign:
        raise WdsgenError(f"{opened.root} indexes another tool's tars, so no sample can change its split.")
    settings = unlimited(split={table.name: 0, target: 1}, workers=1)
    source, listing = set_source([[table]], settings)
    if target in opened.manifest.splits:
        source.union.stacks = Schema(opened.manifest, target, None).is_stacked
        if source.union.stacks and not can_stay_stacked(table):
            raise WdsgenError(
                f"The {target} split of {opened.root} stacks each group in one record. These samples "
                "do not fit one, as some of their group are removed or have values of their own. "
                "Move them to a new split."
            )
    conversion = Conversion(source, listing, settings, "edit", Earlier())
    workspace = Workspace(
        opened.root, f"{WORK}/{folder.rpartition('/')[2]}", dict.fromkeys(conversion.splits, folder)
    )
    written = conversion.write(workspace, None, keeps_hashes=True)
    opened.runners.append(written.runner)
    fragment = written.fragments[target]
    # A sample that was moved before keeps the record of its source's split.
    given = (
        Catalog(opened.root, [fragment])
        .arrow(GIVEN + SPLIT)
        .cast(pa.uint64())
        .fill_null(plain_hash(table.name))
    )
    columns = {BY + SPLIT: pa.array(np.full(fragment.rows, HAND, np.int32)), GIVEN + SPLIT: given}
    return replace(fragment, groups=(*fragment.groups, write_columns(opened.root, folder, columns)))
