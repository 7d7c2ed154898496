"""A local cache of remote files, filled range by range.

An entry is one sparse file, named for the content that it mirrors: a table with a checksum for each
chunk, then the chunks at their own offsets. A chunk counts only if its checksum matches, so a hole, a
killed writer and a damaged disk all read as a miss. Processes that race write the same bytes to the
same place, which is why there are no locks.

A run evicts only what has lain unused since it began. Training reads every sample once before it reads any
twice, so evicting the run's own entries would replace bytes needed soon with bytes needed last.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from wdsgen.runtime.arguments import parse_bytes
from wdsgen.runtime.errors import WdsgenError, cause_of, warn
from wdsgen.storage.location import Url

CHUNK = 1 << 16
_SUFFIX = ".wdsgen-cache"
_LIST, _NOTE = ".wdsgen-list", ".wdsgen-note"
_OVERHEAD = 8192
"""The disk space that a write takes beyond its data, since the table and the last block fill pages."""
_FULL_SECONDS = 10
"""A cache that was found full is not measured again for this long."""

_lock = threading.Lock()
# A thread that held it during a fork does not exist in the child.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Cache:
    def __init__(self, folder: Url, limit: int | str, began: int | None = None) -> None:
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise WdsgenError("cache_dir must be the path of a local folder.")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self._limit = parse_bytes("cache_size", limit)
        self._began = time.time_ns() if began is None else began
        self._full_until = 0.0
        self._allowance = 0
        """How much may be added before the folder is measured again."""
        self._warned = False

    def __reduce__(self) -> tuple[type["Cache"], tuple[str, int, int]]:
        return Cache, (self.folder, self._limit, self._began)

    def read(
        self,
        content: str,
        size: int,
        start: int,
        stop: int,
        fetch: Callable[[int, int], bytes],
        owner: str = "",
    ) -> bytes:
        """A range of the file whose identity is `content`. `fetch(start, stop)` supplies what is missing.

        Args:
            owner: What the entry is listed under, for `keep_only`.
        """
        first, last = start // CHUNK, -(-stop // CHUNK)
        chunks = self._load(content, size, first, last)
        pieces: list[memoryview] = []
        for missing, run in groupby(range(first, last), lambda number: number not in chunks):
            numbers = list(run)
            low, high = numbers[0] * CHUNK, min((numbers[-1] + 1) * CHUNK, size)
            if not missing:
                pieces += [chunks[n][max(start - n * CHUNK, 0) : stop - n * CHUNK] for n in numbers]
            elif self._can_store(high - low):
                data = fetch(low, high)
                self._store(content, size, numbers[0], data, owner)
                pieces.append(memoryview(data)[max(start - low, 0) : stop - low])
            else:  # whole chunks are worth fetching only to be kept
                pieces.append(memoryview(fetch(max(start, low), min(stop, high))))
        return b"".join(pieces)

    def forget(self, content: str) -> None:
        with suppress(OSError):
            os.remove(self._path(content))

    def keep_only(self, owner: str, contents: Iterable[str]) -> None:
        """Forget all the owner's entries but these."""
        with suppress(OSError), open(self._path(owner, _LIST), errors="replace") as listed:
            for name in set(listed.read().split()).difference(map(_name, contents)):
                if name.isalnum():
                    with suppress(FileNotFoundError):
                        os.remove(os.path.join(self.folder, name + _SUFFIX))

    def note(self, text: str) -> None:
        """Remember that something was done to this cache. Only a hash of the text is stored."""
        with suppress(OSError):
            os.makedirs(self.folder, exist_ok=True)
            open(self._path(text, _NOTE), "w").close()

    def has_note(self, text: str) -> bool:
        return os.path.exists(self._path(text, _NOTE))

    def _path(self, content: str, suffix: str = _SUFFIX) -> str:
        return os.path.join(self.folder, _name(content) + suffix)

    def _load(self, content: str, size: int, first: int, last: int) -> dict[int, memoryview]:
        try:
            with open(self._path(content), "rb", buffering=0) as file:
                sums = os.pread(file.fileno(), 8 * (last - first), 8 * first)
                if not any(sums):
                    return {}
                data = memoryview(os.pread(file.fileno(), (last - first) * CHUNK, _place(size, first)))
                with suppress(OSError):  # another user's cache can still be read
                    os.utime(file.fileno())
        except OSError:
            return {}
        chunks = {first + i: data[i * CHUNK : (i + 1) * CHUNK] for i in range(last - first)}
        return {
            number: chunk
            for i, (number, chunk) in enumerate(chunks.items())
            if _checksum(content, number, chunk) == sums[8 * i : 8 * i + 8]
        }

    def _store(self, content: str, size: int, first: int, data: bytes, owner: str) -> None:
        view = memoryview(data)
        sums = [
            _checksum(content, first + at // CHUNK, view[at : at + CHUNK])
            for at in range(0, len(data), CHUNK)
        ]
        with self._writing():
            if self._make_room(len(data)):
                self._allowance -= len(data) + _OVERHEAD
                if owner and not os.path.exists(self._path(content)):
                    with open(self._path(owner, _LIST), "a") as listed:
                        listed.write(f"{_name(content)}\n")
                descriptor = os.open(self._path(content), os.O_WRONLY | os.O_CREAT, 0o666)
                try:
                    os.pwrite(descriptor, data, _place(size, first))
                    os.pwrite(descriptor, b"".join(sums), 8 * first)
                finally:
                    os.close(descriptor)

    def _can_store(self, count: int) -> bool:
        with self._writing():
            return self._make_room(count)
        return False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A cache that cannot be written counts as full."""
        try:
            with _lock:
                yield
        except OSError as error:
            self._allowance, self._full_until = 0, time.monotonic() + _FULL_SECONDS
            if not self._warned:
                self._warned = True
                cause = cause_of(error)
                warn(f"Cannot write to the cache in {self.folder}: {cause}. Reading goes on without it.")

    def _make_room(self, count: int) -> bool:
        count += _OVERHEAD
        if count <= self._allowance:
            return True
        if count > self._limit or time.monotonic() < self._full_until:
            return False
        entries = self._entries()
        free = self._limit - sum(used for _, used, _ in entries)
        # Measuring is slow, so a full cache is cleared by more than is needed now.
        wanted = max(count, self._limit // 32) if free < count else 0
        for last_use, used, path in sorted(entries):
            if free >= wanted or last_use >= self._began:
                break
            with suppress(FileNotFoundError):
                os.remove(path)
            free += used
        # Only a share, since other processes see the same free space.
        self._allowance = min(free, max(count, free // 16, self._limit // 1024))
        if free < count:
            self._full_until = time.monotonic() + _FULL_SECONDS
        return free >= count

    def _entries(self) -> list[tuple[int, int, str]]:
        """Each entry's time of last use, bytes on disk, and path."""
        os.makedirs(self.folder, exist_ok=True)
        entries = []
        with os.scandir(self.folder) as scan:
            for entry in scan:
                with suppress(FileNotFoundError):
                    if entry.name.endswith(_SUFFIX):
                        entries.append((entry.stat().st_mtime_ns, entry.stat().st_blocks * 512, entry.path))
        return entries


def _name(content: str) -> str:
    return xxh3_128_hexdigest(content.encode(errors="backslashreplace"))


def _place(size: int, number: int) -> int:
    """Where a chunk lies in its entry: after the table, which is rounded up to whole pages."""
    return (size // CHUNK * 8 // 4096 + 1) * 4096 + number * CHUNK


def _checksum(content: str, number: int, chunk: memoryview) -> bytes:
    return xxh3_64_digest(f"{content} {number}".encode() + xxh3_64_digest(chunk))
