"""What a worker of `add` does: get the values of a run of a fragment's rows, and write them as one tar."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field, parse_field_name
from wdsgen.codecs.metadata import META, SCORE
from wdsgen.editing.add.pictures import fitted_record
from wdsgen.editing.add.values import LISTING, as_sample, check_names, settle_captions, touches_captions
from wdsgen.format.paths import HOME
from wdsgen.jobs.receipts import ListedShard, Receipt
from wdsgen.jobs.runner import Slot
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.webdataset.samples import stored_format
from wdsgen.storage.scratch import Scratch, ScratchRange
from wdsgen.write.field_check import fields_of
from wdsgen.write.records import key_fault, make_record
from wdsgen.write.sample import Sample
from wdsgen.write.shard import IndexRows, catalog_type, index_rows, write_shard

ROW = "row_in_split"
"""In a receipt's tables: which row each value is for."""

Values = Iterator[tuple[int, str, dict[str, Any] | Sample]]
"""Each sample's row, its key, and its values by name. A model's come as a `Sample`, ready to store."""

_AT_ONCE = 256


class Maker(Protocol):
    """Where values come from: a table, a function, a captioner or models. It goes to each worker once."""

    def values(self, table: Table, job: "AddJob", cores: int, counts: Counter[str]) -> Values:
        """The job's rows, in any order. A row that is left out stays pending."""


class Adding(NamedTuple):
    """What all `AddJob`s share."""

    tables: Mapping[str, Table]
    maker: Maker
    folder: str
    dtype: str | None = None


class AddJob(NamedTuple):
    """Gets the values of some rows.

    Its receipt has a tar of the fields, a table of the rows that were dealt with, and one for each column.
    """

    split: str
    fragment: int
    batches: Sequence[np.ndarray]
    """Its rows, as the maker gets them."""
    fingerprint: str
    given: Mapping[str, Any] | None = None
    """For `GivenValues`: columns with a value for each of the rows."""

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate(self.batches)

    @property
    def size(self) -> int:
        return sum(map(len, self.batches))

    def run(self, adding: Adding, slot: Slot) -> Receipt:
        table, size, done = adding.tables[self.split], self.size, 0
        with closing(Scratch(table.root / HOME)) as scratch:
            output = _Output(table, scratch, adding.dtype)
            found = adding.maker.values(table, self, slot.cores, output.counts)
            for row, key, values in _with_caption_lists(table, found):
                slot.note((done := done + 1) / size)
                output.add(row, key, values)
            return output.finish(adding.folder)


class GivenValues:
    """The values of a table or an edit, which come with each job."""

    def values(self, table: Table, job: AddJob, cores: int, counts: Counter[str]) -> Values:
        keys = table.reader.locate(job.rows, ()).keys.tolist()
        columns = {name: _cells(column) for name, column in (job.given or {}).items()}
        for i, (row, key) in enumerate(zip(job.rows.tolist(), keys, strict=True)):
            yield row, key.decode(), {name: cells[i] for name, cells in columns.items()}


def _with_caption_lists(table: Table, found: Values) -> Values:
    """Where a sample gets a caption or a list of them, its metadata must list the same."""
    waiting: list[tuple[int, str, dict[str, Any]]] = []

    def settled() -> Values:
        rows = np.array([row for row, _, _ in waiting])
        for (row, key, values), stored in zip(
            waiting, table.reader.read_raw(rows, ["caption", "meta"]), strict=True
        ):
            try:
                yield row, key, settle_captions(values, stored, table.schema.member_names)
            except WdsgenError as error:
                raise _unusable(table, key, error) from None
        waiting.clear()

    for row, key, values in found:
        if isinstance(values, Sample) or not touches_captions(values, table.schema.fields):
            yield row, key, values
            continue
        waiting.append((row, key, values))
        if len(waiting) == _AT_ONCE:
            yield from settled()
    if waiting:
        yield from settled()


def _unusable(table: Table, key: str, cause: WdsgenError) -> WdsgenError:
    return WdsgenError(f"Sample {key!r} of {table} cannot get its values: {cause}. The set is as it was.")


