"""Overwriting parts of a video file, so that every offset in it stays right."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from operator import attrgetter, itemgetter
from typing import NamedTuple

from wdsgen.storage.large import BLOCK, AnyBytes, LargeBytes

_READ_AHEAD = 1 << 16


class _Edit(NamedTuple):
    """The bytes from `start` to `stop` become `head`, and then as many of `fill` as fit."""

    start: int
    stop: int
    head: bytes
    fill: bytes

    def within(self, start: int, stop: int) -> "_Edit":
        start, stop = max(start, self.start), min(stop, self.stop)
        return _Edit(start, stop, self.head[start - self.start : stop - self.start], self.fill)

    def content(self) -> bytes:
        return self.head.ljust(self.stop - self.start, self.fill)


class Overwriter:
    """Collects writes that do not overlap. `data` stays the original, and is cheap to read in small parts."""

    def __init__(self, data: AnyBytes) -> None:
        self._original = data
        self.data = _buffered(data) if isinstance(data, LargeBytes) else data
        self._edits: list[_Edit] = []

    @property
    def writes(self) -> int:
        return len(self._edits)

    def write(self, start: int, head: bytes, stop: int | None = None, fill: bytes = b"\0") -> None:
        """Write `head`, which is cut off at `stop` or filled up to it."""
        stop = start + len(head) if stop is None else max(stop, start)
        self._edits.append(_Edit(start, stop, head[: stop - start], fill))

    def is_zero(self, start: int, stop: int) -> bool:
        return not self._changes(_Edit(start, stop, b"", b"\0"))

    def zero(self, start: int, stop: int) -> None:
        if not self.is_zero(start, stop):
            self.write(start, b"", stop)

    def result(self, kept: Sequence[tuple[int, int]] = ()) -> AnyBytes:
        """The overwritten file, or the original object if that is the same.

        Args:
            kept: Ranges that no write changes, in order and without overlap.
        """
        parts = (part for edit in sorted(self._edits) for part in _outside(edit, kept))
        edits = [part for part in parts if self._changes(part)]
        if not edits:
            return self._original
        edited = LargeBytes(len(self._original), partial(_read_edited, self._original, edits))
        return edited if isinstance(self._original, LargeBytes) else bytes(edited)

    def _changes(self, edit: _Edit) -> bool:
        parts = (edit.within(start, start + BLOCK) for start in range(edit.start, edit.stop, BLOCK))
        return any(self.data[part.start : part.stop] != part.content() for part in parts)


def _outside(edit: _Edit, kept: Sequence[tuple[int, int]]) -> Iterator[_Edit]:
    position = edit.start
    first = bisect_right(kept, edit.start, key=itemgetter(1))
    for start, stop in kept[first : bisect_left(kept, edit.stop, key=itemgetter(0))]:
        if position < start:
            yield edit.within(position, start)
        position = stop
    if position < edit.stop:
        yield edit.within(position, edit.stop)


def _read_edited(data: AnyBytes, edits: list[_Edit], start: int, stop: int) -> bytes:
    original = memoryview(data[start:stop])
    pieces: list[bytes | memoryview] = []
    position = start
    first = bisect_right(edits, start, key=attrgetter("stop"))
    for edit in edits[first : bisect_left(edits, stop, key=attrgetter("start"))]:
        part = edit.within(start, stop)
        pieces += [original[position - start : part.start - start], part.content()]
        position = part.stop
    return b"".join([*pieces, original[position - start :]])


def _buffered(data: LargeBytes) -> LargeBytes:
    @lru_cache(8)
    def block(number: int) -> bytes:
        return data[number * _READ_AHEAD : (number + 1) * _READ_AHEAD]

    def read(start: int, stop: int) -> bytes:
        number, offset = divmod(start, _READ_AHEAD)
        end = offset + stop - start
        return block(number)[offset:end] if end <= _READ_AHEAD else data[start:stop]

    return LargeBytes(len(data), read)
