"""The files beside the tars, written and read in checked pages."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, cast

from xxhash import xxh3_64, xxh3_64_hexdigest

from wdsgen.format.erasures import successor_of
from wdsgen.format.paths import HOME
from wdsgen.runtime.errors import DamagedError, DeniedError, MissingError
from wdsgen.storage.blob import Blob, RangeFile
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

_DIGITS = 16


class ReplacedError(MissingError):
    """An erasure has replaced a side file that was open."""


@dataclass(slots=True, unsafe_hash=True)  # never changed, but `frozen` is slow: see fragments.py
class SideFile:
    """A file under `.wdsgen/`, with a checksum for each page so that a part of it can be trusted."""

    name: str
    """From `.wdsgen/`."""
    size: int
    page_size: int
    checksums: str

    @classmethod
    def from_json(cls, values: dict[str, Any] | None) -> "SideFile | None":
        return None if values is None else cls(**values)

    @property
    def path(self) -> str:
        """From the set's folder."""
        return f"{HOME}/{self.name}"

    @property
    def content(self) -> str:
        """Its id in a cache."""
        return xxh3_64_hexdigest(self.checksums.encode())


def write_side_file(
    root: Location, folder: str, suffix: str, fill: Callable[[IO[bytes]], object], page: int = 1 << 18
) -> SideFile:
    """Write a file that is named for its content, so that no writer can replace it with other bytes."""
    with (root / folder).new_file(staged=True) as new:
        paged = _PageHasher(new.file, page)
        fill(cast(IO[bytes], paged))
        checksums = "".join(digest.hexdigest() for digest in paged.digests)
        new.name = f"{xxh3_64_hexdigest(checksums.encode())}.{suffix}"
    return SideFile(f"{folder.removeprefix(HOME + '/')}/{new.name}", paged.size, page, checksums)


def write_side_bytes(root: Location, folder: str, suffix: str, data: bytes) -> SideFile:
    return write_side_file(root, folder, suffix, lambda file: file.write(data))


class _PageHasher(io.RawIOBase):
    """Hashes each page on its way to the file."""

    def __init__(self, file: IO[bytes], page: int) -> None:
        self._file, self._page = file, page
        self.size = 0
        self.digests: list[xxh3_64] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            if not (used := self.size % self._page):
                self.digests.append(xxh3_64())
            part, rest = rest[: self._page - used], rest[self._page - used :]
            self.digests[-1].update(part)
            self.size += len(part)
        return self._file.write(data)


class SideFileReader:
    """If an erasure has replaced the file, it goes on with the new one, which has the same rows."""

    def __init__(self, root: Location, entry: SideFile, cache: Cache | None = None) -> None:
        self._root, self._cache = root, cache
        self._use(entry)

    def _use(self, entry: SideFile) -> None:
        self.entry = entry
        self._blob = Blob(self._root / entry.path, entry.size, entry.content, self._cache, owner=self._root)

    @property
    def location(self) -> Location:
        return self._blob.location

    def pages(self, first: int, last: int) -> bytes:
        """Pages `first` to `last`, that one excluded."""
        size = self.entry.page_size

        def is_sound(data: bytes) -> bool:
            view = memoryview(data)
            found = "".join(xxh3_64_hexdigest(view[at : at + size]) for at in range(0, len(view), size))
            return found == self.entry.checksums[first * _DIGITS : last * _DIGITS]

        return self.read_part(first * size, last * size, is_sound)

    def read_part(self, start: int, stop: int, is_sound: Callable[[bytes], bool]) -> bytes:
        def check(data: bytes) -> None:
            if not is_sound(data):
                raise DamagedError(f"{self.location} is damaged. Restore it, or convert the set again.")

        name = self.entry.name
        try:
            return self._blob.read_checked(start, stop, check)
        except (MissingError, DeniedError) as error:
            if successor := successor_of(self._root, name):
                self._use(SideFile(**successor))
                return self.read_part(start, stop, is_sound)
            if isinstance(error, DeniedError):
                raise
            raise MissingError(
                f"Cannot read {self.location}: there is no such file. If the set has been overwritten "
                "or pruned since it was opened, open it again. If not, restore the file."
            ) from None

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        entry, size = self.entry, self.entry.page_size
        first, end = start // size, entry.size if stop is None else stop
        data = self.pages(first, -(-end // size))[start - first * size : end - first * size]
        return data if self.entry is entry else self.read(start, stop)  # a successor may be longer

    def open(self) -> IO[bytes]:
        """A read raises `ReplacedError` if an erasure replaces the file, since offsets in it may move."""
        entry = self.entry

        def read(start: int, stop: int) -> bytes:
            data = self.read(start, stop)
            if self.entry is not entry:
                raise ReplacedError(f"Samples were erased from {self._root} meanwhile. Try again.")
            return data

        return io.BufferedReader(RangeFile(read, entry.size), 1)
