"""Telling the cells of a table that a person has edited from those that repeat what the set holds.

A *listing* is a table with the columns key and split, as `wdsgen ls` prints it. A spreadsheet may have saved
it since, so its numbers may be shortened, and text such as 007 may have become a number.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.codecs.metadata import META, SCORE
from wdsgen.editing.matching import places_in_list, selected_names
from wdsgen.inputs.tables.numbers import Notation, readings
from wdsgen.inputs.tables.spreadsheet import is_shortened, with_escapes_undone
from wdsgen.read.columns import Columns, TextColumn
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.printable import printable

Place = Callable[[int], str]
"""Names a row for a message, by its number from 0."""

_WRITABLE = ("caption", "captions", "cls", "repeats")
"""The columns of the index, other than scores and the metadata's numbers, that `add` can change."""


class EditedCells:
    """Compares a table's columns with the values of the samples that its rows name.

    Args:
        names: Each row's key or origin, by `on`.
        is_csv: Whether every cell is text, in which `wdsgen ls` has escaped line breaks.
    """

    def __init__(
        self, tables: Sequence[Table], on: str, names: pa.Array, place: Place, is_csv: bool, is_listing: bool
    ) -> None:
        self._place, self._is_csv, self._is_listing = place, is_csv, is_listing
        self._count = len(names)
        self._columns = {table.name: Columns(table) for table in tables}
        self._rows = {
            table.name: places_in_list(table.name, selected_names(table, on), names) for table in tables
        }
        """By split, each selected sample's row in the table, or -1."""
        named = np.concatenate([rows[rows >= 0] for rows in self._rows.values()])
        # A row that names no sample, or several, is reported when the table is matched.
        self._is_matched = np.bincount(named, minlength=len(names)) == 1

    def is_compared(self, name: str) -> bool:
        """Whether the column is one that the set already has."""
        if name == "split":
            return True
        if self._is_listing:
            return any(name in index or index.find(name) is not None for index in self._columns.values())
        # Another table may repeat a number of the metadata in order to make it a score.
        is_known = any(name in index for index in self._columns.values())
        return is_known and (name in _WRITABLE or self._is_stored_as(name, [SCORE]))

    def of(self, name: str, cells: list[Any]) -> tuple[list[Any], bool]:
        """The cells with None for each that is unedited, and whether the set has numbers in this column.

        An edited cell in a column that `add` cannot change is an error.
        """
        held, is_numeric = self._held(name)
        notation = Notation(cell for cell in cells if isinstance(cell, str))
        edited: list[Any] = [None] * len(cells)
        is_writable, emptied = self._is_writable(name), []
        for row in np.flatnonzero(self._is_matched).tolist():
            cell, value = cells[row], held[row]
            if cell is None or cell == "":
                if isinstance(value, int | float) or (value or "").strip():
                    emptied.append(row)
            elif not self._is_same(cell, value, notation):
                if not is_writable:
                    raise self._refusal(name, row, cell, value)
                edited[row] = self._unescaped(name, row, cell, value)
        if emptied and self._is_listing and is_writable:
            warn(
                f"{self._place(emptied[0])}: {name} is empty, and an empty cell changes nothing. "
                f"That leaves the {name} of {counted(len(emptied), 'sample')} as it was."
            )
        return edited, is_numeric

    def _held(self, name: str) -> tuple[list[Any], bool]:
        """The set's value for each row, or None. And whether those values are numbers."""
        held, is_numeric = np.full(self._count, None, object), False
        for split, rows in self._rows.items():
            is_named = rows >= 0
            if name == "split":
                held[rows[is_named]] = split
            elif (column := self._columns[split].find(name)) is not None:
                held[rows[is_named]] = column[is_named]
                is_numeric = not isinstance(column, TextColumn)
        return [None if _is_nan(value) else value for value in held.tolist()], is_numeric

    def _is_stored_as(self, name: str, prefixes: Collection[str]) -> bool:
        stored = {index.stored_name(name) for index in self._columns.values()}
        return any(prefix + name in stored for prefix in prefixes)

    def _is_writable(self, name: str) -> bool:
        if name in _WRITABLE or self._is_stored_as(name, [SCORE, META]):
            return True
        if name == "split" or ":" in name:
            return False
        # What is left is a column of the index, or else a number of metadata that the index does not list.
        is_indexed = any(name in index for index in self._columns.values())
        return not (is_indexed or name.startswith("has_"))

    def _is_same(self, cell: Any, value: Any, notation: Notation) -> bool:
        if value is None:
            return _is_nan(cell) and self._is_listing  # as pandas writes a missing number
        if not isinstance(cell, str):
            return isinstance(cell, int | float) and cell == value
        if isinstance(value, bool):
            return cell.lower() == str(value).lower()
        may_be_resaved = self._is_csv and self._is_listing
        if isinstance(value, str):
            if not self._is_csv:
                return cell == value
            shown = printable(value).strip()
            if cell.strip() in (shown, value.strip()):
                return True
            return may_be_resaved and _is_retyped(cell, shown)
        numbers = notation.numbers(cell)
        if value in numbers:
            return True
        return may_be_resaved and any(is_shortened(cell, number, value) for number in numbers)

    def _unescaped(self, name: str, row: int, cell: Any, value: Any) -> Any:
        if not (self._is_csv and isinstance(value, str)):
            return cell
        text = with_escapes_undone(cell, value)
        if text is None:
            raise WdsgenError(
                f"{self._place(row)}: the sample's {name} has both a control character and its escape, "
                "such as a line break and \\n, which this cell cannot tell apart. Edit it in the output of "
                "`wdsgen ls --json` instead. The set is as it was."
            )
        return text

    def _refusal(self, name: str, row: int, cell: Any, value: Any) -> WdsgenError:
        cure = "Put the value back, or leave the column out with --fields"
        if name == "split":
            cure = "Move the sample with `wdsgen edit`, or leave the column out with --fields"
        return WdsgenError(
            f"{self._place(row)}: {name} is {cell!r:.100} where the sample has {value!r:.100}, "
            f"and add cannot change {name}. {cure}. The set is as it was."
        )


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_retyped(cell: str, text: str) -> bool:
    """Whether a spreadsheet that took the text for a number or a truth value would save it as this cell."""
    if cell in ("TRUE", "FALSE"):
        return cell == text.upper()
    return any(
        read == number or is_shortened(cell, read, number)
        for read in readings(cell).values()
        for number in readings(text).values()
    )
