"""Unusable samples: stopping at one, or listing them all."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from wdsgen.format.paths import SKIPPED_LIST
from wdsgen.format.sidefiles import SideFile, write_side_bytes
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location


class Skip(NamedTuple):
    position: int
    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause.rstrip('.')}."


def skip(position: int, origin: str, cause: WdsgenError, on_error: str) -> Skip:
    """Raises, unless `on_error` is "skip"."""
    skipped = Skip(position, origin, str(cause))
    if on_error != "skip":
        raise WdsgenError(f"{skipped} Fix the file, or pass --on-error skip.") from None
    return skipped


def read_skipped(root: Location) -> list[Skip]:
    """With negative positions, so that they stay ahead of any that are added."""
    lines = (root / SKIPPED_LIST).read().splitlines()
    return [Skip(number, **json.loads(line)) for number, line in enumerate(lines, -len(lines))]


def write_skipped(root: Location, folder: str, skipped: Sequence[Skip]) -> SideFile | None:
    """The commit copies it to `SKIPPED_LIST`."""
    lines = (json.dumps({"origin": origin, "cause": cause}) + "\n" for _, origin, cause in sorted(skipped))
    return write_side_bytes(root, folder, "skipped.jsonl", "".join(lines).encode()) if skipped else None
