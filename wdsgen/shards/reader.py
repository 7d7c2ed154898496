"""Reading samples at known places in the shards, and checking every byte read."""

import json
import os
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.runtime.errors import DamagedError
from wdsgen.shards import npy
from wdsgen.shards.collate import Column
from wdsgen.shards.fields import ROWS
from wdsgen.shards.npy import Buffer
from wdsgen.storage.blob import Blob

Fetched = Mapping[tuple[int, int], Buffer]
"""Unchecked bytes, by shard and offset."""

_PART = 1 << 19
"""How much is read before it is checked and copied on: little enough to stay in a core's own cache."""


@dataclass(frozen=True)
class Shelf:
    """A split's shards, and how to take its records apart."""

    shards: Sequence[Blob]
    names: Sequence[str]
    stacked: str | None

    @property
    def is_local(self) -> bool:
        return self.shards[0].location.is_local

    def damaged(self, location: np.void) -> DamagedError:
        return DamagedError(
            f"{self.shards[location['shard']].location}: sample {location['key'].decode()!r} at byte "
            f"{location['offset']:,} does not match its checksum, so the shard is damaged or was replaced. "
            "Restore it; `wdsgen verify` checks the rest."
        )

    def extents(self, locations: np.ndarray) -> np.ndarray:
        """uint64 [sample, range, (shard, offset, size, checksum)]: one range, or two for a stacked row."""
        ranges = [[locations["shard"], locations["offset"], locations["size"], locations["checksum"]]]
        if self.stacked:
            offsets = locations["offset"] + locations["row_start"]
            ranges.append([locations["shard"], offsets, locations["row_size"], locations["row_checksum"]])
        return np.array(ranges, np.uint64).transpose(2, 0, 1)

    def samples(self, locations: np.ndarray, data: Sequence[Sequence[Buffer]]) -> list[dict[str, Any]]:
        """Raw samples, from the checked bytes of their extents."""
        samples = []
        metas: dict[int, Any] = {}
        spans = zip(
            locations["key"].tolist(), locations["start"].tolist(), locations["bytes"].tolist(), strict=True
        )
        for i, (key, starts, sizes) in enumerate(spans):
            record = memoryview(data[i][0])
            sample: dict[str, Any] = {"__key__": key.decode()}
            for name, start, size in zip(self.names, starts, sizes, strict=True):
                if start:
                    sample[name] = record[start : start + size]
            if self.stacked:
                header = npy.read_header(sample[self.stacked])
                sample[self.stacked] = np.frombuffer(data[i][1], header.dtype).reshape(header.shape[1:])
                del sample[ROWS]
                if "json" in sample:
                    # Parsed once for a group's rows, and again for a row that padding repeats.
                    rows = metas.setdefault(int(locations["checksum"][i]), {})
                    if (row := int(locations["row"][i])) not in rows:
                        rows.update(enumerate(json.loads(bytes(sample["json"]))))
                    sample["json"] = rows.pop(row)
            samples.append(sample)
        return samples

    def read(self, locations: np.ndarray, fetched: Fetched | None = None) -> list[dict[str, Any]]:
        """Raw samples from any storage. A range that `fetched` lacks, or has wrong, is read now."""
        checked: dict[tuple[int, int], Buffer] = {}

        def read(i: int, shard: int, offset: int, size: int, checksum: int) -> Buffer:
            def check(data: bytes) -> None:
                if xxh3_64_intdigest(data) != checksum:
                    raise self.damaged(locations[i])

            if (shard, offset) not in checked:  # the rows of a group share their first
                data = fetched.get((shard, offset)) if fetched else None
                if data is None or xxh3_64_intdigest(data) != checksum:
                    data = self.shards[shard].read_checked(offset, offset + size, check)
                checked[shard, offset] = data
            return checked[shard, offset]

        extents = enumerate(self.extents(locations).tolist())
        return self.samples(locations, [[read(i, *extent) for extent in ranges] for i, ranges in extents])


class LocalReader:
    """The fast way to read plain records from local files. For one thread."""

    def __init__(self, shelf: Shelf, open_files: int) -> None:
        self._shelf, self._limit = shelf, open_files
        self._files: OrderedDict[int, int] = OrderedDict()
        self._scratch = np.empty(0, np.uint8)
        weakref.finalize(self, _close, self._files)

    def parts(
        self, locations: np.ndarray, names: Sequence[str]
    ) -> Iterator[tuple[np.ndarray, dict[str, Column]]]:
        """Yield some of the rows, with their fields. Each part is overwritten by the next.

        The samples are read in stored order, and neighbours with one system call.
        """
        order = np.lexsort((locations["offset"], locations["shard"]))
        shards, offsets, sizes, checksums, starts, lengths = (
            locations[name][order] for name in ("shard", "offset", "size", "checksum", "start", "bytes")
        )
        stride = int(sizes.max())
        count = max(_PART // stride, 1)
        if len(self._scratch) < count * stride:
            self._scratch = np.empty(count * stride, np.uint8)
        matrix = self._scratch[: count * stride].reshape(count, stride)
        slots = [row.data for row in matrix[: len(order)]]
        is_even = sizes.min() == stride
        follows = (shards[1:] == shards[:-1]) & (offsets[1:] == offsets[:-1] + sizes[:-1])
        follows[count - 1 :: count] = False
        runs = iter([*(np.flatnonzero(~follows) + 1).tolist(), len(order)])
        fields = [(name, self._shelf.names.index(name)) for name in names]
        # A field that lies at one place in every record is a column of the matrix.
        fixed = ((starts == starts[0]) & (lengths == lengths[0]) & (starts > 0)).all(axis=0).tolist()
        shards, offsets, sizes, checksums = (
            shards.tolist(),
            offsets.tolist(),
            sizes.tolist(),
            checksums.tolist(),
        )

        for first in range(0, len(order), count):
            last = min(first + count, len(order))
            records = (
                slots[: last - first]
                if is_even
                else [slot[:size] for slot, size in zip(slots, sizes[first:last], strict=False)]
            )
            at = first
            while at < last:
                end = next(runs)
                self._read(shards[at], offsets[at], records[at - first : end - first], sum(sizes[at:end]))
                at = end
            found = list(map(xxh3_64_intdigest, records))
            if found != checksums[first:last]:
                bad = next(i for i, checksum in enumerate(found, first) if checksum != checksums[i])
                raise self._shelf.damaged(locations[order[bad]])
            columns: dict[str, Column] = {}
            for name, i in fields:
                if fixed[i]:
                    columns[name] = matrix[: last - first, starts[0, i] : starts[0, i] + lengths[0, i]]
                else:
                    spans = zip(
                        records, starts[first:last, i].tolist(), lengths[first:last, i].tolist(), strict=True
                    )
                    columns[name] = [
                        record[start : start + size] if start else None for record, start, size in spans
                    ]
            yield order[first:last], columns

    def _read(self, shard: int, offset: int, buffers: list[memoryview], size: int) -> None:
        try:
            if os.preadv(self._open(shard), buffers, offset) == size:
                return
        except OSError:
            pass
        # A short read is legal, and a failure needs its explanation: the slow way gives either.
        data = memoryview(self._shelf.shards[shard].read(offset, offset + size))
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
