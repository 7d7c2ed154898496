"""`compact`: rewriting a changed set so that it is flat again."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from wdsgen.conversion.settings import Settings
from wdsgen.conversion.worker import Workspace
from wdsgen.conversion.writing import Conversion
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.orphans import remove_orphans
from wdsgen.editing.pairs import without_halves
from wdsgen.editing.rewriting import set_source, unlimited
from wdsgen.format.change import Change, SplitChange
from wdsgen.format.fragments import Fragment
from wdsgen.format.paths import DATA, WORK, private_folder
from wdsgen.format.publish import publish
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, Report
from wdsgen.read.columns import Where
from wdsgen.read.table import Table
from wdsgen.runtime.errors import ConflictError, WdsgenError
from wdsgen.storage.location import Location, Options, Url


def compact(
    url: Url,
    *,
    where: Where | str | None = None,
    split: str | None = None,
    prune: bool = False,
    shard_size: int | str | None = None,
    shuffle: bool = True,
    seed: int = 0,
    workers: int | None = None,
    ray: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
) -> Report:
    """Rewrite each changed split as whole samples in plain tars, which is what other readers need.

    Samples that others append meanwhile are kept. After an interruption, the same call goes on.

    Args:
        where: Selects the samples to keep, as for `Dataset`, or in the words of `--where`.
        split: By default, all.
        prune: Delete the files of all earlier versions. A job that still reads one of them then fails.
        shard_size: By default, what the set was converted with. If given, unchanged splits are rewritten too.
        shuffle, seed: Mix the train split's appended samples with the rest.
    """
    opened = OpenedSet(url, storage_options)
    root, manifest = opened.root, opened.manifest
    if manifest.foreign:
        raise WdsgenError(
            f"{root} indexes another tool's tars, which wdsgen never changes. "
            "`wdsgen convert` writes its newest version to a new folder, flat."
        )
    tables = [without_halves(one) for one in opened.tables(split, where).values()]
    tables = [one for one in tables if shard_size or not _is_compact(one)]
    changes = {
        "rewritten": sum(map(len, tables)),
        "removed": sum(one.split.samples - len(one) for one in tables),
    }
    if changes["removed"] == sum(one.samples for one in manifest.splits.values()):
        raise WdsgenError(
            f"No sample of {root} passes `where`, which says what to keep. The set is as it was."
        )

    size = shard_size or manifest.provenance.get("options", {}).get("shard_size", Settings.shard_size)
    settings = unlimited(shard_size=size, shuffle=shuffle, seed=seed, workers=workers, ray=ray)
    change = Change("compact --prune" if prune else "compact", {}, prunes=prune, summary=changes)
    receipts, reused = _rewrite(root, tables, settings, change, progress or (lambda done, total: None))
    if changes["removed"]:
        rows = {table: _unselected(table) for table in tables}
        change.removed = opened.list_removed(rows, change.splits[tables[0].name].folder)
    if prune and not tables and manifest.oldest < manifest.version:
        change.splits[next(iter(manifest.splits))] = SplitChange(private_folder())
    manifest = opened.commit(change) if change.splits else publish(root)
    if receipts:
        receipts.remove_tree()
    if prune:
        opened.counts["files of abandoned work deleted"] = remove_orphans(root)
    return replace(opened.report("compact", manifest, changes), reused=reused)


def _is_compact(table: Table) -> bool:
    is_fresh = len(table.fragments) == 1 and table.fragments[0].groups[0].layout.index_format > 1
    return is_fresh and table.split.is_flat and table.has_every_row


def _unselected(table: Table) -> np.ndarray:
    return np.setdiff1d(table.catalog.live_rows(), table.selected_rows())


def _rewrite(
    root: Location, tables: Sequence[Table], settings: Settings, change: Change, progress: Progress
) -> tuple[Location | None, int]:
    """Write the tables' samples into `change`. Returns the receipts' folder, and the shards reused."""
    receipts, folder, new, reused = None, private_folder(), {}, 0
    if filled := [table for table in tables if len(table)]:
        conversion = Conversion(*set_source([filled], settings), settings, "compact")
        # Named for its input, so that a rerun finds its shards, and nobody else's work is in there.
        tag = digest(conversion.fingerprint, [one.id for table in tables for one in table.fragments])[:16]
        receipts, folder = root / WORK / f"compact-{tag}", f"{DATA}/compact-{tag}"
        workspace = Workspace(root, receipts, dict.fromkeys(conversion.splits, folder))
        written = conversion.write(workspace, progress, keeps_hashes=True)
        new, reused = written.fragments, written.reused
    for table in tables:
        edits = {one.id: partial(_dropped, root, one) for one in table.fragments}
        change.splits[table.name] = SplitChange(
            folder, new=[new[table.name]] if len(table) else [], edits=dict(edits)
        )
    return receipts, reused


def _dropped(root: Location, rewritten: Fragment, current: Fragment) -> None:
    if current != rewritten:
        raise ConflictError(
            f"Another process removed samples of {root}, or added fields to them, while they were being "
            "compacted. The set is as that process left it. Run compact again."
        )
