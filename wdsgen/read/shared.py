"""What the views of one split have in common, and how a new view finds it.

Nothing here has a lock, which a forked child could find held. Threads that race make a part twice.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from wdsgen.format.catalog import Catalog
from wdsgen.format.erasures import has_erasure
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, read_null
from wdsgen.format.versions import read_manifest, read_version
from wdsgen.read.erasures import ErasedRows, forget_erased
from wdsgen.read.marks import Marks
from wdsgen.read.selection import AllBut
from wdsgen.runtime.errors import MissingError, StorageError, WdsgenError
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

T = TypeVar("T")

_LOOK_SECONDS = 1

_in_use: "WeakValueDictionary[Hashable, SharedSplit]" = WeakValueDictionary()
_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


class SharedSplit:
    """One split at one version: all that no `where` changes. It lasts as long as any table of it.

    Args:
        newest: The set's newest version when it was opened. A split is not shared across a commit.
        erasures: How many the set had had by then.
    """

    def __init__(
        self,
        root: Location,
        manifest: Manifest,
        name: str,
        cache: Cache | None,
        newest: int = 0,
        erasures: int | None = None,
    ) -> None:
        if name not in manifest.splits:
            raise WdsgenError(
                f"{root} has no split {name!r}. Pass one that it has: {', '.join(manifest.splits)}."
            )
        self.root, self.manifest, self.name, self.cache, self.newest = root, manifest, name, cache, newest
        self.train_stats: dict[str, dict[str, float]] | None = None
        self._has_where = False
        self.erasures = manifest.erasures if erasures is None else erasures
        self.erased = ErasedRows(root, manifest)
        self._cleared, self._looked = 0, time.monotonic()
        self.renewals = 0
        """How often an erasure has given readers cause to open their files again."""
        self._renewed: list[Fragment] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedSplit, (self.root, self.manifest, self.name, self.cache, self.newest)

    @cached_property
    def fragments(self) -> list[Fragment]:
        return self.manifest.splits[self.name].fragments(self.root, self.cache)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.root, self.fragments, self.cache)

    @cached_property
    def marks(self) -> Marks:
        return Marks(self.root, self.manifest, self.name, self.fragments, self.catalog)

    @cached_property
    def is_local(self) -> bool:
        elsewhere = self.manifest.shard_root
        return self.root.is_local and (not elsewhere or Location(elsewhere).is_local)

    @cached_property
    def live(self) -> AllBut:
        """The rows that are not deleted."""
        split = self.manifest.splits[self.name]
        deleted = self.catalog.deleted_rows() if split.samples < split.rows else np.empty(0, np.int64)
        return AllBut(split.rows, deleted)

    @cached_property
    def null(self) -> Null:
        """The values for `cfg_dropout`. The null class is the number of classes, unless the set has one."""
        null = read_null(self.root, self.manifest, self.cache)
        if self.manifest.class_count is not None:
            null.setdefault("cls", np.array(max(len(self.manifest.classes or ()), self.manifest.class_count)))
        return null

    @property
    def stored_fragments(self) -> list[Fragment]:
        """The fragments with the files that they were last known to have. An erasure replaces some."""
        return self._renewed or self.fragments

    def erased_rows(self) -> np.ndarray:
        """int64 [rows, 2]: each row that was erased before the split was opened, and its erasure's number."""
        starts = zip(self.fragments, self.catalog.starts.tolist(), strict=False)
        parts = (one.erased_rows(self.root, self.cache) + np.array([start, 0]) for one, start in starts)
        return np.concatenate(list(parts))

    def look_for_erasures(self) -> None:
        """Learn which rows have been erased since the opening, and let go of all that holds their bytes."""
        if self.erased.look(self.fragments):
            self.renew()
        self.clear_cache()
        self._looked = time.monotonic()

    def look_now_and_then(self) -> None:
        """For a reader without epochs. An open file or a cache would go on giving it an erased sample."""
        if self.root.is_local:
            is_due = has_erasure(self.root, self.erased.count + 1)
        else:
            is_due = bool(self.cache) and time.monotonic() > self._looked + _LOOK_SECONDS
        if is_due:
            self.look_for_erasures()

    def renew(self) -> bool:
        """After a failed read: take up the files that erasures have written. False if there was none."""
        self.erased.look(self.fragments)
        if not self.erased.is_outdated:
            return False
        with suppress(MissingError):  # pruned too, which the read will say
            split = read_version(self.root, self.manifest.version).splits[self.name]
            if (fragments := split.fragments(self.root, self.cache)) != self.stored_fragments:
                self._renewed = fragments
                self.renewals += 1
        return True

    def clear_cache(self) -> None:
        """Drop from the cache what the set's known erasures have taken."""
        count = self.erased.count
        if self.cache and count > self._cleared and not (self.root.is_local and self.is_local):
            with suppress(StorageError):  # it is tried again at the next look
                self._cleared = forget_erased(self.root, self.cache, count)

    def expect_where(self) -> None:
        """Say that a view is about to select. From the second on, the columns that they read are kept."""
        if self._has_where:
            self.catalog.keeps_columns = True
        self._has_where = True

    def forget_columns(self) -> None:
        """Give back the memory of the columns that were kept for further views."""
        if "catalog" in vars(self):
            self.catalog.forget_columns()

    def with_cache(self, cache: Cache | None) -> "SharedSplit":
        if folder_of(cache) == folder_of(self.cache):
            return self
        shared = _first_alike(
            SharedSplit(self.root, self.manifest, self.name, cache, self.newest, self.erasures)
        )
        if self.erasures:
            once((shared, "erasures"), shared.look_for_erasures)
        return shared


def open_split(root: Location, version: int | None, name: str, cache: Cache | None) -> SharedSplit:
    """A split at this version, or at the newest. If any table has it open, the two share it."""
    with opening_together():
        manifest, newest = manifest_of(root, version), manifest_of(root)
        shared = _first_alike(SharedSplit(root, manifest, name, cache, newest.version, newest.erasures))
        if cache and newest.erasures:
            once((shared, "erasures"), shared.look_for_erasures)
        return shared


def manifest_of(root: Location, version: int | None = None) -> Manifest:
    """Like `read_manifest`, with one reading for all the views that are opened together."""
    if version is None:
        return once((_place(root), None), lambda: read_manifest(root))
    return once((_place(root), repr(version)), lambda: read_manifest(root, version, manifest_of(root)))


@contextmanager
def opening_together() -> Iterator[None]:
    """Within the block, many views ask storage each question once. Outside it, every answer is fresh."""
    answers = _answers.get()
    previous = _answers.set({} if answers is None else answers)
    try:
        yield
    finally:
        _answers.reset(previous)


def once(question: Hashable, find: Callable[[], T]) -> T:
    """The result of `find`, which is kept for as long as views are being opened together."""
    answers = _answers.get()
    if answers is None:
        return find()
    if question not in answers:
        answers[question] = find()
    return answers[question]


def folder_of(cache: Cache | None) -> str | None:
    return cache.folder if cache else None


def _first_alike(new: SharedSplit) -> SharedSplit:
    key = (_place(new.root), new.manifest.version, new.newest, new.name, folder_of(new.cache))
    found = _in_use.get(key)
    # A set that was deleted and made again has the same version numbers.
    if found is None or found.manifest != new.manifest or found.erased.count > new.erasures:
        found = _in_use[key] = new
    return once(found, lambda: found)  # so that it outlasts a view that is only tried


def _place(root: Location) -> Hashable:
    return root.url, str(root), repr(root.options)
