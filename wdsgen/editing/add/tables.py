"""Reading a table of values to add: parquet, CSV or JSON Lines, with a row for each sample."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.codecs.metadata import ROUNDED_FROM
from wdsgen.editing.add.edited_cells import EditedCells, Place
from wdsgen.editing.add.values import check_digits, is_score_name
from wdsgen.editing.matching import qualified, selected_names, shared_keys
from wdsgen.inputs.tables.columns import column_name, named_columns
from wdsgen.inputs.tables.numbers import Notation
from wdsgen.inputs.tables.spreadsheet import as_cell, from_text_cell
from wdsgen.inputs.tables.table_file import TABLE_SUFFIXES, Header, TableFile
from wdsgen.inputs.text import ReadOptions
from wdsgen.read.columns import Columns
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.runtime.printable import printable
from wdsgen.storage.location import Location

_NAMING = ("key", "__key__", "origin", "__index_level_0__")
"""Columns that say which sample a row is about. The last is the index that pandas stores."""

Column = Any
"""An Arrow column, or a list of Python values."""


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
    """The `wanted` columns, or all, checked, and without the cells that repeat what a sample already has.

    `tables` are the splits that the values are for.
    """
    if not location.name.lower().endswith(TABLE_SUFFIXES):
        raise WdsgenError(
            f"{location} is no table that add reads. Give a .parquet, .csv, .tsv or .jsonl file."
        )
    file = TableFile(location, reading, Header([on], "--on", ("origin", "split")), counts)
    columns, place = file.columns()
    tables = list(tables)
    root, manifest = tables[0].root, tables[0].manifest
    every_split = [Table(root, manifest, split) for split in manifest.splits]
    if file.is_csv:
        columns = _unmarked(columns, every_split)
    if not any(map(len, columns.values())):
        raise WdsgenError(f"{location} has no rows. The set is as it was.")
    with errors_about(location):
        [naming] = named_columns(columns, [on], "--on")
        chosen = named_columns(columns, wanted, "--fields")
    is_listing = "key" in columns and "split" in columns
    if not chosen:
        chosen = [name for name in columns if name not in (naming, *_NAMING)]
        if is_listing:
            chosen += [name for name in ("key", "origin") if name in columns and name != naming]
    if not chosen:
        raise WdsgenError(f"{location} has no values beside its {on}s. The set is as it was.")

    names = _as_text(columns[naming])
    if file.is_csv and is_listing:
        names = _as_in_the_set(names, on, every_split)
    if "split" in columns:
        names = _with_splits(names, _as_text(columns["split"]), on, every_split)
    _check_names(names, on, place)

    table, edits = ValueTable(names, {}, {}), EditedCells(tables, on, names, place, file.is_csv, is_listing)
    for name in chosen:
        column, is_numeric = columns[name], False
        if edits.is_compared(name):
            column, is_numeric = edits.of(name, column if isinstance(column, list) else column.to_pylist())
            if all(cell is None for cell in column):
                continue
        if isinstance(column, list) and all(isinstance(cell, str | None) for cell in column):
            column = _from_cells(name, [cell or "" for cell in column], columns[name], is_numeric, place)
        if (scores := _scores(name, column, place)) is None:
            table.fields[name] = column
        elif scores.null_count < len(scores):
            table.scores[name] = scores
    if not (table.scores or table.fields or is_listing or any(map(edits.is_compared, chosen))):
        raise WdsgenError(f"{location} has no values beside its {on}s. The set is as it was.")
    return table


def _unmarked(columns: Mapping[str, list[str]], splits: Sequence[Table]) -> dict[str, Any]:
    """A CSV file's columns without the marks that `wdsgen ls` gives cells, named as the set spells them."""
    known = [name for split in splits for name in Columns(split)]
    spellings = {column_name(as_cell(name)): name for name in known} | {name: name for name in known}
    return {
        spellings.get(name, from_text_cell(name)): list(map(from_text_cell, cells))
        for name, cells in columns.items()
    }


