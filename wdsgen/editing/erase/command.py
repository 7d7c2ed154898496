"""`remove(erase=True)`: taking samples out of storage, in every version."""

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from wdsgen.conversion.identity import veiled_identity
from wdsgen.editing.erase.fragments import ErasedFragments
from wdsgen.editing.erase.history import History
from wdsgen.editing.erase.manifests import ErasedManifests
from wdsgen.editing.erase.record import record_of
from wdsgen.editing.erase.remains import films_of, history_notes, holder_notes, twin_notes
from wdsgen.editing.erase.tracing import Trace, trace_keys, trace_where, with_partners
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import Choice
from wdsgen.format.change import Change, SplitChange, conflict
from wdsgen.format.erasures import ERASURE_FOLDER, erasures_after
from wdsgen.format.films import paths_of
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest
from wdsgen.format.paths import private_folder
from wdsgen.format.publish import publish
from wdsgen.format.removed import IDENTITY, write_removed
from wdsgen.format.versions import newest_since
from wdsgen.jobs.report import Report
from wdsgen.runtime.errors import ConflictError, DamagedError, MissingError, WdsgenError, warn

COMMAND = "remove --erase"


def erase(opened: OpenedSet, keys: Sequence[str] | None, choice: Choice, dry_run: bool) -> Report:
    root, newest = opened.root, opened.manifest
    if choice.split not in (None, *newest.written):
        opened.tables(choice.split)  # which refuses it
    if not dry_run:
        publish(root)  # which finishes an erasure that was cut short, and brings the tars to rest
    folder = f"{ERASURE_FOLDER}{uuid.uuid4().hex[:16]}"
    try:
        return _erase(opened, History(root, newest), folder, keys, choice, dry_run)
    except (ConflictError, DamagedError, MissingError) as error:
        later = newest_since(root, newest)
        if not isinstance(error, ConflictError) and any(
            one.folder == folder for one in erasures_after(root, 0)
        ):
            raise
        if not dry_run:
            (root / folder).remove_tree()
        if later is not newest:
            raise conflict(root, later, "changed the set") from None
        raise


def _erase(
    opened: OpenedSet,
    history: History,
    folder: str,
    keys: Sequence[str] | None,
    choice: Choice,
    dry_run: bool,
) -> Report:
    root, newest, counts = opened.root, history.newest, opened.counts
    if keys is None:
        named = trace_where(history, choice.where, choice.split)
    else:
        named, counts["erased already"], counts["unmatched keys"] = trace_keys(history, keys, choice.split)
    traces = with_partners(history, named)
    counts["removed with the other sample of their pair"] = len(traces) - len(named)
    removed = Counter(name for one in traces for name, own in one.versions.items() if newest.version in own)
    changes = {"removed": removed.total(), "erased": len(traces)}
    left = {name: split.samples - removed[name] for name, split in newest.splits.items()}
    if not any(left.values()):
        raise WdsgenError(f"That would erase every sample of {root}. Delete its folder instead.")
    if not traces:
        holders = [path for one in erasures_after(root, 0) for path in one.holders]
        report = opened.report("remove", newest, changes)
        report = replace(report, version=None) if dry_run else report
        return _with_notes(
            report,
            holder_notes(history, holders, "samples that were erased earlier")
            + (history_notes(root) if newest.erasures else []),
        )

    rows: dict[tuple[str, str], list[int]] = {}
    for split, name, row in (row for one in traces for row in one.rows):
        rows.setdefault((split, name), []).append(row)
    fragments = ErasedFragments(history, folder, rows)
    counts["tars rewritten"] = len(fragments.tars)
    unused, shared = films_of(history, fragments)
    counts["video files deleted"] = len(unused)
    holders = [shard.name for shard, _ in fragments.foreign.values()] + [paths_of(one)[0] for one in shared]
    notes = (
        holder_notes(history, holders, "erased samples") + twin_notes(history, traces) + history_notes(root)
    )
    if dry_run:
        return _with_notes(
            replace(opened.report("remove", newest, changes), samples=left, version=None), notes
        )

    fragments.write(newest.erasures + 1)
    manifests = ErasedManifests(root, folder, traces, fragments)
    versions = {number: manifests.of(one) for number, one in history.kept.items()}
    record_of(history, folder, traces, fragments, manifests, versions, unused, holders).stage(root)
    change = _change(history, folder, traces, fragments, versions[newest.version])
    manifest = opened.commit(replace(change, summary=changes))
    return _with_notes(opened.report("remove", manifest, changes), notes)


def _change(
    history: History, folder: str, traces: Sequence[Trace], fragments: ErasedFragments, erased: Manifest
) -> Change:
    """The next version. `erased` is the newest as the erasure leaves it."""
    root, newest, own_folder = history.root, history.newest, private_folder()

    def edit(new: Fragment, _: Fragment) -> Fragment | None:
        return new.without(np.arange(0), root, own_folder) if new.erased else new

    splits: dict[str, SplitChange] = {}
    for name, split in history.kept[newest.version].splits.items():
        for fragment in split.fragments(root):
            if (new := fragments.of(fragment)) is not fragment:
                splits.setdefault(name, SplitChange(own_folder)).edits[fragment.id] = partial(edit, new)
    # The last identity of a sample is the one that its source has now.
    known = {
        (split, one.key): one.identities[-1] | {"split": split} for one in traces for split in one.versions
    }
    hashes = pa.Table.from_pylist(list(map(veiled_identity, known.values())), IDENTITY)
    replaced = {name: getattr(erased, name) for name in ("removed", "skipped", "producers", "provenance")}
    replaced["erased"] = [*newest.erased, write_removed(root, folder, hashes)]
    return Change(COMMAND, splits, replaced=replaced, is_exclusive=True, erasure=folder)


def _with_notes(report: Report, notes: list[str]) -> Report:
    for note in notes:
        warn(note)
    return replace(report, notes=notes)
