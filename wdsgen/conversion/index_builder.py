"""Collects each finished job's index rows and counts, and makes a fragment of each split."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from wdsgen.codecs.fields import Field, merge_fields
from wdsgen.conversion.hashes import CHUNK, CHUNK_SAMPLES
from wdsgen.format.fragments import Fragment
from wdsgen.jobs.receipts import Receipt
from wdsgen.jobs.samples import Position, Skip
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location
from wdsgen.write.index_writer import IndexWriter

JOB_CHUNK = "job_chunk"
"""In a receipt's index rows: which of the job's chunks each came from. Its `position` is its row in that."""


class RepeatedKey(NamedTuple):
    """A key, and the origins of two samples that have it."""

    key: str
    first: str
    second: str


class IndexBuilder:
    """For the set at `root`, with a folder for each split. `indexes` has the splits that have samples."""

    def __init__(self, root: Location, folders: Mapping[str, str], counts: Counter[str]) -> None:
        self.root, self._folders, self.counts = root, folders, counts.copy()
        self.indexes: dict[str, IndexWriter] = {}
        self.skipped: list[Skip] = []
        self._fields: dict[str, list[Field]] = {}

    def add(self, receipt: Receipt, numbers: Sequence[int], hashes: Sequence[int] | None = None) -> None:
        """`numbers` are those of the job's chunks in the source, and `hashes` theirs for a later update."""
        for name, shard, table in receipt.shards:
            if name not in self.indexes:
                self.indexes[name] = IndexWriter(self.root, self._folders[name])
            own = table[JOB_CHUNK].to_numpy()
            if hashes is not None:
                # Samples from another set bring those of that set's source.
                table = table.drop_columns({CHUNK, CHUNK_SAMPLES}.intersection(table.column_names))
                table = table.append_column(CHUNK, pa.array(np.array(hashes, np.uint64)[own]))
                table = table.append_column(CHUNK_SAMPLES, pa.array(np.array(receipt.result, np.int32)[own]))
            # The index writer only sorts by it: by the chunk, and then by the row.
            order = np.array(numbers, np.int64)[own] * 2**32 + table["position"].to_numpy()
            table = table.set_column(table.column_names.index("position"), "position", pa.array(order))
            self.indexes[name].add(shard, table.drop_columns(JOB_CHUNK))
        for name, fields in receipt.fields.items():
            self._fields[name] = merge_fields([*self._fields.get(name, ()), *fields])
        for item in receipt.skipped:
            self.skipped.append(
                item._replace(position=Position(numbers[item.position.chunk], item.position.row))
            )
        self.counts.update(receipt.counts)

    @property
    def class_count(self) -> int | None:
        counts = [index.class_count for index in self.indexes.values() if index.class_count is not None]
        return max(counts, default=None)

    def hide(self, folders: re.Pattern[str]) -> None:
        """Remove these folders from the counts and the causes, which the set is about to store."""
        self.skipped = [one._replace(cause=folders.sub("", one.cause)) for one in self.skipped]
        counts, self.counts = self.counts, Counter()
        for what, count in counts.items():
            self.counts[folders.sub("", what)] += count

    def tally(self) -> dict[str, Any]:
        """For the manifest, and from there for a `Report`."""
        return {"skipped": len(self.skipped), "counts": dict(sorted((+self.counts).items()))}

    def fragment(self, split: str, stacked: str | None) -> Fragment:
        """Write the split's index."""
        return self.indexes[split].finish_fragment(self._fields[split], stacked)

    def require_unique_keys(self, split: str) -> None:
        if repeat := self.repeated_key(split):
            raise WdsgenError(f"{repeat.second} is in the source twice. Remove one, and run again.")

    def repeated_key(self, split: str) -> RepeatedKey | None:
        """The first key that two samples of the split have. It compares hashes first, to save memory."""
        index = self.indexes[split]
        keys = (key for table in index.tables() for key in table["key"].to_pylist())
        hashes = np.fromiter((xxh3_64_intdigest(key.encode()) for key in keys), np.uint64, index.samples)
        hashes.sort()
        suspects = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        if not suspects:
            return None
        origins: dict[str, str] = {}
        for table in index.tables():
            for key, origin in zip(table["key"].to_pylist(), table["origin"].to_pylist(), strict=True):
                if key in origins:
                    return RepeatedKey(key, origins[key], origin)
                if xxh3_64_intdigest(key.encode()) in suspects:
                    origins[key] = origin
        return None
