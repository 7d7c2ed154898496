"""The gather: reads ranges from disk or from the network, checks each, and hands their members to a sink."""

import json
import mmap
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.base import Target
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.pages import Unread
from wdsgen.format.films import SetFilms
from wdsgen.format.shard_file import ShardFile
from wdsgen.read.fetched import Fetched
from wdsgen.read.open_files import OpenFiles
from wdsgen.read.reads import Located, Reads
from wdsgen.runtime.errors import DamagedError
from wdsgen.storage import traffic
from wdsgen.storage.location import Location
from wdsgen.storage.ranges import plan_ranges

_PART = 1 << 20
"""How much is read before it is checked and copied on: little enough to stay in a core's own cache."""
_PART_RANGES = 1024
"""The most buffers that one system call takes."""
LARGE_RECORD = 1 << 16
"""From this size on, a system call for each record costs less than a second copy of it."""

Members = list[Any] | np.ndarray
"""One field of several samples: their values, with None where absent, or their bytes as a matrix."""


class Sink(Protocol):
    """Takes what the gather reads. The bytes are only valid during the call."""

    def wants(self, key: str) -> bool: ...

    def add(self, key: str, rows: np.ndarray, members: Members) -> None: ...

    def target(self, key: str) -> Target | None:
        """Where the gather may put this field's values itself, if that is known."""

    def mark_filled(self, key: str, rows: np.ndarray) -> None:
        """Note that the gather has written these rows of the target."""


class _Member(NamedTuple):
    key: str
    number: int | None
    span: slice | None
    """Where the member lies within a range, if that is the same in every range."""


class _Route(NamedTuple):
    """How a tensor goes from the file straight into the batch."""

    key: str
    before: memoryview
    """The buffer for the bytes after the previous tensor, which end with this tensor's header."""
    header: bytes
    rows: memoryview
    size: int


def damaged(shard: Location, key: bytes, offset: int) -> DamagedError:
    return DamagedError(
        f"{shard}: sample {key.decode()!r} at byte {offset:,} does not match its checksum, so the shard is "
        "damaged or was replaced. Restore it; `wdsgen verify` checks the rest."
    )


