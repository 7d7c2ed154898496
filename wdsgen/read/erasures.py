"""What a reader does about erasures: it notices those that follow its opening, and clears its cache."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from wdsgen.format.erasures import Erasure, erasures_after, read_erasure
from wdsgen.format.films import film_contents, films_in
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest
from wdsgen.format.versions import find_manifest, read_head
from wdsgen.runtime.errors import MissingError, StorageError
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location


class ErasedRows:
    """The rows of one version of a split that erasures after that version have taken. Safe for threads.

    Attributes:
        rows: Those that were known at the last look, in ascending order.
        count: How many erasures the set had had by then.
    """

    def __init__(self, root: Location, manifest: Manifest) -> None:
        self._root, self._first = root, manifest.erasures
        self.rows, self.count = np.empty(0, np.int64), manifest.erasures

    @property
    def is_outdated(self) -> bool:
        """Whether files that the version named when it was opened may have been replaced."""
        return self.count > self._first

    def look(self, fragments: Sequence[Fragment]) -> bool:
        """Ask the storage, with one request. Returns whether there has been another erasure."""
        known, rows, count = self.count, [self.rows], self.count
        with suppress(StorageError):  # a job that has all its samples in a cache outlasts an outage
            for erasure in erasures_after(self._root, known):
                rows += _rows_in(erasure, fragments)
                count += 1
        if count > self.count:
            self.rows, self.count = np.unique(np.concatenate(rows)), count
        return count > known

    def has(self, rows: np.ndarray) -> np.ndarray:
        return np.isin(rows, self.rows) if len(self.rows) else np.zeros(len(rows), bool)


def _rows_in(erasure: Erasure, fragments: Sequence[Fragment]) -> Iterator[np.ndarray]:
    start = 0
    for fragment in fragments:
        if fragment.id in erasure.rows:
            yield np.array(erasure.rows[fragment.id], np.int64) + start
        start += fragment.rows


def forget_erased(root: Location, cache: Cache, count: int) -> int:
    """Drop from the cache all that may hold what the set's first `count` erasures took.

    Returns how many of them need no further look, as they are finished.
    """
    new, finished = [], count
    for number in range(count, 0, -1):
        try:
            erasure = read_erasure(root, number)
        except MissingError:  # committed, and not begun
            finished = number - 1
            continue
        if cache.has_note(f"{root.address} {erasure.folder}"):
            break
        new.append((number, erasure))
    if not new:
        return finished
    finished = min(read_head(root).erasures, finished)
    # No record names the files of the versions that were pruned before it.
    cache.keep_only(root.address, set(_contents(root, find_manifest(root))))
    for number, erasure in reversed(new):
        for content in erasure.contents:
            cache.forget(content)
        for path in (*(path for _, path in erasure.tars), *erasure.deleted):
            cache.keep_only((Location(root) / path).address, ())
        if number <= finished:  # until then, a reader may fetch the old bytes again
            cache.note(f"{root.address} {erasure.folder}")
    return finished


def _contents(root: Location, manifest: Manifest) -> Iterator[str]:
    """The cache's ids for the files of a version."""
    fragments = [one for split in manifest.splits.values() for one in split.fragments(root)]
    yield from (file.content for file in manifest.side_files())
    for fragment in fragments:
        yield from (file.content for file in fragment.side_files())
        yield from (shard.content for shard in fragment.shards)
    for name in films_in(root, fragments):
        yield from film_contents(name)
