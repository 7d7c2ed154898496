"""What is left of a converted job or an indexed tar, so that a later run need not do it again."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field

import pyarrow as pa
from xxhash import xxh3_64_digest, xxh3_128_hexdigest

from wdsgen.codecs.fields import Field
from wdsgen.format.fragments import Shard
from wdsgen.jobs.skipped import Skip
from wdsgen.runtime.errors import MissingError
from wdsgen.storage.location import Location
from wdsgen.write.shard import table_bytes


@dataclass
class Receipt:
    """What one job made. Its positions count the job's own chunks, so it outlives changes to other chunks."""

    shards: list[tuple[str, Shard, pa.Table]] = field(default_factory=list)
    """Each with its split, and its rows."""
    fields: dict[str, list[Field]] = field(default_factory=dict)
    """By split."""
    counts: Counter[str] = field(default_factory=Counter)
    skipped: list[Skip] = field(default_factory=list)
    chunk_samples: list[int] = field(default_factory=list)
    """How many samples each chunk had, the skipped ones included."""
    tolerance: str = ""
    """The settings under which those were skipped."""
    scores: list[pa.Table] = field(default_factory=list)
    """From `add`: for each score, its rows and values."""


def digest(*parts: object) -> str:
    """A fingerprint of values whose repr is always the same."""
    return xxh3_128_hexdigest(ascii(parts).encode())


def receipt_name(fingerprint: str) -> str:
    return f"{fingerprint}.receipt"


def write_receipt(folder: Location, fingerprint: str, receipt: Receipt) -> None:
    """A checksum, a line of JSON, then each table as an Arrow stream."""
    shards = [(split, shard) for split, shard, _ in receipt.shards]
    info = json.dumps(vars(receipt) | {"shards": shards, "scores": len(receipt.scores)}, default=asdict)
    tables = [*(table for _, _, table in receipt.shards), *receipt.scores]
    body = b"".join([info.encode(), b"\n", *map(table_bytes, tables)])
    (folder / receipt_name(fingerprint)).write(xxh3_64_digest(body) + body)


def read_receipt(folder: Location, fingerprint: str) -> Receipt | None:
    try:
        data = (folder / receipt_name(fingerprint)).read()
    except MissingError:
        return None
    if xxh3_64_digest(memoryview(data)[8:]) != data[:8]:
        return None
    end = data.index(b"\n", 8)
    info = json.loads(data[8:end])
    streams = pa.BufferReader(data[end + 1 :])
    return Receipt(
        [(split, Shard(**one), pa.ipc.open_stream(streams).read_all()) for split, one in info["shards"]],
        {split: list(map(Field.from_json, fields)) for split, fields in info["fields"].items()},
        Counter(info["counts"]),
        [Skip(*skipped) for skipped in info["skipped"]],
        info["chunk_samples"],
        info["tolerance"],
        [pa.ipc.open_stream(streams).read_all() for _ in range(info["scores"])],
    )


def reusable_receipts(
    folder: Location, fingerprints: Iterable[str], tolerance: str
) -> Iterator[tuple[str, Receipt]]:
    """Those of an earlier run that are whole, and left out nothing that this run might keep or stop at."""
    there = folder.children()
    for fingerprint in fingerprints:
        receipt = read_receipt(folder, fingerprint) if receipt_name(fingerprint) in there else None
        if receipt and (not receipt.skipped or receipt.tolerance == tolerance):
            yield fingerprint, receipt


def receipt_shards(folder: Location, fingerprints: Iterable[str], tolerance: str) -> dict[str, list[Shard]]:
    """By fingerprint, the shards that each of the `reusable_receipts` names."""
    receipts = reusable_receipts(folder, fingerprints, tolerance)
    return {fingerprint: [shard for _, shard, _ in receipt.shards] for fingerprint, receipt in receipts}


def folders_of(shards: Mapping[str, list[Shard]]) -> set[str]:
    return {shard.name.rpartition("/")[0] for own in shards.values() for shard in own}


def finished_jobs(root: Location, shards: Mapping[str, list[Shard]]) -> dict[str, int]:
    """Of the jobs in `receipt_shards`: how many shards each has, if all of them are still there in full."""
    sizes = {
        f"{name}/{entry.name}": entry.size for name in folders_of(shards) for entry in (root / name).files()
    }
    return {
        fingerprint: len(own)
        for fingerprint, own in shards.items()
        if all(sizes.get(shard.name) == shard.size for shard in own)
    }