class Gatherer:
    """Reads one set on one thread. It uses `preadv`, since a truncated file would crash a memory map."""

    def __init__(self, shard_file: Callable[[int], ShardFile], files: OpenFiles | None) -> None:
        """`files` is None for a remote set."""
        self._shard_file, self._files = shard_file, files
        self._scratch = np.empty(0, np.uint8)
        self._fetched: Fetched | None = None
        self._keys = np.empty(0, "S1")
        self._uncounted = 0
        """The bytes read from open files. For speed, they are counted once for a whole gather."""

    def gather(self, located: Located, sink: Sink, rows: np.ndarray, fetched: Fetched | None = None) -> None:
        """Put the located samples in the sink's `rows`. Ranges that `fetched` lacks are read now."""
        self._fetched, self._keys = fetched, located.keys
        stacks = _Unstacker(sink)
        try:
            for reads in located.reads:
                if reads.stays_unread:
                    [key] = reads.members
                    sink.add(key, rows[reads.places], list(map(self._unread, reads.ranges, reads.places)))
                else:
                    self._gather(reads, stacks.of(reads, rows) if reads.stacked else sink, rows)
        finally:
            traffic.count(self._uncounted)
            self._fetched, self._uncounted = None, 0

    def _unread(self, member: np.void, place: int) -> Unread:
        file, offset, key = self._shard_file(int(member["shard"])), int(member["offset"]), self._keys[place]

        def read(start: int, stop: int, is_sound: Callable[[bytes], bool]) -> bytes:
            def check(data: bytes) -> None:
                if not is_sound(data):
                    raise damaged(file.blob.location, key, offset + start)

            return file.read_checked(offset + start, offset + stop, check)

        return Unread(int(member["size"]), read, int(member["checksum"]))

    def _gather(self, reads: Reads, sink: Sink, rows: np.ndarray) -> None:
        order = np.lexsort((reads.ranges["offset"], reads.ranges["shard"]))
        ranges, places = reads.ranges.take(order), reads.places[order]
        if self._files is not None:
            self._files.read_ahead(ranges["shard"], ranges["offset"], ranges["size"])
        largest = int(ranges["size"].max())
        if len(self._scratch) < max(largest, _PART):
            # A mapping starts a page, as a file does. numpy's own memory starts 16 bytes into a page, and
            # AMD's processors take three times as long over a copy that is shifted by so little.
            self._scratch = np.frombuffer(mmap.mmap(-1, max(largest, _PART), mmap.MAP_PRIVATE), np.uint8)
        members = [
            _Member(key, number, None if reads.stacked else _common_span(ranges, number))
            for key, number in reads.members.items()
            if sink.wants(key)
        ]
        if largest >= LARGE_RECORD and len(ranges) > 1 and not reads.stacked:
            # The first sample shows the tensors' shapes.
            self._read_in_parts(ranges[:1], places[:1], members, sink, rows)
            self._read_directly(ranges[1:], places[1:], members, sink, rows)
        else:
            self._read_in_parts(ranges, places, members, sink, rows)

    def _read_in_parts(
        self, ranges: np.ndarray, places: np.ndarray, members: list[_Member], sink: Sink, rows: np.ndarray
    ) -> None:
        """Neighbours are read with one system call, and each field is then copied with one call."""
        # Padding, k_repeat and the rows of a stacked record all want one range several times.
        is_new = np.ones(len(ranges), bool)
        is_new[1:] = (ranges["offset"][1:] != ranges["offset"][:-1]) | (
            ranges["shard"][1:] != ranges["shard"][:-1]
        )
        wanted_at = np.append(np.flatnonzero(is_new), len(ranges)).tolist()
        distinct = ranges if is_new.all() else ranges[is_new]
        shards, offsets, sizes = distinct["shard"], distinct["offset"], distinct["size"]

        stride, total = max(int(sizes.max()), 1), len(distinct)
        count, is_even = min(max(_PART // stride, 1), total, _PART_RANGES), sizes.min() == stride
        matrix, whole = self._scratch[: count * stride].reshape(count, stride), self._scratch.data
        slots = [whole[at : at + stride] for at in range(0, count * stride, stride)]
        apart = shards[1:] != shards[:-1]
        apart[count - 1 :: count] = True
        firsts, ends = plan_ranges(offsets, offsets + sizes, apart=apart)
        run_sizes = np.add.reduceat(sizes, firsts).tolist()
        runs = zip(shards[firsts].tolist(), offsets[firsts].tolist(), run_sizes, ends.tolist(), strict=True)
        checksums, targets = distinct["checksum"].tolist(), rows[places]

        for first in range(0, total, count):
            last = min(first + count, total)
            buffers = slots[: last - first]
            if not is_even:
                buffers = [
                    slot[:size] for slot, size in zip(buffers, sizes[first:last].tolist(), strict=True)
                ]
            at = 0
            while at < len(buffers):
                shard, offset, size, end = next(runs)
                self._read(
                    shard,
                    offset,
                    [whole[at * stride :][:size]] if is_even else buffers[at : end - first],
                    size,
                )
                at = end - first
            found = list(map(xxh3_64_intdigest, buffers))
            if found != checksums[first:last]:
                for i, checksum in enumerate(found, first):
                    if checksum != checksums[i]:
                        self._read_again(distinct[i], places[wanted_at[i]], [buffers[i - first]])

            wanted = slice(wanted_at[first], wanted_at[last])
            block = matrix[: last - first]
            if wanted.stop - wanted.start > last - first:
                owners = np.cumsum(is_new[wanted]) - 1
                buffers = [buffers[owner] for owner in owners.tolist()]
                block = block[owners] if stride < LARGE_RECORD else block[:0]
            for member in members:
                is_matrix = member.span and len(block)
                values = block[:, member.span] if is_matrix else _slices(member, buffers, ranges[wanted])
                sink.add(member.key, targets[wanted], values)

    def _read_directly(
        self, ranges: np.ndarray, places: np.ndarray, members: list[_Member], sink: Sink, rows: np.ndarray
    ) -> None:
        """Tensors like the first sample's are copied once, by the kernel, and checked in the batch."""
        scratch, routes, others, end = self._scratch.data, [], [], 0
        for member in sorted(members, key=lambda member: member.span.start if member.span else 0):
            target = sink.target(member.key)
            if member.span and target and target.size == member.span.stop - member.span.start:
                before = scratch[end : member.span.start + len(target.header)]
                values = target.rows.reshape(-1).data
                routes.append(_Route(member.key, before, target.header, values, target.rows.shape[1]))
                end = member.span.stop
            else:
                others.append(member)
        if not routes:
            self._read_in_parts(ranges, places, members, sink, rows)
            return
        # Each read leaves the core's caches cold, so the loop touches as few objects as it can.
        buffers = [scratch[:0]] * (2 * len(routes) + 1)
        buffers[:-1:2] = [route.before for route in routes]
        tensors = [(2 * i + 1, route.rows, route.size) for i, route in enumerate(routes)]
        headers = [route.before[-len(route.header) :] for route in routes]
        expected = b"".join(route.header for route in routes)
        digest, targets = xxh3_64(), rows[places]
        columns = (ranges[name].tolist() for name in ("shard", "offset", "size", "checksum"))
        for i, (row, shard, offset, size, checksum) in enumerate(
            zip(targets.tolist(), *columns, strict=True)
        ):
            for at, values, length in tensors:
                buffers[at] = values[row * length : (row + 1) * length]
            buffers[-1] = scratch[end:size]
            self._read(shard, offset, buffers, size)
            digest.reset()
            for buffer in buffers:
                digest.update(buffer)
            if digest.intdigest() != checksum:
                self._read_again(ranges[i], places[i], buffers)
            if b"".join(headers) != expected:
                self._read_in_parts(ranges[i : i + 1], places[i : i + 1], members, sink, rows)
                continue
            for member in others:
                sink.add(member.key, targets[i : i + 1], _slices(member, [scratch[:size]], ranges[i : i + 1]))
        for route in routes:
            sink.mark_filled(route.key, targets)

    def _read(self, shard: int, offset: int, buffers: list[memoryview], size: int) -> None:
        try:
            file = None if self._files is None else self._files[shard]
            if file and os.preadv(file.descriptor, buffers, offset) == size:
                self._uncounted += size
                return
        except OSError:
            pass
        data = self._fetched.get(shard, offset, size) if self._fetched else None
        if data is None:  # this slower path completes a short read, or explains a failure
            data = memoryview(self._shard_file(shard).read_checked(offset, offset + size, lambda data: None))
        _scatter(data, buffers)

    def _read_again(self, wanted: np.void, place: int, buffers: list[memoryview]) -> None:
        """Read a range again after a failed checksum, since the network or the cache may have damaged it."""
        file, offset = self._shard_file(int(wanted["shard"])), int(wanted["offset"])
        if self._files:
            self._files.pop(int(wanted["shard"]), None)  # the open file may be a tar that has been replaced

        def check(data: bytes) -> None:
            if xxh3_64_intdigest(data) != int(wanted["checksum"]):
                raise damaged(file.blob.location, self._keys[place], offset)

        _scatter(memoryview(file.read_checked(offset, offset + int(wanted["size"]), check)), buffers)


class _Unstacker:
    """Wraps a sink, and gives it only each sample's row of a stacked record's tensor and JSON."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._headers: dict[int, npy.Header] = {}
        self.wants, self.mark_filled = sink.wants, sink.mark_filled

    def of(self, reads: Reads, rows: np.ndarray) -> "_Unstacker":
        self._tensor, *self._listed = reads.stacked
        self._has_values = None in reads.members.values()
        if not self._has_values:
            numbers = zip(reads.ranges["checksum"].tolist(), reads.ranges["row"].tolist(), strict=True)
            self._numbers = dict(zip(rows[reads.places].tolist(), numbers, strict=True))
        return self

    def target(self, key: str) -> None:
        return None

    def add(self, key: str, rows: np.ndarray, members: Members) -> None:
        pairs = list(zip(rows.tolist(), members, strict=True))
        if key == self._tensor and not self._has_values:
            self._headers.update((row, npy.read_header(member)) for row, member in pairs)
            return
        if key == self._tensor:
            headers = self._headers
            members = [
                np.frombuffer(data, headers[row].dtype).reshape(headers[row].shape[1:]) for row, data in pairs
            ]
        elif key in self._listed:
            members = self._own_metas(pairs)
        self._sink.add(key, rows, members)

    def _own_metas(self, pairs: list[tuple[int, Any]]) -> list[Any]:
        """A record's list is parsed once for its rows, and again for a row that padding repeats."""
        parsed: dict[int, dict[int, Any]] = {}
        metas = []
        for row, data in pairs:
            record, number = self._numbers[row]
            unused = parsed.setdefault(record, {})
            if data is not None and number not in unused:
                unused.update(enumerate(json.loads(bytes(data))))
            metas.append(unused.pop(number, None))
        return metas


class WithFilms:
    """Wraps a sink, and ties each span that it is given to its film."""

    def __init__(self, sink: Sink, keys: Collection[str], films: SetFilms) -> None:
        self._sink, self._keys, self._films = sink, keys, films
        self.wants, self.target, self.mark_filled = sink.wants, sink.target, sink.mark_filled

    def add(self, key: str, rows: np.ndarray, members: Members) -> None:
        if key in self._keys:
            members = [None if member is None else self._films.span(bytes(member)) for member in members]
        self._sink.add(key, rows, members)


def _common_span(ranges: np.ndarray, number: int | None) -> slice | None:
    if number is None:
        size = int(ranges["size"][0])
        return slice(0, size) if size and (ranges["size"] == size).all() else None
    starts, sizes = ranges["start"][:, number], ranges["bytes"][:, number]
    start, size = int(starts[0]), int(sizes[0])
    return slice(start, start + size) if start and (starts == start).all() and (sizes == size).all() else None


def _slices(member: _Member, buffers: Sequence[memoryview], ranges: np.ndarray) -> list[memoryview | None]:
    if member.number is None:
        return list(buffers)
    starts, sizes = ranges["start"][:, member.number].tolist(), ranges["bytes"][:, member.number].tolist()
    spans = zip(buffers, starts, sizes, strict=True)
    return [buffer[start : start + size] if start else None for buffer, start, size in spans]


def _scatter(data: memoryview, buffers: Sequence[memoryview]) -> None:
    for buffer in buffers:
        buffer[:], data = data[: len(buffer)], data[len(buffer) :]
