"""Reading an MP4 or MOV file's boxes, and finding where each track's samples lie."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from wdsgen.storage.large import AnyBytes

Range = tuple[int, int]


class Box(NamedTuple):
    kind: bytes
    start: int
    body: int
    """Where its content starts."""
    stop: int


def children(data: AnyBytes, parent: Box) -> list[Box]:
    """The boxes in `parent`, up to the first that has no valid size. A cut box ends where its parent does."""
    return list(each_child(data, parent))


def each_child(data: AnyBytes, parent: Box) -> Iterator[Box]:
    """The boxes that `children` lists, each read only when it is asked for."""
    position = parent.body
    while position + 8 <= parent.stop:
        size, kind = _unpack(">I4s", data, position)
        body = position + 8
        if size == 1 and body + 8 <= parent.stop:
            size, body = _unpack(">Q", data, body)[0], body + 8
        stop = min(position + size, parent.stop) if size else parent.stop
        if stop < body or not any(data[position:body]):
            break
        yield Box(kind, position, body, stop)
        position = stop


def find(data: AnyBytes, parent: Box, *path: bytes) -> list[Box]:
    """The boxes at a path of kinds below `parent`."""
    found = [parent]
    for kind in path:
        found = [child for box in found for child in children(data, box) if child.kind == kind]
    return found


def _unpack(layout: str, data: AnyBytes, position: int) -> tuple[Any, ...]:
    return struct.unpack(layout, data[position : position + struct.calcsize(layout)])


def number(data: AnyBytes, position: int) -> int:
    return _unpack(">I", data, position)[0]


def track_id(data: AnyBytes, track: Box) -> int:
    header = find(data, track, b"tkhd")[0]
    has_long_times = _unpack("B", data, header.body)[0] == 1
    return number(data, header.body + (20 if has_long_times else 12))


def handler(data: AnyBytes, track: Box) -> bytes:
    """The kind of track, such as b"vide"."""
    box = find(data, track, b"mdia", b"hdlr")[0]
    return data[box.body + 8 : box.body + 12]


def chunk_ranges(data: AnyBytes, track: Box) -> list[tuple[int, int | None]]:
    """Where each of a track's chunks starts and stops. The stop is None where its table does not tell."""
    tables = {box.kind: box for box in children(data, find(data, track, b"mdia", b"minf", b"stbl")[0])}
    if b"co64" in tables:
        starts = _table(data, tables[b"co64"], 4, ">u8")
    else:
        starts = _table(data, tables[b"stco"], 4, ">u4")
    if not len(starts):
        return []
    # QuickTime's sound tables count audio frames and not bytes when they state one size for all.
    fixed_size = number(data, tables[b"stsz"].body + 4) if b"stsz" in tables else None
    if fixed_size is None or (fixed_size and handler(data, track) == b"soun"):
        return [(start, None) for start in starts.tolist()]
    first_chunks, samples, _ = _table(data, tables[b"stsc"], 4, ">u4", columns=3).reshape(-1, 3).T
    counts = samples[np.searchsorted(first_chunks, np.arange(len(starts)) + 1, "right") - 1]
    if fixed_size:
        sizes = counts * fixed_size
    else:
        totals = np.append(0, _table(data, tables[b"stsz"], 8, ">u4").cumsum())
        sizes = np.diff(totals[np.minimum(np.append(0, counts.cumsum()), len(totals) - 1)])
    return list(zip(starts.tolist(), (starts + sizes).tolist(), strict=True))


def _table(data: AnyBytes, box: Box, count_at: int, dtype: str, columns: int = 1) -> np.ndarray:
    """The numbers that follow a count, which lies `count_at` bytes into the box's content."""
    count = number(data, box.body + count_at) * columns
    return np.frombuffer(data[box.body + count_at + 4 : box.stop], dtype, count).astype(np.int64)


def fragment_ranges(data: AnyBytes, file: Box) -> Iterator[tuple[int, Range]]:
    """For each run of samples in a fragmented file, its track's id and where it lies."""
    defaults = find(data, file, b"moov", b"mvex", b"trex")
    default_sizes = {number(data, box.body + 4): number(data, box.body + 16) for box in defaults}
    for fragment in find(data, file, b"moof"):
        position = fragment.start
        for part in find(data, fragment, b"traf"):
            header = find(data, part, b"tfhd")[0]
            flags, track = _unpack(">II", data, header.body)
            base, at = position, header.body + 8
            if flags & 0x1:  # it states a base offset
                base, at = _unpack(">Q", data, at)[0], at + 8
            elif flags & 0x20000:  # the base is the fragment
                base = fragment.start
            at += 4 * (flags & 0xA).bit_count()  # past a description's index and a duration
            default_size = number(data, at) if flags & 0x10 else default_sizes.get(track, 0)
            position = base
            for run in find(data, part, b"trun"):
                offset, size = _run_extent(data, run, default_size)
                start = position if offset is None else base + offset
                position = start + size
                yield track, (start, position)


def _run_extent(data: AnyBytes, run: Box, default_size: int) -> tuple[int | None, int]:
    """A run's offset from its base, if it states one, and the size of its samples together."""
    flags, count = _unpack(">II", data, run.body)
    offset = _unpack(">i", data, run.body + 8)[0] if flags & 0x1 else None
    if not flags & 0x200:  # no size for each sample
        return offset, count * default_size
    start = run.body + 8 + 4 * (flags & 0x5).bit_count()
    columns = (flags & 0xF00).bit_count()
    rows = np.frombuffer(data[start : run.stop], ">u4", count * columns).reshape(count, columns)
    return offset, int(rows[:, 1 if flags & 0x100 else 0].sum(dtype=np.int64))
