"""`wdsgen ls`: a set's samples as a table, as JSON or as a list of keys."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from wdsgen.cli import flags
from wdsgen.editing.matching import listed_as, shared_keys
from wdsgen.editing.opened import OpenedSet
from wdsgen.inputs.tables.spreadsheet import as_cell
from wdsgen.inspecting.samples import list_samples
from wdsgen.runtime.printable import printable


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
    names, rows = list_samples(opened, split, where, ["key"] if keys else columns, limit)
    if as_json:
        _print_json(rows)
    elif keys:
        shared = shared_keys(opened.tables().values())
        for row in rows:
            print(printable(listed_as(row["split"], row["key"], shared)))
    else:
        print("\t".join(map(as_cell, names)))
        for row in rows:
            print("\t".join(map(as_cell, row.values())))


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    """Print a JSON array row by row, so that a large set is never held in memory."""
    print("[", end="")
    separator = ""
    for row in rows:
        print(f"{separator}\n  {json.dumps(row)}", end="")
        separator = ","
    print("\n]")
