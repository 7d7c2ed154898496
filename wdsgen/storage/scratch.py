"""Bytes that wait on disk rather than in memory."""

import io
import os
import tempfile
from typing import NamedTuple, cast

from wdsgen.storage.location import Location


class ScratchRange(NamedTuple):
    offset: int
    size: int


class Scratch:
    """A file with no name, which goes when it is closed or collected, or its process is killed.

    It is made in `folder` if that is an existing local folder, since the temporary folder is often small.
    """

    _raw: io.RawIOBase | None = None

    def __init__(self, folder: Location) -> None:
        is_there = folder.is_local and os.path.isdir(folder.url)
        self._folder = folder if is_there else Location(tempfile.gettempdir())
        self._size = 0
        with self._folder.explaining("write to", OSError):
            self._file = tempfile.TemporaryFile(buffering=1 << 20, dir=self._folder.url)  # noqa: SIM115
        self._raw = cast(io.BufferedRandom, self._file).raw

    def append(self, data: bytes) -> ScratchRange:
        try:
            self._file.write(data)
        except OSError:
            with self._folder.explaining("write to"):
                raise
        self._size += len(data)
        return ScratchRange(self._size - len(data), len(data))

    def read(self, span: ScratchRange) -> bytes:
        data = b""
        try:
            self._file.flush()
            while len(data) < span.size:  # one call gives 2 GB at most
                if not (
                    part := os.pread(self._file.fileno(), span.size - len(data), span.offset + len(data))
                ):
                    raise OSError("a temporary file was cut")
                data += part
        except OSError:
            with self._folder.explaining("write to"):
                raise
        return data

    def close(self) -> None:
        # No flush, as the disk may be full or this a forked child. No global, as Python may be exiting.
        if self._raw:
            self._raw.close()

    __del__ = close
