"""A local cache of remote files, filled range by range.

An entry is one sparse file, named for the content that it mirrors: a table with a checksum for each
chunk, then the chunks at their own offsets. A chunk counts only if its checksum matches, so a hole, a
killed writer and a damaged disk all read as a miss. Processes that race write the same bytes to the
same place, which is why there are no locks.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby

from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from wdsgen.runtime.arguments import parse_bytes
from wdsgen.runtime.errors import WdsgenError, cause_of, warn
from wdsgen.storage.location import Url

CHUNK = 1 << 16
_SUFFIX = ".wdsgen-cache"

_lock = threading.Lock()
# A thread that held it during a fork does not exist in the child.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Cache:
    def __init__(self, folder: Url, limit: int | str) -> None:
        if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
            raise WdsgenError("cache_dir must be the path of a local folder.")
        self._folder = os.path.abspath(os.path.expanduser(folder))
        self._limit = parse_bytes("cache_size", limit)
        self._allowance = 0
        """How much may be added before the folder is measured again."""
        self._warned = False

    def __reduce__(self) -> tuple[type["Cache"], tuple[str, int]]:
        return Cache, (self._folder, self._limit)

    def read(
        self, content: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes:
        """A range of the file whose identity is `content`. `fetch(start, stop)` supplies what is missing."""
        first, last = start // CHUNK, -(-stop // CHUNK)
        chunks = self._load(content, size, first, last)
        pieces: list[memoryview] = []
        for missing, run in groupby(range(first, last), lambda number: number not in chunks):
            numbers = list(run)
            if missing:
                data = fetch(numbers[0] * CHUNK, min((numbers[-1] + 1) * CHUNK, size))
                self._store(content, size, numbers[0], data)
                pieces.append(memoryview(data))
            else:
                pieces += [chunks[number] for number in numbers]
        pieces[-1] = pieces[-1][: len(pieces[-1]) - max(min(last * CHUNK, size) - stop, 0)]
        pieces[0] = pieces[0][start - first * CHUNK :]
        return b"".join(pieces)

    def forget(self, content: str) -> None:
        with suppress(OSError):
            os.remove(self._path(content))

    def _path(self, content: str) -> str:
        return os.path.join(self._folder, xxh3_128_hexdigest(content.encode()) + _SUFFIX)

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

    def _store(self, content: str, size: int, first: int, data: bytes) -> None:
        view = memoryview(data)
        sums = [
            _checksum(content, first + at // CHUNK, view[at : at + CHUNK])
            for at in range(0, len(data), CHUNK)
        ]
        try:
            with _lock:
                if self._make_room(len(data) + 8192):  # the table and the last block take whole pages
                    descriptor = os.open(self._path(content), os.O_WRONLY | os.O_CREAT, 0o666)
                    try:
                        os.pwrite(descriptor, data, _place(size, first))
                        os.pwrite(descriptor, b"".join(sums), 8 * first)
                    finally:
                        os.close(descriptor)
        except OSError as error:
            if not self._warned:
                self._warned = True
                cause = cause_of(error)
                warn(f"Cannot write to the cache in {self._folder}: {cause}. ReadOptions goes on without it.")

    def _make_room(self, count: int) -> bool:
        if count > self._limit:
            return False
        if count > self._allowance:
            entries = self._entries()
            free = self._limit - sum(used for _, used, _ in entries)
            # Measuring is slow, so a full cache is cleared by more than is needed now.
            wanted = max(count, self._limit // 32) if free < count else 0
            for _, used, path in sorted(entries):
                if free >= wanted:
                    break
                with suppress(FileNotFoundError):
                    os.remove(path)
                free += used
            # Only a share, since other processes see the same free space.
            self._allowance = min(free, max(count, free // 16, self._limit // 1024))
        self._allowance -= count
        return True

    def _entries(self) -> list[tuple[int, int, str]]:
        """Each entry's time of last use, bytes on disk, and path."""
        os.makedirs(self._folder, exist_ok=True)
        entries = []
        with os.scandir(self._folder) as scan:
            for entry in scan:
                with suppress(FileNotFoundError):
                    if entry.name.endswith(_SUFFIX):
                        entries.append((entry.stat().st_mtime_ns, entry.stat().st_blocks * 512, entry.path))
        return entries


def _place(size: int, number: int) -> int:
    """Where a chunk lies in its entry: after the table, which is rounded up to whole pages."""
    return (size // CHUNK * 8 // 4096 + 1) * 4096 + number * CHUNK


def _checksum(content: str, number: int, chunk: memoryview) -> bytes:
    return xxh3_64_digest(f"{content} {number}".encode() + xxh3_64_digest(chunk))
