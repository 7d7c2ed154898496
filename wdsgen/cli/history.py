"""`wdsgen history`: the versions of a set."""

from typing import Annotated

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.inspecting.versions import change_in_words


def history(
    url: flags.Url,
    limit: Annotated[
        int | None, typer.Option(min=1, help="List only this many of the newest versions. Default: all.")
    ] = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """List a set's versions: what made each, and whether it can still be read."""
    versions = wdsgen.history(url, limit=limit, storage_options=flags.storage_options(storage))
    if as_json:
        terminal.say_json(versions)
        return
    rows = [
        [
            str(version["version"]),
            (version["time"] or "")[:19].replace("T", " "),
            change_in_words(version),
            f"{sum(version['samples'].values()):,}",
        ]
        for version in versions
    ]
    terminal.table("Version", ["Time (UTC)", "Change", "Samples"], rows, numbers=1)
