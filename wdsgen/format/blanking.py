"""Taking erased rows out of a fragment's index. Each keeps its number, and what a plan needs to know."""

from collections.abc import Sequence
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.codecs.variants import split_tags
from wdsgen.format.catalog import HAS, Catalog
from wdsgen.format.fragments import ColumnGroup, Erased, Fragment
from wdsgen.format.location_rows import encode_rows, location_dtype
from wdsgen.format.producers import CLIP_DURATION
from wdsgen.format.removed import veiled_key
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes, write_side_file
from wdsgen.storage.location import Location

_PLANNED = {
    *("shard", "position", "place", "group", "repeats", "preferred", "shape", HAS.rstrip(":")),
    *("width", "height", "image_width", "image_height", "latent_width", "latent_height", "text_length"),
    *("frames", "fps", "duration", CLIP_DURATION),
}
"""The columns, or their prefixes, without which a saved run could not be planned again."""
_TELLING = ("key", "cls", "checksum", "member_checksum", "row_checksum")
_PAGES_AT_ONCE = 64

Checksums = dict[int, tuple[int, np.ndarray]]
"""By entry: the new `checksum` and `member_checksum` of a row whose stacked record has lost another row."""


def entries_of(root: Location, group: ColumnGroup, rows: np.ndarray) -> np.ndarray:
    """The group's entries for these rows of its fragment, in ascending order."""
    return np.flatnonzero(np.isin(group.patched_rows(root), rows)) if group.rows else rows


def blanked_group(
    root: Location, folder: str, group: ColumnGroup, entries: np.ndarray, checksums: Checksums
) -> ColumnGroup:
    """The group with new side files, in which these entries are blank."""
    if not len(entries):
        return group
    return replace(
        group,
        catalog=_blanked_catalog(root, folder, group.catalog, entries),
        locations=group.locations and _blanked_locations(root, folder, group, entries, checksums),
        original=(group.name, group.content),
    )


def erased_list(root: Location, folder: str, fragment: Fragment, rows: np.ndarray, number: int) -> SideFile:
    """The fragment's list of erased rows, with these rows of the erasure of that number at its end."""
    new = np.column_stack([rows, np.full(len(rows), number)])
    pairs = np.concatenate([fragment.erased_rows(root), new]).astype("<u4")
    return write_side_bytes(root, folder, "erased.bin", pairs.tobytes())


def key_range_without(root: Location, fragment: Fragment, rows: np.ndarray) -> tuple[str, str] | None:
    import pyarrow.compute as pc

    if fragment.key_range is None:
        return None
    is_left = np.ones(fragment.rows, bool)
    is_left[rows] = is_left[fragment.erased_rows(root)[:, 0]] = False
    limits = pc.min_max(Catalog(root, [fragment]).arrow("key").filter(is_left)).as_py()
    return (limits["min"], limits["max"]) if is_left.any() else None


def with_erased(
    root: Location,
    fragment: Fragment,
    groups: Sequence[ColumnGroup],
    listed: SideFile,
    key_range: tuple[str, str] | None,
) -> Fragment:
    """The fragment with its blanked groups, and with its new list of erased rows."""
    blanked = replace(fragment, groups=tuple(groups), key_range=key_range)
    return replace(blanked, erased=Erased(listed, listed.size // 8, 0)).recounted(root)


def blanked_fragment(
    root: Location, folder: str, fragment: Fragment, rows: np.ndarray, number: int
) -> Fragment:
    """For a fragment whose tars are not ours to change: the fragment with these rows erased."""
    groups = [blanked_group(root, folder, one, entries_of(root, one, rows), {}) for one in fragment.groups]
    listed = erased_list(root, folder, fragment, rows, number)
    return with_erased(root, fragment, groups, listed, key_range_without(root, fragment, rows))


def _blanked_catalog(root: Location, folder: str, file: SideFile, entries: np.ndarray) -> SideFile:
    stored = pq.ParquetFile(SideFileReader(root, file).open(), pre_buffer=False)
    schema = stored.schema_arrow

    def fill(target: IO[bytes]) -> None:
        repetitive, first = [one.name for one in schema if one.type == pa.int32()], 0
        with pq.ParquetWriter(target, schema, compression="zstd", use_dictionary=repetitive) as writer:
            for number in range(stored.num_row_groups):
                part = stored.read_row_group(number, use_threads=False)
                is_erased = np.isin(np.arange(first, first + len(part)), entries)
                columns = [_blanked_column(name, part[name], is_erased) for name in part.column_names]
                writer.write_table(pa.table(columns, schema=schema), len(part))
                first += len(part)

    return write_side_file(root, folder, "catalog.parquet", fill, file.page_size)


def _blanked_column(name: str, column: pa.ChunkedArray, is_erased: np.ndarray) -> pa.ChunkedArray:
    import pyarrow.compute as pc

    if split_tags(name)[0].partition(":")[0] in _PLANNED or not is_erased.any():
        return column
    if name == "key":  # a hash, by which the rows that were one sample still find each other
        keys = pa.array(map(veiled_key, column.filter(is_erased).to_pylist()), column.type)
        return pc.replace_with_mask(column.combine_chunks(), pa.array(is_erased), keys)
    # A null would turn a whole column of integers into floats.
    blank = 0 if pa.types.is_integer(column.type) else "" if name in ("origin", "caption") else None
    return pc.if_else(is_erased & column.is_valid().to_numpy(), pa.scalar(blank, column.type), column)


def _blanked_locations(
    root: Location, folder: str, group: ColumnGroup, entries: np.ndarray, checksums: Checksums
) -> SideFile:
    assert group.locations
    file, dtype = group.locations, location_dtype(group.layout)
    reader, step = SideFileReader(root, file), _PAGES_AT_ONCE * file.page_size // dtype.itemsize
    siblings = np.array(sorted(checksums), np.int64)

    def fill(target: IO[bytes]) -> None:
        for first in range(0, file.size // dtype.itemsize, step):
            stop = min((first + step) * dtype.itemsize, file.size)
            rows = np.frombuffer(reader.read(first * dtype.itemsize, stop), dtype).copy()
            for entry in siblings[(siblings >= first) & (siblings < first + step)].tolist():
                rows["checksum"][entry - first] = checksums[entry][0]
                if group.layout.has_full_index:
                    rows["member_checksum"][entry - first] = checksums[entry][1]
            own = entries[(entries >= first) & (entries < first + step)] - first
            for name in set(_TELLING).intersection(dtype.names or ()):
                rows[name][own] = b"" if name == "key" else 0
            target.write(encode_rows(rows, first) if group.layout.has_full_index else rows.tobytes())

    return write_side_file(root, folder, "locations.bin", fill, file.page_size)
