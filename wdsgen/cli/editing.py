"""The commands that change a set."""

import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

import wdsgen
from wdsgen.cli import flags
from wdsgen.cli.writing import Dest, run_with_report
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.values import is_score_name
from wdsgen.editing.options import ADD, CAPTION, COMPACT, EDIT, MERGE, REMOVE
from wdsgen.encoding.options import UPDATE
from wdsgen.inputs.tables.columns import comma_list, number_of
from wdsgen.inputs.text import read_lines
from wdsgen.jobs.report import Report
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.runtime.options import declared
from wdsgen.storage.location import Location, Options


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


@flags.with_options({"Options": EDIT})
def edit(
    url: flags.Url,
    key: Annotated[str, typer.Argument(metavar="KEY", help="As `wdsgen ls` lists it.", show_default=False)],
    values: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=VALUE",
            help="Such as caption='a cat', split=val or repeats=3. NAME@=FILE takes a file's bytes.",
            show_default=False,
        ),
    ],
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Give one sample other values: any field or score, its split or its repeats."""
    edits = dict(_value(pair, flags.storage_options(storage)) for pair in values)
    run_with_report("Editing", _without_progress(wdsgen.edit, url, {key: edits}), storage, as_json, options)


@flags.with_options({"Options": CAPTION})
def caption(
    url: flags.Url, storage: flags.Storage = None, as_json: flags.Json = False, **options: Any
) -> None:
    """Caption a set's pictures and videos with a vision model behind an OpenAI-style endpoint."""
    run_with_report("Captioning", partial(wdsgen.caption, url), storage, as_json, options)


@flags.with_options({"Options": UPDATE})
def update(
    url: flags.Url,
    source: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SRC", help="Where the source lies, if it has moved or this is another machine."
        ),
    ] = None,
    function: Annotated[
        list[str] | None,
        typer.Option(metavar="[VALUE=]MODULE:NAME", help="A function that `add` was given, to import."),
    ] = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Read what has changed in a set's source, and compute the values that are pending."""
    for name, _, place in (one.rpartition("=") for one in function or ()):
        options[name or place.rpartition(":")[2].rpartition(".")[2]] = _imported(place)
    run_with_report("Updating", partial(wdsgen.update, url, source=source), storage, as_json, options)


@flags.with_options({"Options": EDIT})
def revert(
    url: flags.Url,
    version: Annotated[int, typer.Argument(metavar="VERSION", help="As `wdsgen history` lists it.")],
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Make a new version that equals an earlier one."""
    run_with_report("Reverting", _without_progress(wdsgen.revert, url, version), storage, as_json, options)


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

    work = _without_progress(partial(wdsgen.remove, keys=listed), url)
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


def _without_progress(function: Callable[..., Report], *arguments: Any) -> Callable[..., Report]:
    return lambda progress, **options: function(*arguments, **options)


def _value(pair: str, storage_options: Options) -> tuple[str, Any]:
    """A value is a number if it spells one, unless its name says that it is text."""
    name, is_pair, text = pair.partition("=")
    if not (name and is_pair):
        raise WdsgenError(f"{pair!r} is not NAME=VALUE, such as caption='a cat'.")
    if name.endswith("@"):
        return name.removesuffix("@"), Location(text, storage_options).read()
    may_be_number = name == "cls" or (is_score_name(name) and name not in ("split", "captions"))
    return name, number_of(text) if may_be_number else text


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
