"""The columns of a table that hold further images: X, X_file_name, X_file_names, or X_0, X_1 and so on."""

import ast
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from wdsgen.inputs.tables.columns import column_name, find_column
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import Source
from wdsgen.sources.further.fields import Request, flags_for, in_order
from wdsgen.sources.summary import examples

Numbered = tuple[tuple[int | None, str], ...]
"""The columns that one place stands for, each with its number if it has one."""

_NUMBERED = re.compile(r"(.*?)_?(\d+)")


def columns_at(place: str, present: Collection[str], requests: Sequence[Request]) -> Numbered:
    """The columns that `place` stands for, if any. A numbered column that an option names is left out."""
    spellings = (find_column(present, place + end) for end in ("", "_file_name", "_file_names"))
    plain = next((key for key in spellings if key in present), None)
    found: list[tuple[int | None, str]] = [(None, plain)] if plain else []
    taken = {find_column(present, other) for request in requests for other in request.places}
    for key in present:
        match = _NUMBERED.fullmatch(column_name(key).removesuffix("_file_name"))
        if match and key not in taken and find_column([match[1]], place) == match[1]:
            found.append((int(match[2]), key))
    return tuple(found)


def cells_at(columns: Numbered, cell: Callable[[str], Any]) -> list[Any]:
    """A row's pictures in these columns, in order, as the table gives them: as paths, or as bytes."""
    found = {number: items for number, key in columns if (items := _items(key, cell(key)))}
    first = 0 if any(number == 0 for number, _ in columns) else 1
    return [item for items in in_order(found, dict(columns), first) for item in items]


def _items(column: str, cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):  # a list, in a CSV
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell)
    items = [
        item.get("bytes") or item.get("path") if isinstance(item, dict) else item
        for item in (cell if isinstance(cell, list) else [cell])
    ]
    while items and items[-1] in (None, "", b""):
        items.pop()
    for number, item in enumerate(items, 1):
        if item in (None, "", b""):
            raise WdsgenError(f"item {number} of its {column} is empty, and a later one is not")
        if not isinstance(item, str | bytes):
            raise WdsgenError(f"its {column} is {repr(item)[:80]}, which is no image and no path")
    return items


def note_unused(source: Source, columns: Sequence[str]) -> None:
    """Warn of columns that hold pictures, and that no option names."""
    bases = [match[1] if (match := _NUMBERED.fullmatch(key)) else key for key in columns]
    places = dict.fromkeys(
        base if bases.count(base) > 1 else key for key, base in zip(columns, bases, strict=True)
    )
    if places:
        source.note(
            f"The pictures in {examples(columns)} are not stored. "
            f"To store them with their targets, add {flags_for(places)} to the command.",
            is_warning=True,
        )