def _as_in_the_set(names: pa.Array, on: str, splits: Sequence[Table]) -> pa.Array:
    """Restore the keys or origins that `wdsgen ls` escaped, or whose leading zeros a spreadsheet dropped."""
    held = pa.chunked_array(
        [chunk for split in splits for chunk in selected_names(split, on).chunks], pa.string()
    )
    if pc.all(pc.is_in(names, held)).as_py():
        return names
    originals: dict[str, set[str]] = {}
    exact = set(held.to_pylist())
    for name in exact:
        shown = printable(name).strip()
        if shown.isdecimal():
            shown = shown.lstrip("0") or "0"
        originals.setdefault(shown, set()).add(name)
    restored = []
    for name in names.to_pylist():
        candidates = originals.get(name, set())
        restored.append(min(candidates) if len(candidates) == 1 and name not in exact else name)
    return pa.array(restored, pa.string())


def _with_splits(names: pa.Array, cells: pa.Array, on: str, splits: Sequence[Table]) -> pa.Array:
    """Put the row's split in front of each key or origin that several splits have."""
    if len(splits) < 2 or not (shared := shared_keys(splits, on)):
        return names
    known = {split.name for split in splits}
    rows = zip(names.to_pylist(), cells.to_pylist(), strict=True)
    return pa.array(
        [qualified(split, name) if name in shared and split in known else name for name, split in rows],
        pa.string(),
    )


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


def _from_cells(name: str, cells: list[str], whole: Column, is_numeric: bool, place: Place) -> list[Any]:
    """In a file of text, a column is of numbers if most of its cells spell one. An empty cell is no value.

    Args:
        whole: The column with its unedited cells, which help to show how it writes numbers.
        is_numeric: Whether the set has numbers under this name, so that any text is an error.
    """
    if not (is_score_name(name) or name == "cls"):
        return [cell or None for cell in cells]
    whole = whole if isinstance(whole, list) else whole.to_pylist()
    notation = Notation(cell for cell in whole if isinstance(cell, str))
    meanings = {row: notation.numbers(cell) for row, cell in enumerate(cells) if cell}
    if not is_numeric and 2 * sum(not numbers for numbers in meanings.values()) > len(meanings):
        return [cell or None for cell in cells]
    percentage = next((cells[row] for row in meanings if cells[row].endswith("%")), None)
    values: list[Any] = [None] * len(cells)
    for row, numbers in meanings.items():
        if not numbers:
            fault = (
                "in a column of numbers. Write a plain number, or leave the cell empty. "
                f"To store the column as text, name it {name}.txt"
            )
        elif len(numbers) > 1:
            fault = (
                f"which can mean {numbers[0]} or {numbers[1]}. "
                "Save the column with a decimal point and without thousands separators"
            )
        elif percentage and numbers[0] and not cells[row].endswith("%"):
            fault = f"and {percentage!r} in another row. Write all the cells as percentages, or none"
        else:
            values[row] = numbers[0]
            continue
        raise WdsgenError(f"{place(row)}: {name} is {cells[row]!r}, {fault}.")
    return values


def _scores(name: str, column: Column, place: Place) -> pa.ChunkedArray | None:
    """The column as scores, or None if it is a field's."""
    if not is_score_name(name):
        return None
    given = column
    if isinstance(column, list):
        is_number = [isinstance(value, int | float) for value in column]
        others = [row for row, value in enumerate(column) if value is not None and not is_number[row]]
        if others and any(is_number):
            raise WdsgenError(
                f"{place(others[0])}: {name} is {column[others[0]]!r:.100}, and a number in other rows."
            )
        if others:
            return None
        # Through text, a whole number that is too large for a float becomes infinite, and is refused below.
        floats = [None if value is None else float(str(value + 0)) for value in column]
        column = pa.chunked_array([floats], pa.float64())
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
    for row in np.flatnonzero(np.abs(scores.to_numpy()) >= ROUNDED_FROM).tolist():
        with errors_about(place(row)):
            check_digits(name, given[row] if isinstance(given, list) else given[row].as_py())
    return scores