def _cells(column: Any) -> Sequence[Any]:
    """A table's lists of numbers become arrays of the column's own dtype."""
    if isinstance(column, list):
        return column
    kind = column.type
    while hasattr(kind, "value_type") and not pa.types.is_dictionary(kind):
        kind = kind.value_type
    cells = column.to_pylist()
    if kind == column.type or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return cells
    try:
        return [None if cell is None else np.array(cell, kind.to_pandas_dtype()) for cell in cells]
    except (ValueError, TypeError):  # not a tensor, and so stored as JSON
        return cells


class _Output:
    """Checks each sample's values, and keeps its record on disk until the job's can be written in order."""

    def __init__(self, table: Table, scratch: Scratch, dtype: str | None) -> None:
        self._table, self._scratch = table, scratch
        image = table.schema.member_names.get("image")
        self._options = StoreOptions(dtype, image_format=stored_format(image) if image else None)
        self._columns: dict[str, dict[int, float]] = {}
        self._rows: list[int] = []
        self._fields: dict[str, Field] = {}
        self._keys: list[str] = []
        self._records: dict[int, tuple[ScratchRange, IndexRows]] = {}
        self._receipt = Receipt()
        self.counts = self._receipt.counts
        self._checked: set[tuple[str, ...]] = set()

    def add(self, row: int, key: str, values: Mapping[str, Any] | Sample) -> None:
        self._rows.append(row)
        try:
            sample = values if isinstance(values, Sample) else as_sample(values, self._table)
        except WdsgenError as error:
            raise _unusable(self._table, key, error) from None
        for name, value in sample.columns.items():
            self._columns.setdefault(name, {})[row] = value
        if (
            not isinstance(values, Sample)
            and (names := (*self._columns, "", *sample.fields)) not in self._checked
        ):
            scores = [name.removeprefix(SCORE) for name in self._columns if name.startswith(SCORE)]
            keys = {parse_field_name(name)[0] for name in sample.fields}
            check_names(self._table, scores, keys - {"meta"} if LISTING in values else keys)
            self._checked.add(names)
        self.counts.update(sample.notes)
        try:
            if sample.fields:
                self._add_record(row, key, sample.fields, is_fitted=sample is values)
        except WdsgenError as error:
            raise _unusable(self._table, key, error) from None

    def _add_record(self, row: int, key: str, sample: dict[str, Any], *, is_fitted: bool) -> None:
        # Another tool's keys need not be fit for a tar of ours, and only the row ties a record to its sample.
        key = f"{row:09d}" if key_fault(key) or len(key) > 64 else key
        if is_fitted:
            record = make_record(Sample(sample), key, "", self._options)
        else:
            record = fitted_record(self._table, row, sample, key, self._options)
        # The metadata's numbers are as they were, and must not hide scores that were added since.
        record.columns = {
            name: one for name, one in record.columns.items() if not name.startswith((SCORE, META))
        }
        stored = {} if is_fitted else self._table.schema.fields
        for field in fields_of(record):
            known = self._fields.get(field.key) or stored.get(field.key, field)
            if cause := known.mismatch(field):
                raise WdsgenError(cause)
            if field.key not in self._fields:
                self._keys.append(field.key)
            self._fields[field.key] = self._fields.get(field.key, field).merged(field)
        data, starts = record.packed()
        self._records[row] = (
            self._scratch.append(bytes(data)),
            index_rows(record, data, starts, self._keys, row),
        )
        self._receipt.counts.update(record.notes)

    def finish(self, folder: str) -> Receipt:
        table, receipt = self._table, self._receipt
        if rows := sorted(self._records):
            records = ((self._scratch.read(self._records[row][0]), self._records[row][1]) for row in rows)
            shard, index = write_shard(table.root, folder, self._keys, records)
            index = index.drop_columns(["key", "origin", "position"]).append_column(ROW, pa.array(rows))
            receipt.shards.append(ListedShard(table.name, shard, index))
            receipt.fields[table.name] = list(self._fields.values())
        receipt.tables.append(pa.table({ROW: pa.array(self._rows, pa.int64())}))
        for name, values in self._columns.items():
            column = pa.array(list(values.values()), catalog_type(name))
            receipt.tables.append(pa.table([list(values), column], [ROW, name]))
        return receipt
