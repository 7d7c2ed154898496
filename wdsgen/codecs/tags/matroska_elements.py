"""Reading a Matroska or WebM file's elements."""

from collections.abc import Iterator
from typing import NamedTuple

from wdsgen.storage.large import AnyBytes

SEGMENT, CLUSTER = 0x18538067, 0x1F43B675


class Element(NamedTuple):
    id: int
    start: int
    body: int
    """Where its content starts."""
    stop: int


def children(data: AnyBytes, parent: Element) -> Iterator[Element]:
    """The elements in `parent`. It raises a ValueError or a LookupError where they do not parse."""
    position = parent.body
    while position < parent.stop:
        yield (element := element_at(data, position, parent.stop))
        position = element.stop


def stated_stop(data: AnyBytes, element: Element) -> int | None:
    """Where its header says that the element ends, even past the file's end. None if it is open."""
    after_id = number_at(data, element.start)[1]
    size, body = number_at(data, after_id)
    return None if _is_open(size, body - after_id) else body + size


def _is_open(size: int, length: int) -> bool:
    """A live recording leaves all the bits of its sizes set."""
    return size == (1 << 7 * length) - 1


def element_at(data: AnyBytes, start: int, limit: int) -> Element:
    """A cut element ends at `limit`."""
    after_id = number_at(data, start)[1]
    kind = int.from_bytes(data[start:after_id], "big")
    size, body = number_at(data, after_id)
    if body > limit:
        raise ValueError("a cut header")
    is_open = _is_open(size, body - after_id)
    if is_open and kind == CLUSTER:
        stop = body
        while (
            stop < limit and not 0x10 <= byte_at(data, stop) <= 0x1F
        ):  # only a segment's children have such ids
            stop = element_at(data, stop, limit).stop
        return Element(kind, start, body, stop)
    return Element(kind, start, body, limit if is_open else min(body + size, limit))


def number_at(data: AnyBytes, start: int) -> tuple[int, int]:
    """A number whose leading zero bits give its length, and where it ends."""
    length = 9 - byte_at(data, start).bit_length()
    if length > 8:
        raise ValueError("no number")
    return int.from_bytes(data[start : start + length], "big") & ~(1 << 7 * length), start + length


def byte_at(data: AnyBytes, position: int) -> int:
    return data[position : position + 1][0]
