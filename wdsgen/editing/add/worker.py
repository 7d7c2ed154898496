"""What a worker of `add` does: get the values of a run of a fragment's rows, and write them as one tar."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field, parse_field_name
from wdsgen.codecs.tensor import npy
from wdsgen.editing.add.pictures import fitted_record
from wdsgen.editing.add.values import as_field, as_score, check_names
from wdsgen.format.paths import HOME
from wdsgen.jobs.receipts import ListedShard, Receipt
from wdsgen.jobs.runner import Slot
from wdsgen.read.collate import DecodeOptions, to_tensors
from wdsgen.read.table import Table
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.webdataset.samples import stored_format
from wdsgen.storage.scratch import Scratch, ScratchRange
from wdsgen.write.field_check import fields_of
from wdsgen.write.records import key_fault
from wdsgen.write.shard import IndexRows, index_rows, write_shard

ROW = "row_in_split"
"""In a receipt's tables: which row each value is for."""

Function = Callable[[dict[str, Any]], Mapping[str, Any]]
Values = Iterator[tuple[int, str, dict[str, Any]]]
"""Each sample's row, its key, and its values by name."""

_MOST_THREADS = 8


class Adding(NamedTuple):
    """What all `AddJob`s share."""

    tables: Mapping[str, Table]
    function: Function | None
    decoding: Mapping[str, DecodeOptions]
    """How the samples of each split are decoded for the function."""
    folder: str


class AddJob(NamedTuple):
    """Gets the values of some rows. Its receipt has a tar of the fields, and a table for each score."""

    split: str
    fragment: int
    batches: Sequence[np.ndarray]
    """Its rows, as the function gets them."""
    fingerprint: str
    given: Mapping[str, Any] | None = None
    """In place of a function: a table's columns, with a value for each of the rows."""

    @property
    def size(self) -> int:
        return sum(map(len, self.batches))

    def run(self, adding: Adding, slot: Slot) -> Receipt:
        table, size = adding.tables[self.split], self.size
        found = self._called(adding, slot.cores) if adding.function else self._given(table)
        with closing(Scratch(table.root / HOME)) as scratch:
            output = _Output(table, scratch)
            for done, (row, key, values) in enumerate(found):
                slot.note(done / size)
                output.add(row, key, values)
            return output.finish(adding.folder)

    def _given(self, table: Table) -> Values:
        [rows] = self.batches
        keys = table.reader.locate(rows, ()).keys.tolist()
        columns = {name: _cells(column) for name, column in (self.given or {}).items()}
        for i, (row, key) in enumerate(zip(rows.tolist(), keys, strict=True)):
            yield row, key.decode(), {name: cells[i] for name, cells in columns.items()}

    def _called(self, adding: Adding, cores: int) -> Values:
        import torch

        table, function = adding.tables[self.split], adding.function or dict

        def read(rows: np.ndarray) -> dict[str, Any]:
            return table.reader.read_batch(rows, adding.decoding[self.split], sparing=True)

        threads = min(cores, cpu_count(), _MOST_THREADS)
        with closing(ordered_map(read, self.batches, threads=threads, ahead=threads + 1)) as batches:
            for rows, batch in zip(self.batches, batches, strict=True):
                keys = list(batch["__key__"])
                with torch.no_grad():
                    columns = _columns(function(to_tensors(batch)), keys)
                for i, (row, key) in enumerate(zip(rows.tolist(), keys, strict=True)):
                    yield row, key, {name: values[i] for name, values in columns.items()}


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


