"""`wdsgen ls`: a set's samples as a table, as JSON or as a list of keys."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Annotated, Any

import numpy as np
import typer

from wdsgen.cli import flags
from wdsgen.codecs.metadata import SCORE
from wdsgen.editing.matching import listed_as, shared_keys
from wdsgen.editing.opened import OpenedSet
from wdsgen.inputs.tables.columns import comma_list
from wdsgen.inputs.tables.spreadsheet import as_text_cell
from wdsgen.read.columns import Columns
from wdsgen.read.table import Table
from wdsgen.runtime.printable import printable
from wdsgen.sources.base import PREFERRED

_USUAL_COLUMNS = ("width", "height", "frames", "fps", "duration", "cls", PREFERRED)
_ROWS_AT_ONCE = 4096


def ls(
    url: flags.Url,
    where: flags.Where = None,
    split: flags.Splits = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="What to show beside the key. Default: origin, size, class, scores, caption.",
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="List at most this many samples.")] = None,
    keys: Annotated[
        bool, typer.Option("--keys", help="Print the keys alone, as `remove --keys` takes them.")
    ] = False,
    version: flags.Version = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """List a set's samples from its index, in the order of its source, with a tab between columns."""
    opened = OpenedSet(url, flags.storage_options(storage), version)
    tables = list(opened.tables(split, where).values())
    chosen = comma_list(columns)
    shown = [] if keys else (chosen or _usual_columns(tables))
    names = list(dict.fromkeys(["key", "split", *shown]))
    rows = islice(
        chain.from_iterable([_rows(table, names, is_lenient=not chosen) for table in tables]), limit
    )
    if as_json:
        _print_json(rows)
    elif keys:
        shared = shared_keys(opened.tables().values())
        for row in rows:
            print(printable(listed_as(row["split"], row["key"], shared)))
    else:
        print("\t".join(map(_cell, names)))
        for row in rows:
            print("\t".join(map(_cell, row.values())))


def _usual_columns(tables: Sequence[Table]) -> list[str]:
    stored = dict.fromkeys(name for table in tables for name in table.catalog.names)
    scores = [name.removeprefix(SCORE) for name in stored if name.startswith(SCORE)]
    names = ["origin", *(name for name in _USUAL_COLUMNS if name in stored), *scores]
    if any("caption" in table.schema.fields for table in tables):
        names.append("caption")
    return names


def _rows(table: Table, names: Sequence[str], is_lenient: bool) -> Iterator[dict[str, Any]]:
    """A split's samples in the order of the source. With `is_lenient`, a column that it lacks is empty.

    The columns are read before this returns, so that a wrong name fails before anything is printed.
    """
    index = Columns(table)
    columns = {name: index[name] for name in names if name != "split" and (name in index or not is_lenient)}
    order = np.argsort(index["position"], kind="stable")
    empty = dict.fromkeys(names) | {"split": table.name}

    def part(numbers: np.ndarray) -> Iterator[dict[str, Any]]:
        for values in zip(*(column[numbers].tolist() for column in columns.values()), strict=True):
            present = (None if isinstance(one, float) and math.isnan(one) else one for one in values)
            yield empty | dict(zip(columns, present, strict=True))

    return chain.from_iterable(
        part(order[first : first + _ROWS_AT_ONCE]) for first in range(0, len(order), _ROWS_AT_ONCE)
    )


def _cell(value: Any) -> str:
    """A value as a spreadsheet should read it: a finite number as a number, and anything else as text."""
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.6g}"
    return as_text_cell(printable(str(value)))


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    """Print a JSON array row by row, so that a large set is never held in memory."""
    print("[", end="")
    separator = ""
    for row in rows:
        print(f"{separator}\n  {json.dumps(row)}", end="")
        separator = ","
    print("\n]")
