"""The catalog: the part of the index that plans and queries use, read a column at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.format.fragments import PLACE, SOURCE_PLACE, ColumnGroup, Fragment, first_places
from wdsgen.format.runs import decode_runs
from wdsgen.format.sidefiles import ReplacedError, SideFileReader
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

HAS = "has:"
"""The prefix of the column that says which rows have a field that others lack."""
PARTS = 1 << 17
"""The rows in each row group of a catalog."""

Constant = Callable[[ColumnGroup], Any]
"""Gives the value of a column for all rows of a group, where its layout tells that, or None."""

_CAPTIONS_AT_ONCE = 1 << 14
_KEPT_BYTES = 32 << 20
_KEPT_COLUMN_BYTES = 256 << 20


class Catalog:
    """Some fragments' catalogs as one table. Rows are numbered in stored order, deleted ones included."""

    def __init__(self, root: Location, fragments: Sequence[Fragment], cache: Cache | None = None) -> None:
        self._root, self._fragments, self._cache = root, fragments, cache
        self.starts = np.cumsum([0, *(fragment.rows for fragment in fragments)])
        """Each fragment's first row, and then the number of rows."""
        self._small_files: dict[str, bytes] = {}
        self._room = _KEPT_BYTES
        self._cells: tuple[tuple[str, int, int] | None, Any] = (None, None)
        self.keeps_columns = False
        """Whether the columns that are read stay in memory, since many views will ask for the same."""
        self.forget_columns()

    def forget_columns(self) -> None:
        self._columns: dict[tuple[str, str], list[pa.Array]] = {}
        self._column_room = _KEPT_COLUMN_BYTES

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for group in self._distinct_groups for name in self._names_in(group)))

    @cached_property
    def _distinct_groups(self) -> list[ColumnGroup]:
        """One column group for each layout, which answers for all the groups that have it."""
        groups = {id(group.layout): group for fragment in self._fragments for group in fragment.groups}
        return list(groups.values())

    def deleted_rows(self) -> np.ndarray:
        """The rows that this version leaves out, in ascending order."""
        numbers = [
            number for number, fragment in enumerate(self._fragments) if fragment.samples < fragment.rows
        ]
        lists = self._map(lambda n: self._fragments[n].deleted_rows(self._root, self._cache), numbers)
        parts = (rows.astype(np.int64) + self.starts[n] for n, rows in zip(numbers, lists, strict=True))
        return np.concatenate([np.empty(0, np.int64), *parts])

    def live_rows(self) -> np.ndarray:
        return np.delete(np.arange(self.starts[-1]), self.deleted_rows())

    def column(self, name: str, constant: Constant = lambda group: None) -> np.ndarray:
        """A number that a row lacks is NaN, and anything else None."""
        # A part at a time, since Arrow's allocator is slow to give back what a whole column would take.
        column = joined(map(_as_numpy, self.parts(name, constant)), int(self.starts[-1]))
        if name == "position":
            return self._placed(column, first_places(self._fragments), SOURCE_PLACE)
        if name == "shard" and len(self._fragments) > 1:  # each fragment counts from 0
            firsts = np.cumsum([0, *(len(fragment.groups[0].shards) for fragment in self._fragments)])
            column += np.repeat(firsts[:-1], np.diff(self.starts)).astype(column.dtype)
        return column

    @cached_property
    def has_places(self) -> bool:
        """Whether the order that plans start from may differ from the stored order."""
        if not any(PLACE in (group.layout.columns or ()) for group in self._distinct_groups):
            return False
        return any(fragment.has_places for fragment in self._fragments)

    def places(self) -> np.ndarray:
        """Each row's place in that order. A sample that was written anew has its predecessor's."""
        shifts = first_places(self._fragments) - self.starts[:-1]
        return self._placed(np.arange(self.starts[-1]), shifts.tolist(), PLACE)

    def _placed(self, numbers: np.ndarray, shifts: Sequence[int], name: str) -> np.ndarray:
        """Shift each fragment's numbers, and replace those for which this column has a value."""
        for fragment, start, shift in zip(self._fragments, self.starts, shifts, strict=False):
            own = numbers[start : start + fragment.rows]
            if shift:
                own += shift
            if fragment.has_places:
                taken = self._open(fragment.groups[0]).read([name], use_threads=False)[name]
                values = taken.fill_null(-1).to_numpy()
                np.copyto(own, values, where=values >= 0)
        return numbers

    def runs(self, columns: Mapping[str, Constant]) -> np.ndarray | None:
        """int32 [runs, 1 + columns], as `find_runs` gives them, if the manifest alone tells these columns."""
        later = {id(one.layout): one.layout for fragment in self._fragments for one in fragment.groups[1:]}
        if any(name in (layout.columns or ()) for layout in later.values() for name in columns):
            return None
        parts = []
        for _, adjacent in groupby(self._fragments, _kind_of_runs):
            fragments = list(adjacent)
            group = fragments[0].groups[0]
            layout, stored = group.layout, None
            if group.runs:
                encoded = (fragment.groups[0].runs or "" for fragment in fragments)
                stored = np.concatenate([decode_runs(one, len(layout.run_columns)) for one in encoded])
            lengths = [fragment.rows for fragment in fragments] if stored is None else stored[:, 0]
            part = np.empty((len(lengths), 1 + len(columns)), np.int32)
            part[:, 0] = lengths
            for i, (name, constant) in enumerate(columns.items(), 1):
                if stored is not None and name in layout.run_columns:
                    part[:, i] = stored[:, 1 + layout.run_columns.index(name)]
                elif (value := constant(group)) is not None:
                    part[:, i] = value
                else:
                    return None
            parts.append(part)
        return np.concatenate(parts)

    def arrow(self, name: str) -> pa.ChunkedArray:
        """A column as it is stored, with its nulls."""
        parts = list(self.parts(name))
        kind = next((part.type for part in parts if part.type != pa.null()), pa.null())
        return pa.chunked_array([part if part.type == kind else part.cast(kind) for part in parts], kind)

    def cell(self, name: str, row: int) -> Any:
        """One value of a column that every row has, such as `origin`."""
        number = int(np.searchsorted(self.starts, row, "right")) - 1
        part, within = divmod(row - int(self.starts[number]), PARTS)
        place, values = self._cells
        if place != (name, number, part):  # kept, or a loop over the rows would be quadratic
            fragment = self._fragments[number]
            if any(name in (group.layout.columns or ()) for group in fragment.groups[1:]):
                values = Catalog(self._root, [fragment], self._cache).arrow(name).slice(part * PARTS, PARTS)
            else:
                values = self._part(fragment.groups[0], self._open(fragment.groups[0]), part, name)
            self._cells = ((name, number, part), values)
        return values[within].as_py()

    def parts(self, name: str, constant: Constant = lambda group: None) -> Iterator[pa.Array]:
        """A column in parts, each read when it is asked for. A part of nulls may have no type."""

        @lru_cache(16)
        def repeated(value: int, rows: int) -> pa.Array:
            return pa.Array.from_buffers(
                pa.int32(), rows, [None, pa.py_buffer(np.full(rows, value, np.int32))]
            )

        def parts_of(fragment: Fragment) -> Iterable[pa.Array]:
            layers = [parts for group in fragment.groups if (parts := layer(group, fragment.rows))]
            if len(layers) < 2:
                return layers[0] if layers else [pa.nulls(fragment.rows)]
            return _overlaid(layers[0], [pa.chunked_array(list(parts)) for parts in layers[1:]])

        def layer(group: ColumnGroup, rows: int) -> Iterable[pa.Array] | None:
            if (value := constant(group)) is not None:  # so that a plan opens no catalog of such a group
                return [repeated(value, rows)]
            if name not in self._names_in(group):
                return None
            if group.rows:
                values = pa.chunked_array(list(self._chunks(group, name)))
                return _spread(values, self._patched_rows(group), rows).chunks
            return self._chunks(group, name)

        for parts in self._map(parts_of, self._fragments):
            yield from parts

    def _chunks(self, group: ColumnGroup, name: str) -> Iterable[pa.Array]:
        def read() -> Iterable[pa.Array]:
            file = self._open(group)
            if name == "caption":
                return self._captions(group, file)
            parts = (self._part(group, file, number, name) for number in range(file.num_row_groups))
            return (chunk for part in parts for chunk in part.chunks)

        return self._kept((group.catalog.name, name), read)

    def _captions(self, group: ColumnGroup, file: pq.ParquetFile) -> Iterator[pa.Array]:
        """In short parts, since reading a whole row group of them takes several times their size."""
        for number in range(file.num_row_groups):
            done = 0
            while True:
                try:
                    batches = file.iter_batches(_CAPTIONS_AT_ONCE, [number], ["caption"], use_threads=False)
                    for batch in islice(batches, done, None):
                        done += 1
                        yield batch[0]
                    break
                except ReplacedError:  # by a file with the same row groups
                    file = self._open(group)

    def _part(self, group: ColumnGroup, file: pq.ParquetFile, number: int, name: str) -> pa.ChunkedArray:
        try:
            return file.read_row_group(number, [name], use_threads=False)[name]
        except ReplacedError:  # by a file with the same row groups
            return self._part(group, self._open(group), number, name)

    def _patched_rows(self, group: ColumnGroup) -> np.ndarray:
        def read() -> list[pa.Array]:
            rows = group.patched_rows(self._root, self._cache)
            return [pa.Array.from_buffers(pa.uint32(), len(rows), [None, pa.py_buffer(rows)])]

        [rows] = self._kept((group.rows.name if group.rows else "", ""), read)
        return _as_numpy(rows)

    def _kept(self, key: tuple[str, str], read: Callable[[], Iterable[pa.Array]]) -> Iterable[pa.Array]:
        """`key` is the names of a file and of a column in it."""
        if (chunks := self._columns.get(key)) is not None:
            return chunks
        if not self.keeps_columns or self._column_room <= 0:
            return read()
        chunks = self._columns[key] = list(read())
        self._column_room -= sum(chunk.nbytes for chunk in chunks)
        return chunks

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        threads = 0 if self._root.is_local or len(items) < 2 else 16
        return ordered_map(function, items, threads=threads, ahead=32)

    def _names_in(self, group: ColumnGroup) -> Sequence[str]:
        columns = group.layout.columns
        return self._open(group).schema_arrow.names if columns is None else columns

    def _open(self, group: ColumnGroup) -> pq.ParquetFile:
        entry = group.catalog
        reader = SideFileReader(self._root, entry, self._cache)
        if entry.size > 4 * entry.page_size:
            while True:
                with suppress(ReplacedError):  # the reader has gone on to the new file
                    return pq.ParquetFile(reader.open(), pre_buffer=False)
        data = self._small_files.get(entry.name)  # one request in place of one for each column
        if data is None:
            data = reader.read()
            if self._room > 0:
                self._small_files[entry.name] = data
                self._room -= len(data)
        return pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)


