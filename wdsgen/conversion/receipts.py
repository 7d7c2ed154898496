"""What a finished unit leaves under `.wdsgen/work`, so that a later run need not do it again."""

import json
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa
from xxhash import xxh3_64_digest

from wdsgen.conversion.skipped import Skip
from wdsgen.runtime.errors import MissingError
from wdsgen.shards.fields import Field
from wdsgen.shards.manifest import WORK, Shard
from wdsgen.storage.location import Location


@dataclass
class Receipt:
    """Positions in it count the unit's own pieces, so that it outlives changes elsewhere in the source."""

    shards: list[tuple[Shard, pa.Table]] = field(default_factory=list)
    fields: dict[str, list[Field]] = field(default_factory=dict)
    """By split."""
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[Skip] = field(default_factory=list)
    tolerance: str = ""
    """The settings under which those were skipped."""


def receipt_name(fingerprint: str) -> str:
    return f"{WORK}/{fingerprint}.receipt"


def write_receipt(root: Location, fingerprint: str, receipt: Receipt) -> None:
    """A checksum, a line of JSON, then each shard's rows as an Arrow stream."""
    sink = pa.BufferOutputStream()
    facts = vars(receipt) | {"shards": [shard for shard, _ in receipt.shards]}
    sink.write(json.dumps(facts, default=vars).encode() + b"\n")
    for _, table in receipt.shards:
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write_table(table)
    body = sink.getvalue().to_pybytes()
    (root / receipt_name(fingerprint)).write(xxh3_64_digest(body) + body)


def read_receipt(root: Location, fingerprint: str) -> Receipt | None:
    try:
        data = (root / receipt_name(fingerprint)).read()
    except MissingError:
        return None
    if xxh3_64_digest(memoryview(data)[8:]) != data[:8]:
        return None
    end = data.index(b"\n", 8)
    facts = json.loads(data[8:end])
    streams = pa.BufferReader(data[end + 1 :])
    return Receipt(
        [(Shard(**shard), pa.ipc.open_stream(streams).read_all()) for shard in facts["shards"]],
        {split: list(map(Field.from_json, fields)) for split, fields in facts["fields"].items()},
        Counter(facts["counts"]),
        [Skip(*skipped) for skipped in facts["skipped"]],
        facts["tolerance"],
    )
