"""Patches: column groups with entries for only some rows, so that a small change writes little."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.codecs.fields import in_member_order, merge_fields
from wdsgen.format.catalog import HAS
from wdsgen.format.fragments import ColumnGroup, Layout
from wdsgen.format.location_rows import PAGE_ROWS, encode_rows, location_dtype
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes, write_side_file
from wdsgen.storage.location import Location

_MOST_JOINED = 2048
"""Patches are joined up to this many entries. Readers then open few files, and a commit rewrites little."""
_PER_FIELD = ("start", "bytes", "member_checksum")


def write_rows(root: Location, folder: str, rows: np.ndarray) -> SideFile:
    return write_side_bytes(root, folder, "rows.bin", rows.astype("<u4").tobytes())


def with_patch(
    root: Location, folder: str, groups: Sequence[ColumnGroup], new: ColumnGroup
) -> list[ColumnGroup]:
    """The groups and then `new`, which is joined to the last one of its kind if both are small patches.

    Groups with tars and groups without have no column in common, so their order does not matter.
    """
    alike = [i for i, group in enumerate(groups) if bool(group.locations) == bool(new.locations)]
    last = groups[alike[-1]] if alike else None
    if not (last and last.rows and new.rows) or (last.rows.size + new.rows.size) // 4 > _MOST_JOINED:
        return [*groups, new]
    return [*groups[: alike[-1]], *groups[alike[-1] + 1 :], _joined(root, folder, [last, new])]


def _joined(root: Location, folder: str, patches: Sequence[ColumnGroup]) -> ColumnGroup:
    fields = in_member_order(merge_fields(field for one in patches for field in one.layout.fields))
    catalogs = [pq.ParquetFile(pa.BufferReader(_read(root, one.catalog))).read() for one in patches]
    catalog = pa.concat_tables(catalogs, promote_options="default")
    layout = Layout(tuple(fields), tuple(catalog.column_names), tuple(field.key for field in fields))
    file = write_side_file(
        root, folder, "catalog.parquet", partial(pq.write_table, catalog, compression="zstd")
    )
    rows = np.concatenate([one.patched_rows(root) for one in patches])
    group = ColumnGroup(layout, file, rows=write_rows(root, folder, rows))
    if not fields:
        return group
    parts, first_shard = [], 0
    for one in patches:
        parts.append(_locations(root, one, layout))
        parts[-1]["shard"] += first_shard
        first_shard += len(one.shards)
    locations = _write_locations(root, folder, np.concatenate(parts))
    return replace(group, locations=locations, shards=tuple(shard for one in patches for shard in one.shards))


def without_fields(root: Location, folder: str, group: ColumnGroup, keys: Collection[str]) -> ColumnGroup:
    """The group without these fields and their variants. Their bytes stay in its tars."""
    before = group.layout
    fields = tuple(one for one, key in zip(before.fields, before.plain_keys, strict=True) if key not in keys)
    if fields == before.fields:
        return group
    kept = {one.key for one in fields}
    columns = tuple(
        name for name in before.columns or () if not name.startswith(HAS) or name[len(HAS) :] in kept
    )
    layout = replace(
        before, fields=fields, columns=columns, partial=tuple(one for one in before.partial if one in kept)
    )
    locations = _write_locations(root, folder, _locations(root, group, layout))
    return replace(group, layout=layout, locations=locations, original=None)


def _write_locations(root: Location, folder: str, rows: np.ndarray) -> SideFile:
    data = encode_rows(rows, 0)
    return write_side_file(
        root, folder, "locations.bin", lambda file: file.write(data), PAGE_ROWS * rows.itemsize
    )


def _locations(root: Location, group: ColumnGroup, layout: Layout) -> np.ndarray:
    """The group's location rows, in a layout that has more fields or fewer."""
    stored = np.frombuffer(_read(root, group.locations), location_dtype(group.layout))
    rows = np.zeros(len(stored), location_dtype(layout))
    shared = [key for key in group.layout.keys if key in layout.keys]
    old, new = ([one.keys.index(key) for key in shared] for one in (group.layout, layout))
    for name in stored.dtype.names or ():
        if name in _PER_FIELD:
            rows[name][:, new] = stored[name][:, old]
        else:
            rows[name] = stored[name]
    return rows


def _read(root: Location, file: SideFile | None) -> bytes:
    return SideFileReader(root, file).read() if file else b""
