"""The folder that a set is written to: what may be there already, and what we may delete."""

import fcntl
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from wdsgen.format.manifest import HOME, MANIFEST, WORK, Manifest, find_manifest, write_manifest
from wdsgen.runtime.errors import DamagedError, MissingError, WdsgenError
from wdsgen.storage.location import Location

_CLAIM = f"{WORK}/claim.json"
_SPLIT = r"[A-Za-z0-9][A-Za-z0-9_-]*"
_OUR_SHARD = re.compile(rf"({_SPLIT})/\d{{6,}}\.tar")


def check_split_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(_SPLIT, name):
        raise WdsgenError(f"A split's name may have only ASCII letters, digits, _ and -, unlike {name!r}.")
    return name


def shard_name(split: str, number: int) -> str:
    return f"{split}/{number:06d}.tar"


@contextmanager
def alone_in(dest: Location) -> Iterator[None]:
    """Take turns with other processes, such as the ranks of a job that each call `convert` or `index`."""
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


class Destination:
    """What a folder holds before we write to it.

    A writer leaves a claim before its first shard and removes it after the manifest, so that a later
    run can tell our unfinished work from other people's data.
    """

    def __init__(self, root: Location, *, overwrite: bool) -> None:
        self.root = root
        self.staging = root / WORK
        if root.entry():
            raise WdsgenError(f"{root} is a file. Give a folder for the set.")
        entries = root.files()
        self.state = [entry for entry in entries if entry.name.startswith(f"{HOME}/")]
        """Changes when anyone starts or finishes writing here."""
        self.sizes = {entry.name: entry.size for entry in entries}
        """Of the files that were here, by name."""
        self.manifest: Manifest | None = None
        self.claim: dict[str, Any] | None = None
        try:
            self.manifest = find_manifest(root) if MANIFEST in self.sizes else None
            self._is_foreign = bool(self.manifest and self.manifest.foreign)
        except DamagedError:
            if not overwrite:
                raise
            # Another tool's tars can have names like ours, so in doubt they are not ours to delete.
            self._is_foreign = b'"foreign": false' not in (root / MANIFEST).read()
        with suppress(MissingError, ValueError):
            claim = json.loads((root / _CLAIM).read()) if _CLAIM in self.sizes else None
            self.claim = claim if isinstance(claim, dict) else None

    @property
    def claimed(self) -> set[str]:
        """The splits that unfinished work has begun."""
        return set((self.claim or {}).get("splits", ()))

    def require_ours(self) -> None:
        """Refuse a folder whose data wdsgen did not write."""
        is_set = MANIFEST in self.sizes or self.claim is not None
        is_foreign = self._is_foreign or (self.claim or {}).get("command") == "index"
        others = sorted(
            name for name in self.sizes if not name.startswith(f"{HOME}/") and name != ".DS_Store"
        )
        if others and (is_foreign or not is_set):
            raise WdsgenError(
                f"{self.root} holds other data, such as {others[0]}. Choose an empty folder: "
                "--overwrite replaces only a set that wdsgen wrote."
            )

    def start(self, claim: dict[str, Any]) -> None:
        (self.root / _CLAIM).write(json.dumps(claim).encode(), self.staging)
        self.claim = claim

    def clear(self, claim: dict[str, Any], *, shards: bool = True) -> None:
        """Remove the set, and start anew. Files that are not the set's stay."""
        ours = self._our_shards() if shards else []
        for name in sorted(self.sizes.keys() - set(ours)) if shards else ():
            if (match := _OUR_SHARD.fullmatch(name)) and match[1] in claim["splits"]:
                raise WdsgenError(f"{self.root / name} is not part of the set, and is in the way. Move it.")
        # In this order, a kill at any point leaves a folder that is ours and does not look finished.
        self.start(claim | {"splits": sorted({*claim["splits"], *(name.split("/")[0] for name in ours)})})
        (self.root / MANIFEST).remove()
        for name in ours:
            (self.root / name).remove()
        self.remove_side_files()
        self.sizes, self.manifest = {}, None
        self.start(claim)

    def remove_side_files(self, keep: Collection[str] = ()) -> None:
        """Remove what was under `.wdsgen/`, but for the claim."""
        for name in self.sizes.keys() - {_CLAIM, *keep}:
            if name.startswith(f"{HOME}/"):
                (self.root / name).remove()

    def remove_shards(self, splits: Collection[str], keep: Collection[str] = ()) -> None:
        """Remove what an earlier, unfinished run wrote to these splits."""
        for name in self.sizes.keys() - set(keep):
            if (match := _OUR_SHARD.fullmatch(name)) and match[1] in splits:
                (self.root / name).remove()

    def has_files_in(self, split: str) -> bool:
        return any(name.startswith(f"{split}/") for name in self.sizes)

    def finish(self, manifest: Manifest) -> None:
        write_manifest(self.root, manifest)
        self.staging.remove_tree()

    def _our_shards(self) -> list[str]:
        splits = {*(self.manifest.splits if self.manifest else ()), *self.claimed}
        # Without a readable manifest, the index files still name the splits.
        splits |= {
            name[len(HOME) + 1 : -len(".wids.json")] for name in self.sizes if name.endswith(".wids.json")
        }
        return [name for name in self.sizes if (match := _OUR_SHARD.fullmatch(name)) and match[1] in splits]
