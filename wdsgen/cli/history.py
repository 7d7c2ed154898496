"""`wdsgen history`: the versions of a set."""

from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from wdsgen.cli import flags, terminal
from wdsgen.format import format_1
from wdsgen.format.manifest import Manifest
from wdsgen.format.versions import read_manifest, read_version
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location


def history(
    url: flags.Url,
    limit: Annotated[
        int | None, typer.Option(min=1, help="List only this many of the newest versions. Default: all.")
    ] = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """List a set's versions: what made each, and whether it can still be read."""
    root = Confined(url, flags.storage_options(storage))
    newest = read_manifest(root)
    numbers = range(1, newest.version + 1)
    if limit:
        numbers = numbers[-limit:]
    versions = list(ordered_map(lambda number: _about(root, newest, number), numbers, threads=16, ahead=32))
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


def _about(root: Location, newest: Manifest, number: int) -> dict[str, Any]:
    manifest = newest if number == newest.version else read_version(root, number)
    seconds = (root / format_1.manifest_name(newest.format_version, number)).modified()
    change = dict(manifest.change)
    return {
        "version": number,
        "time": seconds and datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds"),
        "command": change.pop("command", ""),
        "changes": change,
        "samples": {name: split.samples for name, split in manifest.splits.items()},
        "readable": number >= newest.oldest,
    }


def _change_in_words(version: dict[str, Any]) -> str:
    changes = dict(version["changes"])
    text = " ".join([version["command"], ", ".join(changes.pop("fields", ()))]).strip()
    counts = ", ".join(f"{count:,} {what}" for what, count in changes.items() if count)
    if counts:
        text += f": {counts}"
    if not version["readable"]:
        text += " (files deleted)"
    return text
