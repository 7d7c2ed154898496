"""Writing one tar, and the index rows that describe it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.metadata import META, SCORE
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.spans import FILM
from wdsgen.format import tar
from wdsgen.format.fragments import PLACE, SOURCE_PLACE, Shard
from wdsgen.format.producers import GIVEN, STALE
from wdsgen.format.stacked import row_key
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes, blocks, checksum
from wdsgen.storage.location import Location
from wdsgen.write.records import Record

MEMBER_COLUMNS = {"start": pa.uint32(), "bytes": pa.uint32(), "member_checksum": pa.uint64()}
"""Each field has these, named as in start:latents."""
RECORD_COLUMNS = {
    "size": pa.uint32(),
    "checksum": pa.uint64(),
    "row": pa.uint32(),
    "row_start": pa.uint32(),
    "row_size": pa.uint32(),
    "row_checksum": pa.uint64(),
}
SOURCE_POSITION = "source_position"
"""A column that takes the place of `position`, for samples that are read in another order than their own."""
MOST_META_COLUMNS = 256
TOO_MUCH_META = "meta"
"""A column that marks a shard whose metadata has too many names to give each a column."""

_NAMING_COLUMNS = {"key": pa.string(), "origin": pa.string(), "position": pa.int64()}
_CATALOG_TYPES = {
    "cls": pa.int64(),
    "group": pa.int64(),
    "caption": pa.string(),
    **dict.fromkeys((SOURCE_POSITION, PLACE, SOURCE_PLACE), pa.int64()),
    SCORE: pa.float64(),
    META: pa.float64(),
    "hash:": pa.uint64(),
    STALE: pa.uint64(),
    GIVEN: pa.uint64(),
    "fps": pa.float64(),
    **dict.fromkeys(
        ("duration", "start_time", "end_time", "motion", "file_duration", "clip_duration"), pa.float64()
    ),
    FILM: pa.string(),
}
"""By name or prefix. Any other column is a size or a count, in int32."""
_ABSENT = (0, 0, 0)
_LOOSE_ROWS = 512
"""So many rows wait as Python objects, which take ten times the memory of a table."""


@dataclass(slots=True)
class IndexRows:
    """A record's index rows, but for where the record will lie."""

    values: list[list[Any]]
    columns: list[Mapping[str, Any]]


def index_rows(
    record: Record, data: AnyBytes, starts: Mapping[str, int], keys: Sequence[str], position: int
) -> IndexRows:
    """`data` is the record as it lies in the tar, and `keys` are the split's batch keys, in order."""
    checksum_of: Any = xxh3_64_intdigest if type(data) is bytes else checksum
    places: list[int] = []
    for name in _names_of(tuple(keys), *record.members):
        if name is None:
            places += _ABSENT
        else:
            member = record.members[name]
            places += (starts[name], len(member), checksum_of(member))
    if not record.stacked:
        row = [record.key, record.origins[0], position, len(data), checksum_of(data), None, None, None, None]
        return IndexRows([row + places], [record.columns])

    # A row is read as two ranges, each with its checksum: all that precedes the first row, and itself.
    header = npy.read_header(record.members[record.stacked])
    if starts[record.stacked] != max(starts.values()) or header.fortran:
        raise WdsgenError(f"the stacked {record.stacked} must be its record's last member, and in C order")
    view, shared = memoryview(bytes(data)), starts[record.stacked] + header.length
    size, shared_checksum = (
        (header.total - header.length) // header.shape[0],
        xxh3_64_intdigest(view[:shared]),
    )
    values = []
    for i, origin in enumerate(record.origins):
        start = shared + i * size
        own = (i, start, size, xxh3_64_intdigest(view[start : start + size]))
        values.append([row_key(record.key, i), origin, position, shared, shared_checksum, *own, *places])
    return IndexRows(values, [{**record.columns, **row} for row in record.row_columns or [{}] * len(values)])


@lru_cache(64)
def _names_of(keys: tuple[str, ...], *names: str) -> list[str | None]:
    """For each batch key, which of the members' names has it."""
    by_key = {parse_field_name(name)[0]: name for name in names}
    return [by_key.get(key) for key in keys]


def catalog_type(name: str) -> pa.DataType:
    prefix, colon, _ = name.partition(":")
    return _CATALOG_TYPES.get(name) or _CATALOG_TYPES.get(prefix + colon, pa.int32())


