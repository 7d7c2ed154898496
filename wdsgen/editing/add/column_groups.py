"""From the scores and tars that `add` has made to the column groups of each fragment."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from wdsgen.codecs.fields import Field, merge_fields
from wdsgen.codecs.metadata import SCORE
from wdsgen.editing.add.values import check_names
from wdsgen.editing.add.worker import ROW
from wdsgen.editing.matching import by_fragment
from wdsgen.format.catalog import Catalog
from wdsgen.format.change import SplitChange, adding_groups
from wdsgen.format.fragments import ColumnGroup
from wdsgen.jobs.receipts import Receipt
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.index_writer import IndexWriter, write_columns


class NewGroups:
    """Collects what is added to one split. Receipts must come in the order of their rows.

    Attributes:
        has_value: For each row, whether it got anything.
        keys: The batch keys of the fields so far.
    """

    def __init__(self, table: Table, folder: str) -> None:
        self._table, self._folder = table, folder
        self.has_value = np.zeros(table.split.rows, bool)
        self.class_count: int | None = None
        self._scores: dict[str, np.ndarray] = {}
        self._all_fields: list[Field] = []
        self._groups: dict[int, list[ColumnGroup]] = {}
        self._open: tuple[int, IndexWriter] | None = None
        self._fields: list[Field] = []

    @property
    def keys(self) -> list[str]:
        return [field.key for field in self._all_fields]

    def add_scores(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        """NaN is no value."""
        if (is_given := ~np.isnan(values)).any():
            if name not in self._scores:
                self._scores[name] = np.full(self._table.split.rows, np.nan)
            self._scores[name][rows] = values
            self.has_value[rows[is_given]] = True

    def add(self, fragment: int, receipt: Receipt) -> None:
        for scores in receipt.tables:
            self.add_scores(scores.column_names[1], scores[0].to_numpy(), scores[1].to_numpy())
        for split, shard, index in receipt.shards:
            if not self._open or self._open[0] != fragment:
                self._finish_group()
                self._open = (fragment, IndexWriter(self._table.root, self._folder))
            try:
                self._all_fields = merge_fields([*self._all_fields, *receipt.fields[split]])
            except WdsgenError as error:
                raise WdsgenError(
                    f"The values for {self._table} differ: {error}. The set is as it was."
                ) from None
            self._fields = merge_fields([*self._fields, *receipt.fields[split]])
            writer, rows = self._open[1], index[ROW].to_numpy()
            self.has_value[rows] = True
            # A row of nulls stands for each sample in between that got nothing.
            within = rows - self._table.catalog.starts[fragment] - writer.samples
            places = np.full(within[-1] + 1, -1)
            places[within] = np.arange(len(within))
            writer.add(shard, index.drop_columns(ROW).take(pa.array(places, mask=places < 0)))

    def change(self, inputs: Sequence[str]) -> SplitChange:
        """Write the indexes. `inputs` are the batch keys that the values were made from."""
        table = self._table
        self._finish_group()
        check_names(table, self._scores, self.keys)
        for number in by_fragment(table, np.flatnonzero(self.has_value)):
            if columns := self._score_columns(number):
                self._groups.setdefault(number, []).append(write_columns(table.root, self._folder, columns))
        change = SplitChange(self._folder, added={name: list(inputs) for name in (*self.keys, *self._scores)})
        for number, groups in self._groups.items():
            change.edits[table.fragments[number].id] = adding_groups(
                table.root, table.fragments[number], groups
            )
        return change

    def _finish_group(self) -> None:
        if self._open:
            number, writer = self._open
            if rest := self._table.fragments[number].rows - writer.samples:
                writer.add(None, pa.table({"size": pa.nulls(rest, pa.uint32())}))
            self._groups[number] = [writer.finish(self._fields)]
            if writer.class_count is not None:
                self.class_count = max(self.class_count or 0, writer.class_count)
        self._open, self._fields = None, []

    def _score_columns(self, number: int) -> dict[str, pa.Array]:
        """With a sample's earlier score where it gets no new one, so that the earlier group can go."""
        table, columns = self._table, {}
        own = slice(*table.catalog.starts[number : number + 2])
        for name, scores in self._scores.items():
            values = scores[own]
            if not (is_absent := np.isnan(values)).all():
                if is_absent.any():
                    earlier = Catalog(table.root, table.fragments[number : number + 1]).column(SCORE + name)
                    values = np.where(is_absent, earlier, values)
                columns[SCORE + name] = pa.array(values, mask=np.isnan(values))
        return columns
