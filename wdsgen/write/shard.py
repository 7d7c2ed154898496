"""Writing one tar, and the index rows that describe it."""

from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs import npy
from wdsgen.codecs.fields import parse_field_name
from wdsgen.format import tar
from wdsgen.format.manifest import Shard
from wdsgen.format.stacked import row_key
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.records import Record

SCORE = "score:"
"""The prefix of a score's column."""

_COLUMNS = {
    "key": pa.string(),
    "origin": pa.string(),
    "position": pa.int64(),
    "width": pa.int32(),
    "height": pa.int32(),
    "latent_width": pa.int32(),
    "latent_height": pa.int32(),
    "text_length": pa.int32(),
    "cls": pa.int64(),
    "group": pa.int64(),
    "size": pa.uint32(),
    "checksum": pa.uint64(),
    "row": pa.uint32(),
    "row_start": pa.uint32(),
    "row_size": pa.uint32(),
    "row_checksum": pa.uint64(),
}


class IndexRows(NamedTuple):
    """A record's index rows, but for where the record will lie."""

    values: list[tuple[Any, ...]]
    scores: Sequence[Mapping[str, float]]


def index_rows(
    record: Record, data: bytes, starts: Mapping[str, int], keys: Sequence[str], position: int
) -> IndexRows:
    """`data` is the record as it lies in the tar, and `keys` are the split's batch keys, in order."""
    spans = {parse_field_name(name)[0]: (start, len(record.members[name])) for name, start in starts.items()}
    places = [number for key in keys for number in spans.get(key, (0, 0))]
    facts = (
        *(record.image_size or (None, None)),
        *(record.latent_size or (None, None)),
        record.text_length,
        record.cls,
        record.group,
    )
    if not record.stacked:
        row = (record.key, record.origins[0], position, *facts, len(data), xxh3_64_intdigest(data))
        return IndexRows([(*row, None, None, None, None, *places)], record.scores)

    # A row is read as two ranges, each with its checksum: all that precedes the first row, and itself.
    header = npy.read_header(record.members[record.stacked])
    if starts[record.stacked] != max(starts.values()) or header.fortran:
        raise WdsgenError(f"the stacked {record.stacked} must be its record's last member, and in C order")
    view, shared = memoryview(data), starts[record.stacked] + header.length
    size, checksum = (header.total - header.length) // header.shape[0], xxh3_64_intdigest(view[:shared])
    values = []
    for i, origin in enumerate(record.origins):
        start = shared + i * size
        own = (i, start, size, xxh3_64_intdigest(view[start : start + size]))
        values.append((row_key(record.key, i), origin, position, *facts, shared, checksum, *own, *places))
    return IndexRows(values, record.scores)


class ShardIndex:
    """Collects the rows of one shard. The table's columns are what an `IndexWriter` takes."""

    def __init__(self, keys: Sequence[str]) -> None:
        spans = {f"{what}:{key}": pa.uint32() for key in keys for what in ("start", "bytes")}
        self._types = _COLUMNS | spans
        self._cells: list[Any] = []
        """Row after row."""
        self._offsets: list[int] = []
        self._scores: dict[str, dict[int, float]] = {}
        self._records = 0

    def add(self, rows: IndexRows, offset: int) -> None:
        for number, scores in enumerate(rows.scores, len(self._offsets)):
            for name, value in scores.items():
                self._scores.setdefault(name, {})[number] = value
        for row in rows.values:
            self._cells += row
            self._offsets.append(offset)
        self._records += 1

    def finish(self, name: str, size: int, checksum: str) -> tuple[Shard, pa.Table]:
        count, width = len(self._offsets), len(self._types)
        columns = {
            column: pa.array(self._cells[i::width], kind)
            for i, (column, kind) in enumerate(self._types.items())
        }
        columns["offset"] = pa.array(self._offsets, pa.uint64())
        for score, values in self._scores.items():
            columns[SCORE + score] = pa.array(map(values.get, range(count)), pa.float64())
        table = pa.table({column: array for column, array in columns.items() if array.null_count < count})
        return Shard(name, size, count, self._records, checksum), table


def table_bytes(table: pa.Table) -> bytes:
    """As an Arrow stream."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


class ShardWriter:
    def __init__(self, file: IO[bytes], keys: Sequence[str]) -> None:
        self.size = 0
        self._file = file
        self._hash = xxh3_64()
        self._index = ShardIndex(keys)

    def add(self, data: bytes, rows: IndexRows) -> None:
        self._index.add(rows, self.size)
        self._write(data)

    def finish(self, name: str) -> tuple[Shard, pa.Table]:
        self._write(tar.END)
        return self._index.finish(name, self.size, self._hash.hexdigest())

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)