class ShardIndex:
    """Collects the index rows of one shard, as the table that an `IndexWriter` takes."""

    def __init__(self, keys: Sequence[str]) -> None:
        """`keys` may grow while rows are added."""
        self._keys = keys
        self._rows: list[list[Any]] = []
        self._columns: list[Mapping[str, Any]] = []
        self._offsets: list[int] = []
        self._tables: list[pa.Table] = []
        self._names: set[str] = set()
        """Of the catalog's columns that any row has."""
        self._records = 0

    def add(self, rows: IndexRows, offset: int) -> None:
        for values in rows.values:
            self._rows.append(values)
            self._offsets.append(offset)
        self._columns += rows.columns
        self._records += 1
        if len(self._rows) >= _LOOSE_ROWS:
            self._make_table()

    def finish(self, name: str, size: int, checksum: str) -> tuple[Shard, pa.Table]:
        self._make_table()
        table = pa.concat_tables(self._tables, promote_options="default").combine_chunks()
        columns = {one: table[one] for one in self._types() if one in table.column_names}
        for one, column in columns.items():
            if column.null_count and one.partition(":")[0] in MEMBER_COLUMNS:  # a field that came late
                columns[one] = column.fill_null(0)
        columns["offset"] = table["offset"]
        if self._has_too_much_meta():
            columns[TOO_MUCH_META] = pa.repeat(True, len(table))
        columns |= {one: table[one] for one in self._listed(self._names)}
        kept = pa.table({one: column for one, column in columns.items() if column.null_count < len(table)})
        return Shard(name, size, len(table), self._records, checksum), kept

    def _make_table(self) -> None:
        """Of the rows that have come since the last one."""
        columns, cells = {}, zip_longest(*self._rows, fillvalue=0)
        for (name, kind), values in zip(self._types().items(), cells, strict=False):
            if values[0] is not None or values.count(None) < len(values):
                columns[name] = pa.array(values, kind)
        columns["offset"] = pa.array(self._offsets, pa.uint64())
        names = set().union(*self._columns)
        self._names |= names
        for name in self._listed(names):
            columns[name] = pa.array([row.get(name) for row in self._columns], catalog_type(name))
        self._tables.append(pa.table(columns))
        self._rows, self._columns, self._offsets = [], [], []

    def _types(self) -> dict[str, pa.DataType]:
        """Of the values in a row."""
        members = {f"{what}:{key}": kind for key in self._keys for what, kind in MEMBER_COLUMNS.items()}
        return _NAMING_COLUMNS | RECORD_COLUMNS | members

    def _has_too_much_meta(self) -> bool:
        return sum(name.startswith(META) for name in self._names) > MOST_META_COLUMNS

    def _listed(self, names: Iterable[str]) -> list[str]:
        """Those of these names that get a column, in order."""
        if self._has_too_much_meta():
            names = (name for name in names if not name.startswith(META))
        return sorted(names)


def table_bytes(table: pa.Table) -> bytes:
    """As an Arrow stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


class ShardWriter:
    """Writes a tar in a change's folder, named for its checksum. The commit gives it its public name."""

    def __init__(self, root: Location, folder: str, keys: Sequence[str]) -> None:
        self.size = 0
        self._folder, self._hash, self._index = folder, xxh3_64(), ShardIndex(keys)
        self._open = ExitStack()
        self._new = self._open.enter_context((root / folder).new_file(staged=True))

    def add(self, data: AnyBytes, rows: IndexRows) -> None:
        self._index.add(rows, self.size)
        if isinstance(data, bytes):
            self._write(data)
        else:
            for block in blocks(data):
                self._write(block)

    def finish(self) -> tuple[Shard, pa.Table]:
        with self._open:
            self._write(tar.END)
            self._new.name = f"{self._hash.hexdigest()}.tar"
        return self._index.finish(f"{self._folder}/{self._new.name}", self.size, self._hash.hexdigest())

    def abandon(self, error: BaseException) -> None:
        """Delete the unfinished file. An `OSError` is raised again as one that names the folder."""
        self._open.__exit__(type(error), error, error.__traceback__)

    def _write(self, data: bytes) -> None:
        self._new.file.write(data)
        self._hash.update(data)
        self.size += len(data)


def write_shard(
    root: Location, folder: str, keys: Sequence[str], records: Iterable[tuple[AnyBytes, IndexRows]]
) -> tuple[Shard, pa.Table]:
    writer = ShardWriter(root, folder, keys)
    try:
        for data, rows in records:
            writer.add(data, rows)
    except BaseException as error:
        writer.abandon(error)
        raise
    return writer.finish()
