"""Finding the set that a tar belongs to, since its index may know more than the tar."""

import os
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wdsgen.format.indexed_tars import tars_folder
from wdsgen.format.manifest import Manifest
from wdsgen.format.meaning import Meaning
from wdsgen.format.versions import newest_since, read_head
from wdsgen.read.erasures import forget_erased
from wdsgen.read.table import Table
from wdsgen.runtime.errors import DamagedError, StorageError, StorageUnavailable
from wdsgen.storage import urls
from wdsgen.storage.cache import Cache
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location

_REMOTE_LEVELS = 3
"""How many folders around a remote tar are asked for an index. Each takes a request."""


class SplitTars:
    """The tars of one split, at the set's newest version."""

    def __init__(self, root: Location, manifest: Manifest, split: str, cache: Cache | None) -> None:
        self.root, self.manifest, self._split, self._cache = root, manifest, split, cache
        fragments = manifest.splits[split].fragments(root, cache)
        self.shards = [shard for one in fragments for shard in one.groups[0].shards]
        self.is_whole = [one.is_whole for one in fragments for _ in one.groups[0].shards]
        """For each tar, whether it holds its samples as they are now."""

    @cached_property
    def table(self) -> Table:
        return Table(self.root, self.manifest, self._split, self._cache)

    @cached_property
    def meaning(self) -> Meaning:
        keys = [field.key for field in self.manifest.splits[self._split].fields]
        return Meaning.of(self.root, self.manifest, keys)

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.searchsorted(self.table.catalog.column("shard"), np.arange(len(self.shards) + 1))

    def samples_in(self, numbers: Collection[int]) -> Table:
        """The samples of these tars."""
        edges = self._edges
        return self.table.among(np.concatenate([np.arange(edges[n], edges[n + 1]) for n in sorted(numbers)]))

    def are_all(self, numbers: Collection[int]) -> bool:
        """Whether these are all the tars that a user can see, which stand for the whole split."""
        return all(shard.is_hidden or number in numbers for number, shard in enumerate(self.shards))


class Owner(NamedTuple):
    """The split that has a tar, and the tar's number in it."""

    split: SplitTars
    number: int


class Owners:
    """Looks for an index in the folders around each tar. It asks about each folder once."""

    def __init__(self, cache: Cache | None = None) -> None:
        self._cache = cache
        self._by_folder: dict[str, dict[str, Owner]] = {}

    def of(self, tar: Location) -> Owner | None:
        """None for a tar that no set lists, or whose index lies elsewhere."""
        places = [tar, Location(os.path.realpath(tar.url))] if tar.is_local else [tar]
        for place in places:
            for folder in _folders_around(place):
                if folder.url not in self._by_folder:
                    self._by_folder[folder.url] = self._tars_of(Confined(folder))
                if owner := self._by_folder[folder.url].get(place.url):
                    return owner
        return None

    def _tars_of(self, root: Location) -> dict[str, Owner]:
        """By URL, the tars of the set in this folder, if there is one."""
        try:
            head = read_head(root)
        except StorageUnavailable:
            raise
        except StorageError:  # the user may have been given the tars alone
            return {}
        except DamagedError:
            if urls.is_http(root.url):  # some servers answer every address with a page
                return {}
            raise
        if not head.version:
            return {}
        manifest = newest_since(root, head)
        if self._cache and not root.is_local:
            forget_erased(root, self._cache, manifest.erasures)
        folder = Confined(tars_folder(root, manifest.shard_root))
        splits = [SplitTars(root, manifest, name, self._cache) for name in manifest.splits]
        return {
            folder.through_links(shard.name).url: Owner(split, number)
            for split in splits
            for number, shard in enumerate(split.shards)
        }


def _folders_around(place: Location) -> Iterator[Location]:
    levels = 0
    while place.parent.url != place.url and (place.is_local or levels < _REMOTE_LEVELS):
        place, levels = place.parent, levels + 1
        before, path, _ = urls.split(place.url)
        is_above_repository = before.endswith("hf://") and path.count("/") < 1 + path.startswith("datasets/")
        if is_above_repository or not path:  # no set lies above a bucket or a host
            return
        yield place
