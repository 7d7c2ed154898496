"""`history`: the versions of a set."""

from datetime import UTC, datetime
from typing import Any

from wdsgen.format import format_1
from wdsgen.format.manifest import Manifest
from wdsgen.format.versions import read_manifest, read_version
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location, Options, Url


def history(url: Url, *, limit: int | None = None, storage_options: Options = None) -> list[dict[str, Any]]:
    """List a set's versions, the oldest first.

    Args:
        limit: List only this many of the newest versions.

    Returns:
        For each version: its number as "version", its "time", the "command" that made it, that command's
        "changes", the "samples" in each split, and whether it is still "readable".
    """
    return versions_of(Confined(url, storage_options), limit)


def versions_of(root: Location, limit: int | None) -> list[dict[str, Any]]:
    newest = read_manifest(root)
    numbers = range(1, newest.version + 1)
    if limit is not None:
        numbers = numbers[-check_int("limit", limit) :]
    return list(ordered_map(lambda number: _about(root, newest, number), numbers, threads=16, ahead=32))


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


def change_in_words(version: dict[str, Any]) -> str:
    """What made one of the versions that `history` gives."""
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
