"""`compact`: rewriting a changed set so that it is flat again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from wdsgen.conversion.settings import Settings
from wdsgen.conversion.workspace import Workspace
from wdsgen.editing.compacting.layout import Compacted, lay_out
from wdsgen.editing.compacting.writing import write_compacted
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import COMPACT, Choice, CompactOptions
from wdsgen.editing.orphans import remove_orphans
from wdsgen.editing.pairs import without_halves
from wdsgen.editing.rewriting import set_source, unlimited
from wdsgen.format.change import Change, SplitChange
from wdsgen.format.fragments import Fragment
from wdsgen.format.paths import private_folder
from wdsgen.format.publish import publish
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, Report
from wdsgen.jobs.runner import Runner
from wdsgen.read.table import Table
from wdsgen.runtime.errors import ConflictError, WdsgenError
from wdsgen.runtime.options import take, takes
from wdsgen.storage.location import Location, Options, Url


@takes(COMPACT)
def compact(
    url: Url, *, storage_options: Options = None, progress: Progress | None = None, **options: Any
) -> Report:
    """Bring each changed split's plain tars up to date, which is what other readers need.

    It rewrites only the tars that differ, and keeps the order of a seed, except that many small appends are
    shuffled together. It keeps the samples that pass `where`, and any that are appended meanwhile. After an
    interruption, the same call goes on.
    """
    choice, compacting = take(Choice, options), take(CompactOptions, options)
    prune, shard_size = compacting.prune, compacting.shard_size
    opened = OpenedSet(url, storage_options)
    root, manifest = opened.root, opened.manifest
    if manifest.foreign:
        raise WdsgenError(
            f"{root} indexes another tool's tars, which wdsgen never changes. "
            "Use `wdsgen convert` to write its newest version to a new folder."
        )
    tables = [without_halves(one) for one in opened.tables(choice.split, choice.where).values()]
    tables = [one for one in tables if shard_size or not _is_compact(one)]
    changes = {
        "rewritten": 0,
        "removed": sum(one.split.samples - len(one) for one in tables),
    }
    if changes["removed"] == sum(one.samples for one in manifest.splits.values()):
        raise WdsgenError(
            f"No sample of {root} passes `where`, which says what to keep. The set is as it was."
        )

    size = shard_size or manifest.provenance.get("options", {}).get("shard_size", Settings.shard_size)
    settings = unlimited(shard_size=size, **options)
    change = Change("compact --prune" if prune else "compact", {}, prunes=prune, summary=changes)
    runner = _rewrite(root, tables, settings, change, progress, is_anew=bool(shard_size))
    if changes["removed"]:
        rows = {table: _unselected(table) for table in tables}
        change.removed = opened.list_removed(rows, change.splits[tables[0].name].folder)
    if prune and not tables and manifest.oldest < manifest.version:
        change.splits[next(iter(manifest.splits))] = SplitChange(private_folder())
    manifest = opened.commit(change) if change.splits else publish(root)
    if runner:
        runner.clean_up()
    if prune:
        opened.counts["files of abandoned work deleted"] = remove_orphans(root)
    return replace(opened.report("compact", manifest, changes), reused=runner.reused_shards if runner else 0)


def _is_compact(table: Table) -> bool:
    is_fresh = len(table.fragments) == 1 and table.fragments[0].groups[0].layout.has_full_index
    return is_fresh and table.split.is_flat and table.has_every_row and not table.catalog.has_places


def _unselected(table: Table) -> np.ndarray:
    return np.setdiff1d(table.catalog.live_rows(), table.selected_rows())


def _rewrite(
    root: Location,
    tables: Sequence[Table],
    settings: Settings,
    change: Change,
    progress: Progress | None,
    *,
    is_anew: bool,
) -> Runner | None:
    """Write the tables' samples into `change`. Returns the runner of the jobs, if there were any.

    Args:
        is_anew: Deal all samples to new tars, in place of keeping the tars and the order.
    """
    runner, folder, new = None, private_folder(), dict[str, Fragment]()
    if filled := [table for table in tables if len(table)]:
        source, _ = set_source([filled], settings)
        layouts = {}
        for table in filled:
            if is_anew:
                layouts[table] = Compacted([], np.arange(len(table)))
            else:
                may_keep = not table.schema.is_stacked or source.union.stays_stacked(table.name)
                layouts[table] = lay_out(table, settings.shard_size, may_keep=may_keep)
        change.summary["rewritten"] = sum(one.rewritten for one in layouts.values())
        read = [(table.fingerprint, [one.id for one in table.fragments]) for table in tables]
        name = digest(read, settings.shard_size, settings.shuffle, settings.seed, is_anew)
        workspace = Workspace.named(root, f"compact-{name[:16]}", [table.name for table in filled])
        new, runner = write_compacted(source, layouts, settings, workspace, progress)
        folder = workspace.folders[filled[0].name]
    for table in tables:
        edits = {one.id: partial(_dropped, root, one) for one in table.fragments}
        change.splits[table.name] = SplitChange(
            folder, new=[new[table.name]] if len(table) else [], edits=dict(edits), is_planned_anew=is_anew
        )
    return runner


def _dropped(root: Location, rewritten: Fragment, current: Fragment) -> None:
    """The edit that drops a rewritten fragment, unless it has changed since it was read."""
    if current != rewritten:
        raise ConflictError(
            f"Another process removed samples of {root}, or added fields to them, while they were being "
            "compacted. The set is as that process left it. Run compact again."
        )