def _columns(output: Any, keys: Sequence[str]) -> dict[str, Sequence[Any]]:
    """What a function gave for one batch, checked."""
    where = f"For the batch of {len(keys)} that starts with {keys[0]!r}, the function gave"
    if not isinstance(output, Mapping) or not output or not all(isinstance(name, str) for name in output):
        raise WdsgenError(f'{where} {output!r:.60}. Return a dict such as {{"aesthetic": scores}}.')
    columns = {}
    for name, values in output.items():
        values = _on_cpu(values)
        is_sequence = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.ndim)
        if not is_sequence or len(values) != len(keys):
            found = f"{len(values)} values" if is_sequence else f"one {type(values).__name__}"
            raise WdsgenError(f"{where} {found} as {name}. Return one for each sample. The set is as it was.")
        # Slices, as numpy has no scalar for bfloat16.
        is_numeric = isinstance(values, np.ndarray) and values.dtype.kind not in "OSU"
        columns[name] = [values[i, ...] if is_numeric else _on_cpu(values[i]) for i in range(len(keys))]
    return dict(columns)


def _on_cpu(value: Any) -> Any:
    return npy.to_array(value) if npy.is_tensor(value) else value


class _Output:
    """Checks each sample's values, and keeps its record on disk until the job's can be written in order."""

    def __init__(self, table: Table, scratch: Scratch) -> None:
        self._table, self._scratch = table, scratch
        image = table.schema.member_names.get("image")
        self._options = StoreOptions(image_format=stored_format(image) if image else None)
        self._scores: dict[str, dict[int, float]] = {}
        self._fields: dict[str, Field] = {}
        self._keys: list[str] = []
        self._records: dict[int, tuple[ScratchRange, IndexRows]] = {}
        self._receipt = Receipt()
        self._checked: set[tuple[str, ...]] = set()

    def add(self, row: int, key: str, values: Mapping[str, Any]) -> None:
        sample: dict[str, Any] = {}
        try:
            for name, value in values.items():
                if value is not None and (score := as_score(name, value)) is not None:
                    self._scores.setdefault(name, {})[row] = score
                elif value is not None:
                    sample.update([as_field(name, value, self._table.schema.member_names)])
        except WdsgenError as error:
            raise self._error(key, error) from None
        if (names := (*self._scores, "", *sample)) not in self._checked:
            check_names(self._table, self._scores, [parse_field_name(name)[0] for name in sample])
            self._checked.add(names)
        try:
            if sample:
                self._add_record(row, key, sample)
        except WdsgenError as error:
            raise self._error(key, error) from None

    def _add_record(self, row: int, key: str, sample: dict[str, Any]) -> None:
        # Another tool's keys need not be fit for a tar of ours, and only the row ties a record to its sample.
        key = f"{row:09d}" if key_fault(key) or len(key) > 64 else key
        record = fitted_record(self._table, row, sample, key, self._options)
        for field in fields_of(record):
            known = self._fields.get(field.key) or self._table.schema.fields.get(field.key, field)
            if cause := known.mismatch(field):
                raise WdsgenError(cause)
            if field.key not in self._fields:
                self._keys.append(field.key)
            self._fields[field.key] = self._fields.get(field.key, field).merged(field)
        data, starts = record.packed()
        self._records[row] = (self._scratch.append(data), index_rows(record, data, starts, self._keys, row))
        self._receipt.counts.update(record.notes)

    def finish(self, folder: str) -> Receipt:
        table, receipt = self._table, self._receipt
        if rows := sorted(self._records):
            records = ((self._scratch.read(self._records[row][0]), self._records[row][1]) for row in rows)
            shard, index = write_shard(table.root, folder, self._keys, records)
            index = index.drop_columns(["key", "origin", "position"]).append_column(ROW, pa.array(rows))
            receipt.shards.append(ListedShard(table.name, shard, index))
            receipt.fields[table.name] = list(self._fields.values())
        for name, scores in self._scores.items():
            receipt.tables.append(pa.table([list(scores), list(scores.values())], [ROW, name]))
        return receipt

    def _error(self, key: str, cause: WdsgenError) -> WdsgenError:
        return WdsgenError(
            f"Sample {key!r} of {self._table} cannot get its values: {cause}. The set is as it was."
        )
