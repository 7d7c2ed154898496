"""Reading a table of any format, by rows or by columns: for the sources, and for `add`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from wdsgen.inputs.tables.columns import first_column
from wdsgen.inputs.tables.csv_rows import csv_rows
from wdsgen.inputs.tables.json_rows import json_rows, row_word
from wdsgen.inputs.tables.parquet_file import open_parquet
from wdsgen.inputs.text import ReadOptions, Row, TextFile
from wdsgen.inputs.vocabulary import CSV_SUFFIXES, JSON_SUFFIXES, MEDIA_SUFFIXES, PARQUET_SUFFIXES
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.storage.location import Location

TABLE_SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *PARQUET_SUFFIXES)


class Header(NamedTuple):
    """What a table's columns are expected to be, which tells its header from a title above it."""

    naming: Sequence[str]
    """The possible names of the column that identifies a row, the preferred first."""
    flag: str
    """The option with which the user can name that column."""
    others: Sequence[str] = ()


class Columns(NamedTuple):
    """A whole table."""

    values: dict[str, Any]
    """By name: an Arrow column for Parquet, and else a list with None where a row has no such key."""
    place: Callable[[int], str]
    """Names a row for a message, given its number from 0."""


class TableFile:
    """A table in CSV, TSV, JSON, JSON Lines or Parquet, by its suffix. `counts` gets what is passed over."""

    def __init__(
        self, location: Location, reading: ReadOptions, header: Header, counts: Counter[str]
    ) -> None:
        self.location, self._header, self._counts = location, header, counts
        name = location.name.lower()
        self.is_csv = name.endswith(CSV_SUFFIXES)
        self._text = None if name.endswith(PARQUET_SUFFIXES) else TextFile(location, reading)

    @property
    def row_word(self) -> str:
        """What the numbers of its rows count, for origins and messages."""
        if self._text is None:
            return "row"
        return "line" if self.is_csv else row_word(self._text)

    def rows(self) -> Iterator[Row]:
        """The rows that are not blank. Each has a `fault`, or a `value`, which should be a dict."""
        if self._text is None:
            return self._parquet_rows()
        if self.is_csv:
            naming, flag, others = self._header
            return csv_rows(self._text, [naming], others, self._counts, flag)
        return self._json_rows(self._text)

    def columns(self) -> Columns:
        """The whole table, by column. An unusable row is an error."""
        if self._text is None:
            self.location.read(0, 1)  # so that a missing file is not called damaged
            with errors_about(self.location, "Restore the file"), open_parquet(self.location) as file:
                table = file.read()
            numbers: Sequence[int] = range(len(table))
            values = dict(zip(table.column_names, table.columns, strict=True))
        else:
            rows = list(self.rows())
            for row in rows:
                if row.fault or not isinstance(row.value, dict):
                    raise WdsgenError(
                        f"{self._place(row.number)}: {row.fault or 'it is no object'}. Fix the file."
                    )
            numbers = [row.number for row in rows]
            names = dict.fromkeys(name for row in rows for name in row.value)
            values = {name: [row.value.get(name) for row in rows] for name in names}
        return Columns(values, lambda row: self._place(numbers[row]))

    def _place(self, number: int) -> str:
        return f"{self.location}, {self.row_word} {number}"

    def _parquet_rows(self) -> Iterator[Row]:
        with errors_about(self.location, "Restore the file"), open_parquet(self.location) as file:
            rows = (values for batch in file.iter_batches(1024) for values in batch.to_pylist())
            for number, values in enumerate(rows):
                yield Row(number, "", 0, None, _as_json(values))

    def _json_rows(self, file: TextFile) -> Iterator[Row]:
        """A file that is one object may hold its rows in a list, or map each row's name to the rest of it."""
        rows = self._filled(json_rows(file))
        first, second = next(rows, None), next(rows, None)
        naming = self._header.naming
        whole = first.value if first and not second and isinstance(first.value, dict) else None
        if whole is None or isinstance(whole.get(first_column(whole, naming)), str | int):
            yield from filter(None, (first, second))
            yield from rows
            return
        lists = [items for items in whole.values() if isinstance(items, list) and items and _is_row(items[0])]
        if len(lists) == 1:
            items = lists[0]
        elif any(map(names_a_file, whole)) or all(map(_is_row, whole.values())):
            items = [
                (value if _is_row(value) else {"caption": value}) | {naming[0]: name}
                for name, value in whole.items()
            ]
        else:
            items = [whole]
        for number, item in enumerate(items, 1):
            yield Row(number, "", 0, first and first.fault, item)

    def _filled(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            if row.fault or row.text.strip():
                yield row
            else:
                self._counts["blank lines skipped"] += 1


def names_a_file(value: Any) -> bool:
    """Whether a cell names an image or a video."""
    return isinstance(value, str) and value.strip().lower().endswith(MEDIA_SUFFIXES)


def _is_row(value: Any) -> bool:
    return isinstance(value, dict)


def _as_json(value: Any) -> Any:
    """Dates, decimals and the like become text, as they would be in a CSV."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float | None) else str(value)
