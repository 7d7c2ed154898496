"""Reading samples at known places in the shards, and checking every byte read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.codecs import npy
from wdsgen.codecs.fields import ROWS
from wdsgen.codecs.npy import Buffer
from wdsgen.read.fetched import Fetched
from wdsgen.runtime.errors import DamagedError
from wdsgen.storage.blob import Blob


@dataclass(frozen=True)
class ShardReader:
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
                data: Buffer | None = fetched.get(shard, offset, size) if fetched else None
                if data is None or xxh3_64_intdigest(data) != checksum:
                    data = self.shards[shard].read_checked(offset, offset + size, check)
                checked[shard, offset] = data
            return checked[shard, offset]

        extents = enumerate(self.extents(locations).tolist())
        return self.samples(locations, [[read(i, *extent) for extent in ranges] for i, ranges in extents])
