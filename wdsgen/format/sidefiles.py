"""The files beside the tars, written and read in checked pages."""

import io
from collections.abc import Callable
from typing import IO, Any, cast

from xxhash import xxh3_64, xxh3_64_hexdigest

from wdsgen.format.manifest import HOME, WORK, SideFile
from wdsgen.runtime.errors import DamagedError
from wdsgen.storage.blob import Blob, RangeFile
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

_DIGITS = 16


def write_side_file(
    root: Location, name: str, fill: Callable[[IO[bytes]], object], page: int = 1 << 18
) -> SideFile:
    with (root / HOME / name).create(root / WORK) as file:
        paged = _Paged(file, page)
        fill(cast(IO[bytes], paged))
    return SideFile(name, paged.size, page, "".join(digest.hexdigest() for digest in paged.digests))


class _Paged(io.RawIOBase):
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
    def __init__(self, root: Location, entry: SideFile, cache: Cache | None) -> None:
        self._entry = entry
        self._blob = Blob(
            root / HOME / entry.name, entry.size, xxh3_64_hexdigest(entry.checksums.encode()), cache
        )

    def pages(self, first: int, last: int) -> bytes:
        """Pages `first` to `last`, that one excluded."""
        size = self._entry.page_size

        def check(data: bytes) -> None:
            view = memoryview(data)
            found = "".join(xxh3_64_hexdigest(view[at : at + size]) for at in range(0, len(view), size))
            if found != self._entry.checksums[first * _DIGITS : last * _DIGITS]:
                raise DamagedError(f"{self._blob.location} is damaged. Restore it, or convert the set again.")

        return self._blob.read_checked(first * size, last * size, check)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        size, stop = self._entry.page_size, self._entry.size if stop is None else stop
        first = start // size
        return self.pages(first, -(-stop // size))[start - first * size : stop - first * size]

    def open(self) -> IO[bytes]:
        if self._entry.size <= 4 * self._entry.page_size:  # one request in place of one for each column
            return io.BytesIO(self.read())
        return io.BufferedReader(RangeFile(self.read, self._entry.size), 1)
