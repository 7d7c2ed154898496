"""`wdsgen ls`."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Annotated, Any

import numpy as np
import typer

from wdsgen.cli import flags, terminal
from wdsgen.codecs.metadata import SCORE
from wdsgen.editing.matching import listed_as, shared_keys
from wdsgen.editing.opened import OpenedSet
from wdsgen.inputs.tables.csv_rows import comma_list
from wdsgen.read.columns import Columns
from wdsgen.read.table import Table
from wdsgen.sources.base import PREFERRED

_USUAL = ("width", "height", "frames", "fps", "duration", "cls", PREFERRED)
_AT_ONCE = 4096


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
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many.")] = None,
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
    chosen = [] if keys else comma_list(columns)
    names = list(dict.fromkeys(["key", "split", *(chosen if keys or chosen else _usual_columns(tables))]))
    rows = islice(
        chain.from_iterable([_rows(table, names, is_lenient=not chosen) for table in tables]), limit
    )
    if as_json:
        _print_json(rows)
    elif keys:
        shared = shared_keys(opened.tables().values())
        for row in rows:
            print(terminal.plain(listed_as(row["split"], row["key"], shared)))
    else:
        print("\t".join(map(terminal.plain, names)))
        for row in rows:
            print("\t".join(map(_cell, row.values())))


def _usual_columns(tables: Sequence[Table]) -> list[str]:
    stored = dict.fromkeys(name for table in tables for name in table.catalog.names)
    scores = [name.removeprefix(SCORE) for name in stored if name.startswith(SCORE)]
    captions = ["caption"] * any("caption" in table.schema.fields for table in tables)
    return ["origin", *(name for name in _USUAL if name in stored), *scores, *captions]


def _rows(table: Table, names: Sequence[str], is_lenient: bool) -> Iterator[dict[str, Any]]:
    """The columns are read at once, so that a wrong name fails before anything is printed."""
    index = Columns(table)
    columns = {name: index[name] for name in names if name != "split" and (name in index or not is_lenient)}
    order, empty = np.argsort(index["position"], kind="stable"), dict.fromkeys(names) | {"split": table.name}

    def part(numbers: np.ndarray) -> Iterator[dict[str, Any]]:
        for values in zip(*(column[numbers].tolist() for column in columns.values()), strict=True):
            present = (None if isinstance(one, float) and math.isnan(one) else one for one in values)
            yield empty | dict(zip(columns, present, strict=True))

    return chain.from_iterable(
        part(order[first : first + _AT_ONCE]) for first in range(0, len(order), _AT_ONCE)
    )


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else terminal.plain(str(value))


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    """One array, a row at a time."""
    print("[", end="")
    for number, row in enumerate(rows):
        print("," * bool(number) + "\n  " + json.dumps(row), end="")
    print("\n]")
