"""`remove`: leaving samples out of the next version."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.conversion.settings import Settings
from wdsgen.editing.erase.command import erase
from wdsgen.editing.matching import by_fragment, match
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import REMOVE, Choice, RemoveOptions
from wdsgen.editing.pairs import other_halves
from wdsgen.format.change import Change, SplitChange
from wdsgen.format.fragments import Fragment
from wdsgen.format.paths import private_folder
from wdsgen.jobs.report import Report
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import take, takes
from wdsgen.storage.location import Options, Url


@takes(REMOVE)
def remove(
    url: Url, *, keys: Iterable[str] | None = None, storage_options: Options = None, **options: Any
) -> Report:
    """Make a version without some samples. Without `erase`, earlier versions still have them.

    An update does not bring them back from the set's source, unless it is given `restore_removed`.
    A sample of a preference pair takes the other along. With `erase`, samples that were removed earlier
    count too, and only the files that held them are rewritten. After an interruption, the same call finishes.

    Args:
        keys: In place of `where`, the keys of the samples to remove. Those that the set lacks are counted.
    """
    choice, settings = take(Choice, options), take(Settings, options)
    where, split = choice.where, choice.split
    if (where is None) == (keys is None):
        raise WdsgenError("remove needs to know which samples. Give either where or keys.")
    opened = OpenedSet(url, storage_options)
    if take(RemoveOptions, options).erase:
        return erase(opened, None if keys is None else _distinct(keys).to_pylist(), choice, settings.dry_run)
    tables = opened.tables(split, where)
    rows = {name: table.selected_rows() if keys is None else np.arange(0) for name, table in tables.items()}
    if keys is not None and len(listed := _distinct(keys)):
        matches, opened.counts["unmatched keys"] = match(tables, "key", listed, "The list to remove")
        rows = {name: found.rows for name, found in matches.items()}
    return remove_rows(opened, tables, rows, settings.dry_run)


def remove_rows(
    opened: OpenedSet, tables: Mapping[str, Table], chosen: Mapping[str, np.ndarray], dry_run: bool = False
) -> Report:
    """`remove`, for these rows of each of the tables."""
    rows = {}
    for name, table in tables.items():
        others = other_halves(table, chosen[name])
        others = np.setdiff1d(others[others >= 0], chosen[name])
        opened.counts["removed with the other sample of their pair"] += len(others)
        rows[name] = np.union1d(chosen[name], others)

    manifest, changes = opened.manifest, {"removed": sum(map(len, rows.values()))}
    left = {name: one.samples - len(rows.get(name, ())) for name, one in manifest.splits.items()}
    if not any(left.values()):
        raise WdsgenError(f"That would remove every sample of {opened.root}. The set is as it was.")
    if dry_run:
        return replace(opened.report("remove", manifest, changes), samples=left, version=None)

    folder, splits = private_folder(), dict[str, SplitChange]()
    for name, table in tables.items():
        change = SplitChange(folder)
        for number, own in by_fragment(table, rows[name]).items():
            within = rows[name][own] - table.catalog.starts[number]
            change.edits[table.fragments[number].id] = partial(
                Fragment.without, rows=within, root=opened.root, folder=folder
            )
        if change.edits:
            splits[name] = change
    if splits:
        listed = opened.list_removed({tables[name]: rows[name] for name in splits}, folder)
        manifest = opened.commit(Change("remove", splits, removed=listed, summary=changes, names_rows=True))
    return opened.report("remove", manifest, changes)


def _distinct(keys: Iterable[str]) -> pa.Array:
    listed = [keys] if isinstance(keys, str) else list(keys)
    if others := [key for key in listed if not isinstance(key, str)]:
        raise WdsgenError(f"A key is text, unlike {others[0]!r:.100}. `wdsgen ls` lists a set's keys.")
    return pa.array(
        dict.fromkeys(key.encode(errors="backslashreplace").decode() for key in listed), pa.string()
    )