def _kind_of_runs(fragment: Fragment) -> tuple[int, bool]:
    group = fragment.groups[0]
    return id(group.layout), not group.runs


def _overlaid(parts: Iterable[pa.Array], later: Sequence[pa.ChunkedArray]) -> Iterator[pa.Array]:
    """The parts, with the last value that a later layer has for each row."""
    import pyarrow.compute as pc

    start = 0
    for part in parts:
        above = [layer.slice(start, len(part)) for layer in reversed(later)]
        above = [layer for layer in above if layer.null_count < len(layer)]
        start += len(part)
        yield from pc.coalesce(*above, part).chunks if above else [part]


def _spread(values: pa.ChunkedArray, rows: np.ndarray, count: int) -> pa.ChunkedArray:
    """A patch's column with a value or a null for each of `count` rows."""
    entries = np.full(count, -1)
    given = np.flatnonzero(values.is_valid().to_numpy())
    np.maximum.at(entries, rows[given], given)
    return values.take(pa.array(entries, mask=entries < 0))


def _as_numpy(array: pa.Array) -> np.ndarray:
    if array.type == pa.null():
        return np.full(len(array), np.nan)
    if array.null_count or not (pa.types.is_integer(array.type) or pa.types.is_float64(array.type)):
        return array.to_numpy(zero_copy_only=False)
    # to_numpy() imports pandas where it is installed, which would hold up the first batch.
    return np.frombuffer(array.buffers()[1], str(array.type), array.offset + len(array))[array.offset :]


def joined(parts: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Like `np.concatenate`, holding one part at a time."""
    whole, start = np.empty(0), 0
    for part in parts:
        if not start:
            whole = np.zeros(count, part.dtype)
        elif not np.can_cast(part.dtype, whole.dtype):
            whole = whole.astype(np.result_type(whole.dtype, part.dtype))
        whole[start : start + len(part)] = part
        start += len(part)
    return whole
