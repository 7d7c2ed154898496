"""`wdsgen history`: the versions of a set."""

from typing import Annotated, Any

import typer

import wdsgen
from wdsgen.cli import flags, terminal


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
            _change_in_words(version),
            f"{sum(version['samples'].values()):,}",
        ]
        for version in versions
    ]
    terminal.table("Version", ["Time (UTC)", "Change", "Samples"], rows, numbers=1)


def _change_in_words(version: dict[str, Any]) -> str:
    changes = dict(version["changes"])
    text = " ".join([version["command"], ", ".join(changes.pop("fields", ()))]).strip()
    if "to" in changes:
        text += f" to version {changes.pop('to')}"
    changes.pop("unchanged", None)
    counts = ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)
    if counts:
        text += f": {counts}"
    if not version["readable"]:
        text += " (files deleted)"
    return text
