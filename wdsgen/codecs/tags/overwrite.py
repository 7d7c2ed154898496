"""Overwriting parts of a video file, so that every offset in it stays right."""

import io
import re

_NOT_ZERO = re.compile(rb"[^\0]")


class Overwriter:
    """`data` stays the original. The file is copied only when something is first written."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.writes = 0
        self._file = io.BytesIO(data)

    def write(self, start: int, replacement: bytes | memoryview) -> None:
        self._file.seek(start)
        self._file.write(replacement)
        self.writes += 1

    def is_zero(self, start: int, stop: int) -> bool:
        return not _NOT_ZERO.search(self.data, start, stop)

    def zero(self, start: int, stop: int) -> None:
        if not self.is_zero(start, stop):
            self.write(start, bytes(stop - start))

    def result(self) -> bytes:
        return self._file.getvalue() if self.writes else self.data
