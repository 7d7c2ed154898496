"""Finding a shard's bytes, which move as versions come and go."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from wdsgen.format.fragments import Shard
from wdsgen.format.indexed_tars import tars_folder
from wdsgen.format.manifest import Manifest
from wdsgen.format.paths import DATA, RETIRED, SHARD_NAME
from wdsgen.format.versions import require_kept
from wdsgen.runtime.errors import DamagedError, DeniedError, MissingError
from wdsgen.storage.blob import Blob
from wdsgen.storage.cache import Cache
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location

T = TypeVar("T")

NOT_THERE = (DamagedError, DeniedError, MissingError)
"""How a read fails when a shard has moved, or another tar still has its name."""


def own_paths(shard: Shard, manifest: Manifest) -> list[str]:
    """Where a shard that wdsgen wrote can lie, in the order that it moves. Any other file has none."""
    staged = [shard.staged] if shard.staged and shard.staged.startswith(f"{DATA}/") else []
    if shard.is_hidden:
        return [*staged, shard.name]
    if manifest.foreign or not SHARD_NAME.fullmatch(shard.name):
        return []
    return [*staged, shard.name, f"{RETIRED}/{shard.name}"]


class ShardFile:
    """Reads a shard from the place where it was last seen, and looks in the others when it has left."""

    def __init__(self, root: Location, manifest: Manifest, shard: Shard, cache: Cache | None) -> None:
        self.shard, self._cache = shard, cache
        self._root, self._manifest = root, manifest
        if manifest.foreign and not shard.is_hidden:
            self._usual = Confined(tars_folder(root, manifest.shard_root)).through_links(shard.name)
        else:
            self._usual = root / shard.name
        self._places = [root / path for path in own_paths(shard, manifest)] or [self._usual]
        self.blob = self._at(self._usual)

    def read_checked(self, start: int, stop: int, check: Callable[[bytes], None]) -> bytes:
        return self.use(lambda blob: blob.read_checked(start, stop, check))

    def use(self, action: Callable[[Blob], T]) -> T:
        """Run `action` on the shard, and again where the shard is found if it fails."""
        blob = self.blob
        # The first try may meet the tar that this one will replace, and each later one may meet a move.
        tries = len(self._places) if len(self._places) > 1 else 0
        for _ in range(tries):
            with suppress(*NOT_THERE):
                return action(blob)
            blob = self._at(self.find())
        try:
            return action(blob)
        except NOT_THERE:
            require_kept(self._root, self._manifest)
            raise

    def find(self) -> Location:
        """Where the shard lies now or, if it is gone, where it should.

        A move makes the new name before it removes the old, so looking in that order cannot miss it.
        """
        found = self._usual
        if len(self._places) == 1:
            return found
        for place in self._places:
            try:
                if place.entry():
                    found = place
                    break
            except DeniedError:
                continue
        self.blob = self._at(found)
        return found

    def _at(self, place: Location) -> Blob:
        return Blob(place, self.shard.size, self.shard.content, self._cache, owner=self._root)
