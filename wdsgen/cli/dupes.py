"""`wdsgen dupes`: the groups of duplicates as a list, as JSON or as a contact sheet."""

import shlex
from typing import Annotated

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.cli.terminal import say
from wdsgen.editing.dupes.groups import DISTANCE, MOST_DISTANCE
from wdsgen.inspecting.duplicates import SHOWN_COPIES, SHOWN_GROUPS, group_title, summary_lines
from wdsgen.runtime.arguments import counted
from wdsgen.storage.location import Location


def dupes(
    url: flags.Url,
    keys: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Write the keys of the surplus copies to this file, for `remove --keys`."
        ),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the groups in this PNG file.")
    ] = None,
    distance: Annotated[
        int,
        typer.Option(
            min=0, max=MOST_DISTANCE, help="How many of the 64 bits of two pictures' hashes may differ."
        ),
    ] = DISTANCE,
    where: flags.Where = None,
    version: flags.Version = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Find exact and near duplicates, such as resized or re-compressed pictures, within and across splits."""
    options = flags.storage_options(storage)
    with terminal.progress("Comparing") as progress:
        found = wdsgen.dupes(
            url,
            keys=keys,
            sheet=sheet,
            distance=distance,
            where=where,
            version=version,
            storage_options=options,
            progress=progress,
        )
    if as_json:
        terminal.say_json(found)
        return
    headline, *details = summary_lines(found)
    say(headline, "bold")
    for line in details:
        say(line)
    groups = found["groups"]
    for group in groups[:SHOWN_GROUPS]:
        rows = [
            [sample["match"], sample["split"], sample["key"], sample["origin"]]
            for sample in group["samples"][:SHOWN_COPIES]
        ]
        terminal.table(group_title(group), ["Split", "Key", "Origin"], rows)
    if len(groups) > SHOWN_GROUPS:
        say(f"... and {counted(len(groups) - SHOWN_GROUPS, 'more group')}, which --json lists.")
    if groups:
        say()
        if keys:
            say(f"Next: wdsgen remove {shlex.quote(str(Location(url, options)))} --keys {shlex.quote(keys)}")
        else:
            say("--keys FILE lists the copies for `wdsgen remove`.")
