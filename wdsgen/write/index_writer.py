"""Writing a column group's index. The rows wait on disk, so memory grows by only a few bytes a sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.codecs.fields import Field, in_member_order
from wdsgen.codecs.metadata import META
from wdsgen.format import catalog, location_rows
from wdsgen.format.fragments import ColumnGroup, Fragment, Layout, Shard
from wdsgen.format.patches import write_rows
from wdsgen.format.paths import HOME
from wdsgen.format.runs import encode_runs
from wdsgen.format.sidefiles import write_side_file
from wdsgen.storage.location import Location
from wdsgen.storage.scratch import Scratch, ScratchRange
from wdsgen.write.shard import (
    MEMBER_COLUMNS,
    MOST_META_COLUMNS,
    RECORD_COLUMNS,
    SOURCE_POSITION,
    TOO_MUCH_META,
    table_bytes,
)

_LEADING = (
    "key",
    "origin",
    "width",
    "height",
    "latent_width",
    "latent_height",
    "text_length",
    "cls",
    "group",
)
"""The catalog's first columns, for those who look at it."""


class IndexWriter:
    """Takes the tables of a group's shards in order, and writes its catalog and locations to `folder`.

    A fragment's first group has the columns `key`, `origin` and `position`. A later group has none of them.
    """

    def __init__(self, root: Location, folder: str) -> None:
        self.shards: list[Shard] = []
        self.samples = 0
        self.class_count: int | None = None
        """The largest `cls` plus one."""
        self._root, self._folder = root, folder
        self._scratch = Scratch(root / HOME)
        self._tables: list[ScratchRange] = []
        self._schema = pa.schema([])
        self._key_size = 0
        self._key_limits: list[str] = []
        self._present: dict[str, int] = {}
        """By batch key, how many rows have the field."""

    def add(self, shard: Shard | None, table: pa.Table) -> None:
        """The table is not empty. Its positions need only sort into source order."""
        import pyarrow.compute as pc

        if shard:
            table = table.append_column("shard", pa.array(np.full(len(table), len(self.shards), np.uint32)))
            self.shards.append(shard)
        self._tables.append(self._scratch.append(table_bytes(table)))
        self._schema = pa.unify_schemas([self._schema, table.schema])
        self.samples += len(table)
        for name in table.column_names:
            if name.startswith("start:"):
                key = name.removeprefix("start:")
                self._present[key] = self._present.get(key, 0) + int(np.count_nonzero(_numbers(table[name])))
        if "key" in table.column_names:
            self._key_size = max(self._key_size, pc.max(pc.binary_length(table["key"])).as_py())
            limits = [*self._key_limits, *pc.min_max(table["key"]).as_py().values()]
            self._key_limits = [min(limits), max(limits)]
        if "cls" in table.column_names:
            count = pc.max(table["cls"]).as_py() + 1
            self.class_count = count if self.class_count is None else max(count, self.class_count)

    def tables(self) -> Iterator[pa.Table]:
        """Each shard's rows, with every column that any shard has."""
        for place in self._tables:
            table = pa.ipc.open_stream(self._scratch.read(place)).read_all()
            yield pa.concat_tables([self._schema.empty_table(), table], promote_options="default")

    def finish_fragment(self, fields: Sequence[Field], stacked: str | None) -> Fragment:
        """A new fragment, of which this is the first group."""
        least, greatest = self._key_limits
        return Fragment(self.samples, (self.finish(fields, stacked),), (least, greatest))

    def finish(
        self, fields: Sequence[Field], stacked: str | None = None, rows: np.ndarray | None = None
    ) -> ColumnGroup:
        """`rows` makes it a patch, whose entries are for those rows of its fragment."""
        fields = in_member_order(fields)
        layout = Layout(
            fields=tuple(fields),
            partial=tuple(
                one.key for one in fields if rows is not None or self._present[one.key] < self.samples
            ),
            key_size=self._key_size,
            stacked=stacked,
        )
        names = self._catalog_names()
        if TOO_MUCH_META in names or sum(name.startswith(META) for name in names) > MOST_META_COLUMNS:
            names = [name for name in names if name != TOO_MUCH_META and not name.startswith(META)]
            layout = replace(layout, lists_metadata=False)
        layout = replace(layout, columns=(*names, *(catalog.HAS + key for key in layout.partial)))

        write = partial(write_side_file, self._root, self._folder)
        group = ColumnGroup(
            layout, write("catalog.parquet", partial(self._fill_catalog, names, layout.partial))
        )
        if fields:
            page = location_rows.PAGE_ROWS * location_rows.location_dtype(layout).itemsize
            file = write("locations.bin", partial(self._fill_locations, layout), page)
            group = replace(group, locations=file, shards=tuple(self.shards))
        if self._key_size and (varying := layout.run_columns):
            parts = ([_numbers(table[name]) for name in varying] for table in self.tables())
            group = replace(group, runs=encode_runs(parts, self.samples))
        self._scratch.close()
        return group if rows is None else replace(group, rows=write_rows(self._root, self._folder, rows))

    def _catalog_names(self) -> list[str]:
        unlisted = {
            *RECORD_COLUMNS,
            *MEMBER_COLUMNS,
            "offset",
            SOURCE_POSITION,
            *([] if self._key_size else ["shard"]),
        }
        names = {name for name in self._schema.names if name.partition(":")[0] not in unlisted}
        return [*(name for name in _LEADING if name in names), *sorted(names.difference(_LEADING))]

    def _parts(self, rows: int) -> Iterator[tuple[int, pa.Table]]:
        """All rows, so many at a time, each part with the number of its first."""
        first, last, waiting = 0, 0, []
        for table in self.tables():
            waiting.append(table)
            last += len(table)
            while last - first >= rows:
                together = pa.concat_tables(waiting)
                yield first, together.slice(0, rows)
                first, waiting = first + rows, [together.slice(rows)]
        if first < self.samples:
            yield first, pa.concat_tables(waiting)

    def _source_ranks(self) -> np.ndarray:
        """Each row's place in the source's order."""
        name = SOURCE_POSITION if SOURCE_POSITION in self._schema.names else "position"
        positions = catalog.joined((table[name].to_numpy() for table in self.tables()), self.samples)
        order = np.argsort(positions, kind="stable")
        for first in range(0, len(order), catalog.PARTS):
            some = order[first : first + catalog.PARTS]
            positions[some] = np.arange(first, first + len(some))
        return positions

    def _fill_catalog(self, names: list[str], partial_keys: Sequence[str], file: IO[bytes]) -> None:
        ranks = self._source_ranks() if "position" in names else None
        flags = [pa.field(catalog.HAS + key, pa.bool_()) for key in partial_keys]
        schema = pa.schema([*map(self._schema.field, names), *flags])
        repetitive = [one.name for one in schema if one.type == pa.int32() or one.name == "cls"]
        with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=repetitive) as writer:
            for first, part in self._parts(catalog.PARTS):
                columns = {name: part[name] for name in names}
                if ranks is not None:
                    columns["position"] = pa.array(ranks[first : first + len(part)])
                for key in partial_keys:  # true or null, so that an earlier group's value shows through
                    is_absent = _numbers(part[f"start:{key}"]) == 0
                    columns[catalog.HAS + key] = pa.array(~is_absent, mask=is_absent)
                writer.write_table(pa.table(columns, schema), catalog.PARTS)

    def _fill_locations(self, layout: Layout, file: IO[bytes]) -> None:
        dtype = location_rows.location_dtype(layout)
        for first, part in self._parts(16 * location_rows.PAGE_ROWS):
            rows = np.zeros(len(part), dtype)
            rows["group"] = np.arange(first, first + len(part))  # without groups, each sample is its own
            if layout.key_size:
                rows["key"] = part["key"].cast(pa.binary()).to_pylist()
            for name in set(dtype.names or ()) & set(part.column_names) - {"key"}:
                rows[name] = _numbers(part[name])
            for i, key in enumerate(layout.keys):
                for what in MEMBER_COLUMNS:
                    rows[what][:, i] = _numbers(part[f"{what}:{key}"])
            file.write(location_rows.encode_rows(rows, first))


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """A column's numbers, with 0 for null."""
    return (column.fill_null(0) if column.null_count else column).to_numpy()


def write_columns(
    root: Location,
    folder: str,
    columns: Mapping[str, pa.Array | pa.ChunkedArray],
    rows: np.ndarray | None = None,
) -> ColumnGroup:
    """A column group without tars. The columns have a value or a null for each row, or for each of `rows`."""
    index = IndexWriter(root, folder)
    index.add(None, pa.table(columns))
    return index.finish((), rows=rows)
