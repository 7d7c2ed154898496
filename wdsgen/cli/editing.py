"""The commands that change a set: add, remove, merge and compact."""

import os
import pkgutil
import sys
from functools import partial
from typing import Annotated, Any

import typer

import wdsgen
from wdsgen.cli import flags
from wdsgen.cli.writing import Dest, run_with_report
from wdsgen.conversion.settings import Settings
from wdsgen.editing.options import ADD, COMPACT, MERGE, REMOVE
from wdsgen.inputs.tables.columns import comma_list
from wdsgen.inputs.text import read_lines
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.runtime.options import declared
from wdsgen.storage.location import Location


@flags.with_options({"Options": ADD})
def add(
    url: flags.Url,
    table: Annotated[
        str | None,
        typer.Argument(
            metavar="[TABLE]", help="Parquet, CSV or JSON Lines, a row for each sample.", show_default=False
        ),
    ] = None,
    function: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="In place of a table: a function of batches, to import."),
    ] = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Add scores or fields to a set's samples, from a table or a function, without rewriting the set."""
    if (table is None) == (function is None):
        raise WdsgenError("add needs the values. Give either a TABLE or --function.")
    options |= {"fields": comma_list(options["fields"]), "frames": flags.frame_counts(options["frames"])}
    run_with_report(
        "Adding", partial(wdsgen.add, url, table or _imported(function or "")), storage, as_json, options
    )


@flags.with_options({"Options": [*REMOVE, *declared(Settings, "encoding")]})
def remove(
    url: flags.Url,
    keys: Annotated[
        str | None, typer.Option(metavar="FILE", help="A text file with a key on each line.")
    ] = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Make a version without the samples that pass --where, or that --keys lists."""
    if (options["where"] is None) == (keys is None):
        raise WdsgenError("remove needs to know which samples. Give either --where or --keys.")
    reading, listed = Settings(encoding=options.pop("encoding")).reading, None
    if keys is not None:
        lines = read_lines(Location(keys, flags.storage_options(storage)), reading)
        listed = [key for line in lines if (key := line.strip())]

    def work(progress: Any, **given: Any) -> Any:
        return wdsgen.remove(url, keys=listed, **given)

    run_with_report("Removing", work, storage, as_json, options)


@flags.with_options({"Options": MERGE})
def merge(
    sets: Annotated[
        list[str], typer.Argument(metavar="SETS", help="Their folders or URLs.", show_default=False)
    ],
    dest: Dest,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Write several sets as one, with their keys, scores, classes and all that they know of their models."""
    run_with_report("Merging", partial(wdsgen.merge, sets, dest), storage, as_json, options)


@flags.with_options({"Options": COMPACT})
def compact(
    url: flags.Url,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Rewrite a changed set as plain, shuffled tars for other readers, keeping what passes --where."""
    run_with_report("Compacting", partial(wdsgen.compact, url), storage, as_json, options)


def _imported(name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        function = pkgutil.resolve_name(name.replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise WdsgenError(
            f"--function {name} cannot be imported: {cause_of(error)}. "
            "For score() in ./scoring.py, give scoring:score."
        ) from None
    if not callable(function):
        raise WdsgenError(
            f"--function {name} is a {type(function).__name__}. Name a function, as in scoring:score."
        )
    return function
