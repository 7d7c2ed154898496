"""What is left of a finished job, so that a later run need not do it again."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from wdsgen.codecs.fields import Field
from wdsgen.format.fragments import Shard
from wdsgen.jobs.samples import Position, Skip
from wdsgen.runtime.errors import MissingError
from wdsgen.storage.location import Location
from wdsgen.write.shard import table_bytes

SUFFIX = ".receipt"
_LAYOUT = 1
"""Seeds the checksum, so that a receipt in another layout counts as damaged, and its job is done again."""


class ListedShard(NamedTuple):
    split: str
    shard: Shard
    rows: pa.Table
    """Its part of the index."""


@dataclass
class Receipt:
    """What one job made. Its positions count the job's own chunks, so it outlives changes to other chunks."""

    shards: list[ListedShard] = field(default_factory=list)
    fields: dict[str, list[Field]] = field(default_factory=dict)
    """By split, the fields of those shards."""
    other_files: dict[str, int] = field(default_factory=dict)
    """The size of each further file that it wrote, by its path from the set's folder."""
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[Skip] = field(default_factory=list)
    tolerance: str = ""
    """The settings under which those were skipped. The runner fills it in."""
    result: Any = None
    """What else its kind of job has to tell, as JSON values."""
    tables: list[pa.Table] = field(default_factory=list)
    """Further results that are too large for JSON."""

    @property
    def files(self) -> dict[str, int]:
        """The size of every file that the job wrote, by its path from the set's folder."""
        return {
            one.shard.name: one.shard.size for one in self.shards if one.shard.is_hidden
        } | self.other_files


def digest(*parts: object) -> str:
    """A fingerprint of values whose repr is always the same."""
    return xxh3_128_hexdigest(ascii(parts).encode())


def receipt_file(folder: Location, fingerprint: str) -> Location:
    return folder / (fingerprint + SUFFIX)


def write_receipt(file: Location, receipt: Receipt) -> None:
    """A checksum, a line of JSON, then each table as an Arrow stream."""
    shards = [(one.split, one.shard) for one in receipt.shards]
    info = json.dumps(vars(receipt) | {"shards": shards, "tables": len(receipt.tables)}, default=asdict)
    tables = [*(one.rows for one in receipt.shards), *receipt.tables]
    body = b"".join([info.encode(), b"\n", *map(table_bytes, tables)])
    file.write(xxh3_64_digest(body, _LAYOUT) + body, staged=True)


def read_receipt(file: Location) -> Receipt | None:
    """None if it is missing or damaged."""
    try:
        data = file.read()
    except MissingError:
        return None
    if xxh3_64_digest(memoryview(data)[8:], _LAYOUT) != data[:8]:
        return None
    end = data.index(b"\n", 8)
    info = json.loads(data[8:end])
    streams = pa.BufferReader(data[end + 1 :])

    def next_table() -> pa.Table:
        return pa.ipc.open_stream(streams).read_all()

    return Receipt(
        shards=[ListedShard(split, Shard(**shard), next_table()) for split, shard in info["shards"]],
        fields={split: list(map(Field.from_json, fields)) for split, fields in info["fields"].items()},
        other_files=info["other_files"],
        counts=Counter(info["counts"]),
        skipped=[Skip(Position(*position), origin, cause) for position, origin, cause in info["skipped"]],
        tolerance=info["tolerance"],
        result=info["result"],
        tables=[next_table() for _ in range(info["tables"])],
    )
