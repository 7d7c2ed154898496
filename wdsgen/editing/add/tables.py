"""Reading a table of values to add: parquet, CSV or JSON Lines, with a row for each sample."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.editing.add.values import is_score_name
from wdsgen.editing.matching import SPLIT_MARK, shared_keys
from wdsgen.inputs.tables.columns import named_columns, number_of
from wdsgen.inputs.tables.spreadsheet import from_text_cell
from wdsgen.inputs.tables.table_file import TABLE_SUFFIXES, Header, TableFile
from wdsgen.inputs.text import ReadOptions
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.storage.location import Location

_NAMING = ("key", "__key__", "origin", "split", "__index_level_0__")
"""Columns that say which sample a row is about. The last is the index that pandas stores."""
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d+)([eE][-+]?\d+)?")

Column = Any
"""An Arrow column, or a list of Python values."""
Place = Callable[[int], str]
"""Names a row for a message, by its number from 0."""


class ValueTable(NamedTuple):
    names: pa.Array
    """Each row's key or origin."""
    scores: dict[str, pa.ChunkedArray]
    """float64, with null where a row has none."""
    fields: dict[str, Column]


def read_value_table(
    location: Location,
    on: str,
    wanted: Sequence[str] | None,
    reading: ReadOptions,
    counts: Counter[str],
    tables: Iterable[Table],
) -> ValueTable:
    """The `wanted` columns, or all, checked. `tables` are the splits that they are for."""
    if not location.name.lower().endswith(TABLE_SUFFIXES):
        raise WdsgenError(
            f"{location} is no table that add reads. Give a .parquet, .csv, .tsv or .jsonl file."
        )
    file = TableFile(location, reading, Header([on], "--on", ("origin", "split")), counts)
    columns, place = file.columns()
    if file.is_csv:  # as `wdsgen ls` marks them, so that a spreadsheet takes none for a formula
        columns = {from_text_cell(name): list(map(from_text_cell, cells)) for name, cells in columns.items()}
    if not any(map(len, columns.values())):
        raise WdsgenError(f"{location} has no rows. The set is as it was.")
    with errors_about(location):
        [naming] = named_columns(columns, [on], "--on")
        chosen = named_columns(columns, wanted, "--fields")
    chosen = chosen or [name for name in columns if name != naming and name not in _NAMING]

    names = _as_text(columns[naming])
    if "split" in columns and (shared := shared_keys(tables, on)):  # as `wdsgen ls` prints it
        qualified = pc.binary_join_element_wise(_as_text(columns["split"]), names, SPLIT_MARK)
        names = pc.if_else(
            pc.is_in(names, pa.array(shared, pa.string())), pc.coalesce(qualified, names), names
        )
    _check_names(names, on, place)
    table = ValueTable(names, {}, {})
    for name in chosen:
        column = columns[name]
        if isinstance(column, list) and all(isinstance(cell, str | None) for cell in column):
            column = _from_cells(name, [cell or "" for cell in column], place)
        if (scores := _scores(name, column, place)) is None:
            table.fields[name] = column
        elif scores.null_count < len(scores):
            table.scores[name] = scores
    if not (table.scores or table.fields):
        raise WdsgenError(f"{location} has no values beside its {on}s. The set is as it was.")
    return table


def _check_names(names: pa.Array, on: str, place: Place) -> None:
    if len(empty := np.flatnonzero(pc.equal(names.fill_null(""), "").to_numpy(zero_copy_only=False))):
        raise WdsgenError(f"{place(empty[0])}: it has no {on}. Fix the table.")
    if len(pc.unique(names)) < len(names):
        firsts = pc.index_in(names, names).to_numpy()
        row = np.flatnonzero(firsts != np.arange(len(names)))[0]
        raise WdsgenError(
            f"{place(row)}: the {on} {names[row].as_py()!r} is repeated, "
            f"after {place(firsts[row]).rpartition(', ')[2]}. "
            "Keep one row for each sample. The set is as it was."
        )


def _as_text(column: Column) -> pa.Array:
    if not isinstance(column, list) and (
        pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    ):
        return column.cast(pa.string()).combine_chunks()
    values = column if isinstance(column, list) else column.to_pylist()
    texts = (None if one in (None, "") else str(one).encode(errors="backslashreplace") for one in values)
    return pa.array(texts, pa.string())


def _from_cells(name: str, cells: list[str], place: Place) -> list[Any]:
    """In a file of text, a column is of numbers if most of its cells spell one. An empty cell is no value."""
    commas = [match for cell in cells if (match := _DECIMAL_COMMA.fullmatch(cell))]
    # 1,234 could be a thousand, unless another cell shows that the comma is a point.
    is_point = any(len(match[1]) != 3 or match[0].lstrip("+-").startswith("0,") for match in commas)
    numbers = [number_of(cell.replace(",", ".") if is_point else cell) for cell in cells]
    texts = [row for row, number in enumerate(numbers) if isinstance(number, str) and number]
    filled = sum(map(bool, cells))
    if not (is_score_name(name) or name == "cls") or 2 * (len(texts) - len(commas) * (not is_point)) > filled:
        return [cell or None for cell in cells]
    if texts:
        raise WdsgenError(
            f"{place(texts[0])}: {name} is {cells[texts[0]]!r}, in a column of numbers. Write a plain "
            f"number, or leave the cell empty. To store the column as text, name it {name}.txt."
        )
    return [None if number == "" else number for number in numbers]


def _scores(name: str, column: Column, place: Place) -> pa.ChunkedArray | None:
    """The column as scores, or None if it is a field's."""
    if not is_score_name(name):
        return None
    if isinstance(column, list):
        is_number = [isinstance(value, int | float) for value in column]
        others = [row for row, value in enumerate(column) if value is not None and not is_number[row]]
        if others and any(is_number):
            raise WdsgenError(
                f"{place(others[0])}: {name} is {column[others[0]]!r:.100}, and a number in other rows."
            )
        if others:
            return None
        column = pa.chunked_array(
            [[None if one is None else float(str(one + 0)) for one in column]], pa.float64()
        )
    kinds = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_boolean,
        pa.types.is_decimal,
        pa.types.is_null,
    )
    if not any(is_kind(column.type) for is_kind in kinds):
        return None
    scores = column.cast(pa.float64(), safe=False)
    if (row := pc.index(pc.is_finite(scores), False).as_py()) >= 0:
        raise WdsgenError(
            f"{place(row)}: {name} is {scores[row].as_py()}, and a score must be finite. Leave it empty "
            "for a sample that has none. The set is as it was."
        )
    return scores
