"""The edits to one repository that wait for a commit, since the Hub allows about 128 commits an hour."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from wdsgen.runtime.errors import StorageError
from wdsgen.storage.hub.repository import Content, Copy, Edit, Repository

MOST_FILES = 500
"""In one commit. The Hub takes 25,000, but checks each file, and stops waiting after a minute."""
MOST_BYTES = 128 << 20
"""That wait in memory. The Hub takes 1 GB in one commit."""
MOST_SECONDS = 300
"""For which edits wait while more arrive, which is about how much work a kill can cost."""

Request = Callable[[Callable[[Repository], None]], None]
"""Runs an action on the repository, with retries."""


class Waiting:
    """Edits are committed in the order in which they were made. Safe for threads.

    Attributes:
        edits: By path in the repository. An edit stays here until it is committed.
    """

    def __init__(self, request: Request) -> None:
        self.edits: dict[str, Edit] = {}
        self._request, self._lock = request, threading.RLock()
        self._since = 0.0
        self._batches: Counter[int] = Counter()
        """How many batches each thread is within."""
        self._has_failed = False
        """Whether edits were dropped during the batches that are open."""

    def add(self, edits: Mapping[str, Edit]) -> None:
        with self._lock:
            if self._is_overwriting_a_source(edits):
                self.flush()
            if not self.edits:
                self._since = time.monotonic()
            for path, edit in edits.items():
                self.edits.pop(path, None)
                self.edits[path] = edit
            if not self.edits:
                return
            if self._bytes() > MOST_BYTES:
                self._free_memory(keep=edits)
            is_full = self._bytes() > MOST_BYTES
            is_old = time.monotonic() - self._since > MOST_SECONDS
            if is_full or is_old or (not self._batches and not all(map(_is_staged, edits.values()))):
                self.flush()
            elif len(self.edits) >= MOST_FILES:
                self.flush(leave=len(self.edits) % MOST_FILES)

    def move(self, path: str, target: str) -> None:
        with self._lock:
            if self.edits.get(path) or self.edits.get(target):
                self.flush()
            if path not in self.edits:  # or else it has been deleted
                self.add({target: Copy(path), path: None})

    def create(self, path: str, data: bytes) -> None:
        """Commit a file, with or after all that waits, unless the file exists."""
        with self._lock:
            if path in self.edits:
                self.flush()
            self.edits[path] = Content(len(data), data, replaces=False)
            self.flush()

    def take(self) -> dict[str, Edit]:
        """Give up the edits, for another process to commit."""
        with self._lock:
            edits, self.edits = self.edits, {}
            return edits

    def flush(self, leave: int = 0) -> None:
        """Commit all edits but the `leave` newest."""
        with self._lock:
            try:
                if self._has_failed:
                    raise StorageError(
                        "A commit to the Hub has failed, and its files are lost. Run this again."
                    )
                self._offer()
                while len(self.edits) > leave:
                    self._commit(dict(list(self.edits.items())[:MOST_FILES]))
            except BaseException:
                # Much later, these edits could undo another writer's work.
                self.edits, self._has_failed = {}, bool(self._batches)
                raise

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Edits of any thread wait until the block ends."""
        thread = threading.get_ident()
        with self._lock:
            self._batches[thread] += 1
        try:
            yield
        except BaseException:
            with suppress(Exception):  # the first error says more
                self._end_batch(thread)
            raise
        self._end_batch(thread)

    def _end_batch(self, thread: int) -> None:
        with self._lock:
            is_due = self._has_failed or not all(map(_is_staged, self.edits.values()))
            try:
                if is_due and self._batches[thread] == 1:
                    self.flush()
            finally:
                self._batches -= Counter([thread])
                self._has_failed = self._has_failed and bool(self._batches)

    def _commit(self, edits: Mapping[str, Edit]) -> None:
        self._request(lambda repository: repository.commit(edits))
        for path in edits:
            del self.edits[path]

    def _offer(self) -> None:
        files: dict[str, tuple[Content, str | bytes]] = {
            path: (edit, edit.data)
            for path, edit in self.edits.items()
            if isinstance(edit, Content) and edit.data and not edit.is_offered
        }
        if files:
            self._request(lambda repository: repository.upload(files))

    def _free_memory(self, keep: Mapping[str, Edit]) -> None:
        """The newest files are kept, since a receipt is read as soon as it is written."""
        self._offer()
        for path, edit in self.edits.items():
            if isinstance(edit, Content) and edit.sha256 and path not in keep:
                edit.data = None

    def _bytes(self) -> int:
        return sum(edit.size for edit in self.edits.values() if isinstance(edit, Content) and edit.data)

    def _is_overwriting_a_source(self, edits: Mapping[str, Edit]) -> bool:
        """A commit that both copies and replaces a file could not be repeated after a lost answer."""
        return any(isinstance(edit, Copy) and edits.get(edit.source) for edit in self.edits.values())


def _is_staged(edit: Edit) -> bool:
    return isinstance(edit, Content) and edit.is_staged
