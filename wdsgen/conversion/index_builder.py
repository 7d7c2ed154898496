"""Collects each finished job's index rows and counts, and makes a fragment of each split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from wdsgen.codecs.fields import Field, merge_fields
from wdsgen.conversion.hashes import CHUNK, CHUNK_SAMPLES
from wdsgen.format.fragments import Fragment
from wdsgen.jobs.receipts import Receipt
from wdsgen.jobs.skipped import Skip
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import ROW_BITS
from wdsgen.storage.location import Location
from wdsgen.write.index_writer import IndexWriter


class IndexBuilder:
    """For the set at `root`, with a folder for each split. `indexes` has the splits that have samples."""

    def __init__(self, root: Location, folders: Mapping[str, str], counts: Counter[str]) -> None:
        self.root, self._folders, self.counts = root, folders, counts.copy()
        self.indexes: dict[str, IndexWriter] = {}
        self.skipped: list[Skip] = []
        self._fields: dict[str, list[Field]] = {}

    def add(self, receipt: Receipt, numbers: Sequence[int], hashes: Sequence[int] | None = None) -> None:
        """`numbers` are those of the job's chunks in the source, and `hashes` theirs for a later update."""
        chunks = np.array(numbers, np.int64)
        for name, shard, table in receipt.shards:
            if name not in self.indexes:
                self.indexes[name] = IndexWriter(self.root, self._folders[name])
            positions = table["position"].to_numpy()
            if hashes is not None:
                own = positions >> ROW_BITS
                # Samples from another set bring those of that set's source.
                table = table.drop_columns({CHUNK, CHUNK_SAMPLES}.intersection(table.column_names))
                table = table.append_column(CHUNK, pa.array(np.array(hashes, np.uint64)[own]))
                table = table.append_column(
                    CHUNK_SAMPLES, pa.array(np.array(receipt.chunk_samples, np.int32)[own])
                )
            column = table.column_names.index("position")
            self.indexes[name].add(
                shard, table.set_column(column, "position", pa.array(_in_source(positions, chunks)))
            )
        for name, fields in receipt.fields.items():
            self._fields[name] = merge_fields([*self._fields.get(name, ()), *fields])
        for item in receipt.skipped:
            self.skipped.append(item._replace(position=int(_in_source(item.position, chunks))))
        self.counts.update(receipt.counts)

    @property
    def class_count(self) -> int | None:
        counts = [index.class_count for index in self.indexes.values() if index.class_count is not None]
        return max(counts, default=None)

    def tally(self) -> dict[str, Any]:
        """For the manifest, and from there for a `Report`."""
        return {"skipped": len(self.skipped), "counts": dict(sorted((+self.counts).items()))}

    def fragment(self, split: str, stacked: str | None) -> Fragment:
        """Write the split's index."""
        return self.indexes[split].finish_fragment(self._fields[split], stacked)

    def require_unique_keys(self, split: str) -> None:
        """Compares their hashes first, which take far less memory."""
        index = self.indexes[split]
        keys = (key for table in index.tables() for key in table["key"].to_pylist())
        hashes = np.fromiter((xxh3_64_intdigest(key.encode()) for key in keys), np.uint64, index.samples)
        hashes.sort()
        suspects, seen = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()), set()
        for table in index.tables() if suspects else ():
            for key, origin in zip(table["key"].to_pylist(), table["origin"].to_pylist(), strict=True):
                if key in seen:
                    raise WdsgenError(f"{origin} is in the source twice. Remove one, and run again.")
                if xxh3_64_intdigest(key.encode()) in suspects:
                    seen.add(key)


def _in_source(position: Any, chunks: np.ndarray) -> Any:
    return chunks[position >> ROW_BITS] << ROW_BITS | position & (1 << ROW_BITS) - 1
