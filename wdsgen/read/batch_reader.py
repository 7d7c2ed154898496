"""The fast way to read plain records into a batch."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.read.collate import Collator, Column
from wdsgen.read.fetched import Fetched
from wdsgen.read.reader import ShardReader

_PART = 1 << 19
"""How much is read before it is checked and copied on: little enough to stay in a core's own cache."""
LARGE_RECORD = 1 << 16
"""From this size on, a system call for each record costs less than a second copy of it."""


class _Member(NamedTuple):
    name: str
    number: int
    span: slice | None
    """Where it lies, if that is the same in every record."""


class _Route(NamedTuple):
    """How a tensor goes from the file straight into the batch."""

    before: memoryview
    """Takes the bytes since the last tensor, which end with this one's header."""
    header: bytes
    rows: memoryview
    size: int


class BatchReader:
    """For one thread. Local files are read with `preadv`: mapping them would make a cut file a crash."""

    def __init__(self, shelf: ShardReader, open_files: int) -> None:
        self._shelf, self._limit = shelf, open_files
        self._files: OrderedDict[int, int] = OrderedDict()
        self._scratch = np.empty(0, np.uint8)
        self._is_local = shelf.is_local
        self._fetched: Fetched | None = None
        weakref.finalize(self, _close, self._files)

    def read(
        self,
        locations: np.ndarray,
        names: Sequence[str],
        batch: Collator,
        rows: np.ndarray,
        fetched: Fetched | None,
    ) -> None:
        """Check the samples, in stored order, and put their named members in the batch's `rows`."""
        self._fetched = fetched
        try:
            self._read_records(locations, names, batch, rows)
        finally:
            self._fetched = None

    def _read_records(
        self, locations: np.ndarray, names: Sequence[str], batch: Collator, rows: np.ndarray
    ) -> None:
        order = np.lexsort((locations["offset"], locations["shard"]))
        locations, rows = locations.take(order), rows[order]
        starts, lengths, largest = locations["start"], locations["bytes"], int(locations["size"].max())
        if len(self._scratch) < max(largest, _PART):
            self._scratch = np.empty(max(largest, _PART), np.uint8)
        members = []
        for name in names:
            i = self._shelf.names.index(name)
            start, length = int(starts[0, i]), int(lengths[0, i])
            is_fixed = start and (starts[:, i] == start).all() and (lengths[:, i] == length).all()
            members.append(_Member(name, i, slice(start, start + length) if is_fixed else None))
        if largest < LARGE_RECORD or len(rows) == 1:
            self._read_in_parts(locations, members, batch, rows)
            return
        self._read_in_parts(locations[:1], members, batch, rows[:1])  # which shows the tensors' shapes
        self._read_directly(locations[1:], members, batch, rows[1:])

    def _read_in_parts(
        self, locations: np.ndarray, members: list[_Member], batch: Collator, rows: np.ndarray
    ) -> None:
        """Neighbours are read with one system call, and each field is then copied with one call."""
        shards, offsets, sizes = locations["shard"], locations["offset"], locations["size"]
        stride, total = int(sizes.max()), len(rows)
        count, is_even = min(max(_PART // stride, 1), total), sizes.min() == stride
        matrix, whole = self._scratch[: count * stride].reshape(count, stride), self._scratch.data
        slots = [whole[at : at + stride] for at in range(0, count * stride, stride)]
        follows = (shards[1:] == shards[:-1]) & (offsets[1:] == offsets[:-1] + sizes[:-1])
        follows[count - 1 :: count] = False
        firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
        ends, run_sizes = [*firsts[1:].tolist(), total], np.add.reduceat(sizes, firsts).tolist()
        runs = zip(shards[firsts].tolist(), offsets[firsts].tolist(), run_sizes, ends, strict=True)
        checksums = locations["checksum"].tolist()

        for first in range(0, total, count):
            last = min(first + count, total)
            records = slots[: last - first]
            if not is_even:
                records = [
                    slot[:size] for slot, size in zip(records, sizes[first:last].tolist(), strict=True)
                ]
            at = 0
            while at < len(records):
                shard, offset, size, end = next(runs)
                buffers = [whole[at * stride :][:size]] if is_even else records[at : end - first]
                self._read(shard, offset, buffers, size)
                at = end - first
            found = list(map(xxh3_64_intdigest, records))
            if found != checksums[first:last]:
                bad = next(i for i, checksum in enumerate(found, first) if checksum != checksums[i])
                raise self._shelf.damaged(locations[bad])
            batch.add(rows[first:last], _columns(members, matrix, records, locations[first:last]))

    def _read_directly(
        self, locations: np.ndarray, members: list[_Member], batch: Collator, rows: np.ndarray
    ) -> None:
        """Tensors like the first sample's are copied once, by the kernel, and checked in the batch."""
        scratch, routes, others, end = self._scratch.data, [], [], 0
        for member in sorted(members, key=lambda member: member.span.start if member.span else 0):
            target = batch.targets.get(member.name)
            if member.span and target and target.size == member.span.stop - member.span.start:
                before = scratch[end : member.span.start + len(target.header)]
                routes.append(
                    _Route(before, target.header, target.rows.reshape(-1).data, target.rows.shape[1])
                )
                end = member.span.stop
            else:
                others.append(member)
        if not routes:
            self._read_in_parts(locations, members, batch, rows)
            return
        digest = xxh3_64()
        facts = (locations[name].tolist() for name in ("shard", "offset", "size", "checksum"))
        for i, (row, shard, offset, size, checksum) in enumerate(zip(rows.tolist(), *facts, strict=True)):
            buffers: list[memoryview] = []
            for before, _, values, length in routes:
                buffers += (before, values[row * length : (row + 1) * length])
            buffers.append(scratch[end:size])
            self._read(shard, offset, buffers, size)
            digest.reset()
            for buffer in buffers:
                digest.update(buffer)
            if digest.intdigest() != checksum:
                raise self._shelf.damaged(locations[i])
            one = slice(i, i + 1)
            if any(bytes(before[-len(header) :]) != header for before, header, _, _ in routes):
                self._read_in_parts(locations[one], members, batch, rows[one])
            elif others:
                batch.add(rows[one], _columns(others, self._scratch[None], [scratch], locations[one]))

    def _read(self, shard: int, offset: int, buffers: list[memoryview], size: int) -> None:
        try:
            if self._is_local and os.preadv(self._open(shard), buffers, offset) == size:
                return
        except OSError:
            pass
        data = self._fetched.get(shard, offset, size) if self._fetched else None
        # A short read is legal, and a failure needs its explanation: the slow way gives either.
        data = data or memoryview(self._shelf.shards[shard].read(offset, offset + size))
        for buffer in buffers:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]

    def _open(self, shard: int) -> int:
        if shard not in self._files:
            if len(self._files) >= self._limit:
                os.close(self._files.popitem(last=False)[1])
            blob = self._shelf.shards[shard]
            descriptor = os.open(blob.location.url, os.O_RDONLY)
            if os.fstat(descriptor).st_size != blob.size:
                os.close(descriptor)
                raise OSError
            self._files[shard] = descriptor
        return self._files[shard]


def _close(files: Mapping[int, int]) -> None:
    for descriptor in files.values():
        os.close(descriptor)


def _columns(
    members: list[_Member], matrix: np.ndarray, records: list[memoryview], locations: np.ndarray
) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name, i, span in members:
        if span:
            columns[name] = matrix[: len(records), span]
        else:
            spans = zip(
                records, locations["start"][:, i].tolist(), locations["bytes"][:, i].tolist(), strict=True
            )
            columns[name] = [record[start : start + size] if start else None for record, start, size in spans]
    return columns
