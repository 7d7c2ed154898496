"""The samples that a user has removed, which an update must not bring back from the source."""

import re
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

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
_STACKED_KEY = re.compile(r"(.*)(_\d{2,3})", re.DOTALL)


class Removed(NamedTuple):
    samples: pa.Table
    """With the columns of `IDENTITY`."""
    key_hashes: set[int]
    """Format 2 kept only the `key_hash` of each."""
    erased: pa.Table
    """Like `samples`, with the `veiled_key` of each, and with hashes for its origin."""

    def all_key_hashes(self) -> set[int]:
        splits, keys = self.samples["split"].to_pylist(), self.samples["key"].to_pylist()
        return self.key_hashes.union(map(key_hash, splits, keys))


def key_hash(split: str, key: str) -> int:
    return xxh3_64_intdigest(f"{split}:{key}".encode())


def veiled(text: str) -> str:
    return f"erased-{xxh3_64_hexdigest(text.encode())}"


def veiled_key(key: str) -> str:
    """What stands for an erased key. A stacked row keeps its number, as its record's other rows need it."""
    match = _STACKED_KEY.fullmatch(key)
    return veiled(match[1]) + match[2] if match else veiled(key)


def write_removed(root: Location, folder: str, samples: pa.Table) -> SideFile:
    return write_side_file(
        root, folder, "removed.parquet", partial(pq.write_table, samples, compression="zstd")
    )


def read_removed(root: Location, manifest: Manifest) -> Removed:
    tables, hashes = [IDENTITY.empty_table()], set[int]()
    for file in manifest.removed:
        if file.name.endswith(".parquet"):
            tables.append(read_listed(root, file))
        else:
            hashes.update(np.frombuffer(SideFileReader(root, file).read(), "<u8").tolist())
    return Removed(pa.concat_tables(tables), hashes, read_erased(root, manifest))


def read_erased(root: Location, manifest: Manifest) -> pa.Table:
    return pa.concat_tables([IDENTITY.empty_table(), *(read_listed(root, file) for file in manifest.erased)])


def read_listed(root: Location, file: SideFile) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(SideFileReader(root, file).read())).read()
