"""The folder that a set is written to: what it holds already, and whether we may write there."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wdsgen.format.card import REPOSITORY_FILES
from wdsgen.format.change import Change
from wdsgen.format.commit import commit
from wdsgen.format.manifest import Manifest
from wdsgen.format.paths import HEAD, HOME, SHARD_NAME, VERSIONS, WORK
from wdsgen.format.publish import files_of, remove_files
from wdsgen.format.versions import find_manifest, newest_since, read_head
from wdsgen.runtime.errors import DamagedError, MissingError, WdsgenError
from wdsgen.storage.location import Location

CONVERSION = f"{WORK}/convert"
"""Has the receipts of an unfinished conversion."""
CLAIM = f"{CONVERSION}/options.json"


@contextmanager
def alone_in(dest: Location) -> Iterator[None]:
    """Take turns with this machine's other processes, such as ranks that each call `convert` or `index`.

    It only saves them from doing the same work. The commit keeps the set sound without it.
    """
    descriptor, is_new = None, dest.is_local and not os.path.exists(dest.url)
    with suppress(OSError):  # not every file system has locks, and one that cannot be written says so later
        if dest.is_local:
            os.makedirs(dest.url, exist_ok=True)
            descriptor = os.open(dest.url, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with suppress(OSError):
            if is_new:
                os.rmdir(dest.url)  # only if nothing was written
        if descriptor is not None:
            os.close(descriptor)


def read_json(location: Location) -> dict[str, Any] | None:
    """A note of unfinished work, if it is there and whole."""
    with suppress(MissingError, ValueError):
        value = json.loads(location.read())
        return value if isinstance(value, dict) else None
    return None


class Destination:
    """A folder as a writer finds it.

    Attributes:
        base: The newest version, which the writer's change starts from.
    """

    def __init__(self, root: Location, *, overwrite: bool) -> None:
        self.root, self._overwrite = root, overwrite
        self._leftovers: set[str] = set()
        """Files of ours that no readable manifest names. They are deleted after the commit."""
        if root.entry():
            raise WdsgenError(f"{root} is a file. Give a folder for the set.")
        try:
            self.base = find_manifest(root)
        except DamagedError:
            if not overwrite:
                raise
            self.base = self._salvage()

    def require_ours(self) -> None:
        """Refuse a folder whose data wdsgen did not write."""
        if self.base.splits and not self.base.foreign:
            return
        harmless = {".DS_Store", *self._leftovers, *(REPOSITORY_FILES if self.root.repository else ())}
        others = [
            entry.name
            for entry in self.root.files()
            if not entry.name.startswith(f"{HOME}/") and entry.name not in harmless
        ]
        # Another writer may just have published the first tars.
        newest = newest_since(self.root, self.base) if others else self.base
        if others and (newest.foreign or not newest.splits):
            raise WdsgenError(
                f"{self.root} holds other data, such as {others[0]}. Choose an empty folder: "
                "--overwrite replaces only a set that wdsgen wrote."
            )

    def require_room(self, split: str) -> None:
        """Refuse to put a split's tars among files that are not ours."""
        names = sorted(f"{split}/{name}" for name in (self.root / split).children())
        ours = self._shards_named(split) if names else 0
        for name in names:
            match = SHARD_NAME.fullmatch(name)
            if name in self._leftovers or (match and int(match[2]) < ours):
                continue
            if name.removeprefix(f"{split}/") not in (self.root / split).children():
                continue  # an overwrite has just deleted it
            if not self._overwrite:
                raise WdsgenError(f"{self.root / split} holds other data. Name another split.")
            if match:
                raise WdsgenError(f"{self.root / name} is not part of the set, and is in the way. Move it.")

    def commit(self, change: Change) -> Manifest:
        manifest = commit(self.root, self.base, change)
        if self._leftovers:
            remove_files(self.root, self._leftovers - files_of(self.root, manifest))
        return manifest

    def _shards_named(self, split: str) -> int:
        """How many tars the split has had. The head counts those that an overwrite has yet to free."""
        manifests = [newest_since(self.root, self.base)]
        with suppress(DamagedError):
            manifests.append(read_head(self.root))
        return max(manifest.next_shard.get(split, 0) for manifest in manifests)

    def _salvage(self) -> Manifest:
        """What an overwrite starts from, where the head or the newest manifest is damaged."""
        with suppress(DamagedError):
            if (newest := newest_since(self.root, Manifest())).version:
                return newest
        ours = [f"{HOME}/{entry.name}" for entry in (self.root / HOME).files()]
        # Another tool's tars can have names like ours, so in doubt they are not ours to delete.
        if HEAD in ours and b'"foreign": false' in (self.root / HEAD).read():
            lists = [name.removeprefix(f"{HOME}/") for name in ours if name.endswith(".wids.json")]
            self._leftovers = self._shards_in([name.removesuffix(".wids.json") for name in lists])
        self._leftovers.update(name for name in ours if name.endswith((".tar", ".bin", ".parquet", ".npy")))
        numbers = [name.removesuffix(".json") for name in (self.root / VERSIONS).children()]
        return Manifest(version=max((int(number) for number in numbers if number.isdecimal()), default=0))

    def _shards_in(self, splits: Any) -> set[str]:
        names = (f"{split}/{name}" for split in splits for name in (self.root / split).children())
        return set(filter(SHARD_NAME.fullmatch, names))
