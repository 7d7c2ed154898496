"""A file's content that is made piece by piece, and may be too much to hold in memory."""

import tempfile
from collections.abc import Iterator
from weakref import finalize

from wdsgen.storage.large import LargeBytes


class Spool:
    """A temporary file, which goes once neither it nor its `content` is in use."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="wdsgen-")  # noqa: SIM115
        finalize(self, self.file.close)

    def content(self) -> LargeBytes:
        return LargeBytes(self.file.seek(0, 2), self._read)

    def lines(self) -> Iterator[bytes]:
        self.file.seek(0)
        yield from self.file

    def _read(self, start: int, stop: int) -> bytes:
        self.file.seek(start)
        return self.file.read(stop - start)
