"""From the values that a change gives to a split's samples to the column groups of each fragment."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from wdsgen.codecs.fields import Field, merge_fields
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.variants import is_variant
from wdsgen.editing.add.worker import ROW
from wdsgen.editing.matching import by_fragment
from wdsgen.format.catalog import Catalog
from wdsgen.format.change import Edit, adding_groups
from wdsgen.format.fragments import ColumnGroup
from wdsgen.jobs.receipts import Receipt
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.index_writer import IndexWriter, write_columns
from wdsgen.write.shard import catalog_type


class NewGroups:
    """Collects what is added to one split. Receipts must come in the order of their rows.

    Its arrays have an entry for each of the split's rows.

    Attributes:
        is_done: Whether the maker of the values has dealt with the row, even if it gave nothing.
        checksums: By a field's batch key, the checksum of each row's new member, or 0.
        is_given: By a column's name, whether the row has a new value.
    """

    def __init__(self, table: Table, folder: str) -> None:
        self.table, self._folder = table, folder
        self.is_done = np.zeros(table.split.rows, bool)
        self.checksums: dict[str, np.ndarray] = {}
        self.is_given: dict[str, np.ndarray] = {}
        self.class_count: int | None = None
        self._columns: dict[str, np.ndarray] = {}
        self._all_fields: list[Field] = []
        self._groups: dict[int, list[ColumnGroup]] = {}
        self._open: tuple[int, IndexWriter, list[np.ndarray]] | None = None
        self._fields: list[Field] = []

    @property
    def keys(self) -> list[str]:
        """The batch keys of the fields so far, with their variants."""
        return [field.key for field in self._all_fields]

    @property
    def scores(self) -> list[str]:
        return [name.removeprefix(SCORE) for name in self._columns if name.startswith(SCORE)]

    @property
    def written(self) -> dict[str, np.ndarray]:
        """By the name of each field, score and other value: whether the row has a new one."""
        fields = {key: checksums != 0 for key, checksums in self.checksums.items()}
        names = [name for name in self._columns if name.startswith(SCORE) or ":" not in name]
        return fields | {name.removeprefix(SCORE): self.is_given[name] for name in names}

    def set_column(self, name: str, rows: np.ndarray, values: np.ndarray | float) -> None:
        """`rows` are numbers or a mask."""
        if rows.any() if rows.dtype == bool else len(rows):
            if name not in self._columns:
                self._columns[name] = np.zeros(len(self.is_done), str(catalog_type(name)))
                self.is_given[name] = np.zeros(len(self.is_done), bool)
            self._columns[name][rows], self.is_given[name][rows] = values, True

    def add_scores(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        """NaN is no value."""
        is_given = ~np.isnan(values)
        self.set_column(SCORE + name, rows[is_given], values[is_given])

    def add(self, fragment: int, receipt: Receipt) -> None:
        done, *columns = receipt.tables
        self.is_done[done[ROW].to_numpy()] = True
        for column in columns:
            self.set_column(column.column_names[1], column[0].to_numpy(), column[1].to_numpy())
        for split, shard, index in receipt.shards:
            if not self._open or self._open[0] != fragment:
                self._finish_group()
                self._open = (fragment, IndexWriter(self.table.root, self._folder), [])
            try:
                self._all_fields = merge_fields([*self._all_fields, *receipt.fields[split]])
            except WdsgenError as error:
                raise WdsgenError(
                    f"The values for {self.table} differ: {error}. The set is as it was."
                ) from None
            self._fields = merge_fields([*self._fields, *receipt.fields[split]])
            rows = index[ROW].to_numpy()
            for key in (field.key for field in receipt.fields[split] if not is_variant(field.key)):
                checksums = self.checksums.setdefault(key, np.zeros(len(self.is_done), np.uint64))
                checksums[rows] = index[f"member_checksum:{key}"].to_numpy()
            self._open[1].add(shard, index.drop_columns(ROW))
            self._open[2].append(rows - self.table.catalog.starts[fragment])

    def edits(self, reads: Collection[str], dropped: Collection[str]) -> dict[str, Edit]:
        """Write the indexes. The arguments are those of `adding_groups`."""
        table = self.table
        self._finish_group()
        has_columns = np.logical_or.reduce([np.zeros(len(self.is_done), bool), *self.is_given.values()])
        for number in by_fragment(table, np.flatnonzero(has_columns)):
            self._groups.setdefault(number, []).append(self._column_group(number, has_columns))
        live = table.catalog.live_rows() if self.checksums else np.arange(0)
        renewed = [key for key, checksums in self.checksums.items() if checksums[live].all()]
        return {
            table.fragments[number].id: adding_groups(
                table.root,
                self._folder,
                table.fragments[number],
                groups,
                reads=reads,
                renewed=renewed,
                dropped=dropped,
            )
            for number, groups in self._groups.items()
        }

    def _finish_group(self) -> None:
        if self._open:
            number, writer, parts = self._open
            is_whole = writer.samples == self.table.fragments[number].rows
            self._groups[number] = [
                writer.finish(self._fields, rows=None if is_whole else np.concatenate(parts))
            ]
            if writer.class_count is not None:
                self.class_count = max(self.class_count or 0, writer.class_count)
        self._open, self._fields = None, []

    def _column_group(self, number: int, has_columns: np.ndarray) -> ColumnGroup:
        """A patch for a few rows. Otherwise whole columns with the earlier values, so that those can go."""
        import pyarrow.compute as pc

        table = self.table
        own = slice(*table.catalog.starts[number : number + 2])
        columns = {
            name: pa.array(values[own], mask=~self.is_given[name][own])
            for name, values in self._columns.items()
            if self.is_given[name][own].any()
        }
        rows = np.flatnonzero(has_columns[own])
        if 8 * len(rows) < table.fragments[number].rows:
            columns = {name: column.take(rows) for name, column in columns.items()}
            return write_columns(table.root, self._folder, columns, rows)
        earlier = Catalog(table.root, table.fragments[number : number + 1])
        for name in columns.keys() & set(earlier.names):
            columns[name] = pc.coalesce(columns[name], earlier.arrow(name).cast(columns[name].type))
        return write_columns(table.root, self._folder, columns)
