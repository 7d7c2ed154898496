"""The sum of the receipts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.codecs.fields import Field
from wdsgen.conversion.receipts import Receipt
from wdsgen.conversion.skipped import Skip
from wdsgen.sources.base import ROW_BITS
from wdsgen.storage.location import Location
from wdsgen.write.index_writer import IndexWriter
from wdsgen.write.schema import Schema


class IndexBuilder:
    """For the set at `root`. `indexes` has the splits that have samples."""

    def __init__(self, root: Location, counts: Counter[str]) -> None:
        self.root, self.counts = root, counts.copy()
        self.indexes: dict[str, IndexWriter] = {}
        self.skipped: list[Skip] = []
        self._schemas: dict[str, Schema] = {}

    def add(self, receipt: Receipt, numbers: Sequence[int]) -> None:
        """`numbers` are those of its chunks in the source."""
        chunks = np.array(numbers, np.int64)
        for name, shard, table in receipt.shards:
            if name not in self.indexes:
                self.indexes[name] = IndexWriter(self.root, name)
            column = table.column_names.index("position")
            positions = pa.array(_in_source(table["position"].to_numpy(), chunks))
            self.indexes[name].add(shard, table.set_column(column, "position", positions))
        for name, fields in receipt.fields.items():
            self._schemas.setdefault(name, Schema(fields)).merge(fields)
        for item in receipt.skipped:
            self.skipped.append(item._replace(position=int(_in_source(item.position, chunks))))
        self.counts.update(receipt.counts)

    def tally(self) -> dict[str, Any]:
        """For the manifest, and from there for a `Report`."""
        return {"skipped": len(self.skipped), "counts": dict(sorted((+self.counts).items()))}

    def fields(self, split: str) -> list[Field]:
        return list(self._schemas[split].fields.values())


def _in_source(position: Any, chunks: np.ndarray) -> Any:
    return chunks[position >> ROW_BITS] << ROW_BITS | position & (1 << ROW_BITS) - 1
