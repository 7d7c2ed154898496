"""The samples that a user has removed, which an update must not bring back from the source."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest

from wdsgen.format.manifest import Manifest
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_file
from wdsgen.storage.location import Location

IDENTITY = pa.schema(
    [
        ("key", pa.string()),
        ("origin", pa.string()),
        ("content", pa.uint64()),
        ("subject", pa.uint64()),
        ("split", pa.string()),
    ]
)
"""All that a sample is known by. A hash that the set lacks is 0."""


class Removed(NamedTuple):
    samples: pa.Table
    """With the columns of `IDENTITY`."""
    key_hashes: set[int]
    """Format 2 kept only the `key_hash` of each."""

    def all_key_hashes(self) -> set[int]:
        splits, keys = self.samples["split"].to_pylist(), self.samples["key"].to_pylist()
        return self.key_hashes.union(map(key_hash, splits, keys))


def key_hash(split: str, key: str) -> int:
    return xxh3_64_intdigest(f"{split}:{key}".encode())


def write_removed(root: Location, folder: str, samples: pa.Table) -> SideFile:
    return write_side_file(
        root, folder, "removed.parquet", partial(pq.write_table, samples, compression="zstd")
    )


def read_removed(root: Location, manifest: Manifest) -> Removed:
    tables, hashes = [IDENTITY.empty_table()], set[int]()
    for file in manifest.removed:
        data = SideFileReader(root, file).read()
        if file.name.endswith(".parquet"):
            tables.append(pq.ParquetFile(pa.BufferReader(data)).read())
        else:
            hashes.update(np.frombuffer(data, "<u8").tolist())
    return Removed(pa.concat_tables(tables), hashes)
