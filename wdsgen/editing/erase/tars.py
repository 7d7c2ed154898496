"""Writing a tar anew without some records. Every other record keeps its offset, so its index rows hold."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.fields import ROWS
from wdsgen.format.fragments import Layout, Shard
from wdsgen.format.stacked import ERASED_ROWS
from wdsgen.format.tar import BLOCK, filler_header, header, padded
from wdsgen.runtime.errors import DamagedError
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location

_STEP = 1 << 20


@dataclass
class Cuts:
    """What changes in one tar."""

    stretches: dict[int, tuple[bytes, int]] = field(default_factory=dict)
    """By offset: the new bytes, and the size that zeros fill them up to."""
    records: set[int] = field(default_factory=set)
    """The offsets of the records that go as a whole."""

    def cut_record(self, layout: Layout, location: np.void) -> None:
        offset, size = int(location["offset"]), int(location["size"])
        if layout.stacked:  # whose size ends where its rows begin
            size = padded(int((location["start"].astype(np.int64) + location["bytes"]).max()))
        self.stretches[offset] = filler_header(size - BLOCK), size
        self.records.add(offset)

    def cut_rows(
        self, tar: Location, layout: Layout, locations: np.ndarray, numbers: Collection[int]
    ) -> tuple[int, np.ndarray]:
        """Blank some rows of a stacked record. Returns its new checksum, and those of its members.

        Args:
            locations: Those of all the record's rows.
            numbers: The rows that are erased, now or earlier.
        """
        first, names = locations[0], [one.name for one in layout.fields]
        offset, starts, sizes = int(first["offset"]), first["start"].tolist(), first["bytes"].tolist()
        spans = {name: slice(at, at + size) for name, at, size in zip(names, starts, sizes, strict=True)}
        data = bytearray(tar.read(offset, offset + max(span.stop for span in spans.values())))
        for row in locations[np.isin(locations["row"], list(numbers))]:
            start, size = int(row["row_start"]), int(row["row_size"])
            data[start : start + size] = bytes(size)
        if "json" in spans and spans["json"].start:
            data[spans["json"]] = _without_items(bytes(data[spans["json"]]), numbers)
        _mark_rows(data, numbers)
        self.stretches[offset] = bytes(data), len(data)
        members = [xxh3_64_intdigest(data[span]) if span.start else 0 for span in spans.values()]
        return xxh3_64_intdigest(data[: int(first["size"])]), np.array(members, np.uint64)


def _without_items(data: bytes, numbers: Collection[int]) -> bytes:
    """A JSON list in which these items are empty, at the same length. Other items keep their bytes."""
    text, decoder, pieces = data.decode(), json.JSONDecoder(), []
    at = text.index("[") + 1
    for number in range(len(json.loads(text))):
        while text[at] in ", \t\r\n":
            at += 1
        end = decoder.raw_decode(text, at)[1]
        pieces.append(("{}" if end - at > 1 else "0") if number in numbers else text[at:end])
        at = end
    return f"[{','.join(pieces)}]".encode().ljust(len(data))


def _mark_rows(record: bytearray, numbers: Collection[int]) -> None:
    """List the erased rows in the record's `rows.json`, which grows into its own padding."""
    at = 0
    while True:
        name, size = bytes(record[at : at + 100]).rstrip(b"\0"), int(record[at + 124 : at + 135], 8)
        if name.endswith(f".{ROWS}".encode()):
            break
        at += BLOCK + padded(size)
    marker = json.loads(record[at + BLOCK : at + BLOCK + size])
    marker[ERASED_ROWS] = f"{sum(1 << number for number in numbers):x}"
    data = json.dumps(marker, separators=(",", ":")).encode().ljust(size)
    if padded(len(data)) == padded(size):  # as it is up to some 1,800 rows
        record[at : at + BLOCK + len(data)] = header(name, len(data)) + data


def rewritten(root: Location, folder: str, shard: Shard, tar: Location, cuts: Cuts) -> Shard:
    """Write the new tar to `folder`. One that has no record left stays there, out of other readers' sight."""
    before, after = xxh3_64(), xxh3_64()
    with open_stream(tar) as stream, (root / folder).new_file(staged=True) as new:
        for old, piece in _pieces(stream, cuts, shard.size):
            before.update(old)
            after.update(piece)
            new.file.write(piece)
        # Or the new checksum would vouch for the damage.
        if before.hexdigest() != shard.checksum:
            raise DamagedError(
                f"{tar} does not match its checksum, so it is damaged or was replaced. Restore it, and "
                "erase again. Nothing was erased."
            )
        new.name = f"{xxh3_64(shard.name.encode()).hexdigest()}.{after.hexdigest()}.tar"
    staged, records = f"{folder}/{new.name}", shard.records - len(cuts.records)
    shard = replace(shard, checksum=after.hexdigest(), records=records)
    return replace(shard, staged=staged) if records else replace(shard, name=staged, staged=None)


def _pieces(stream: IO[bytes], cuts: Cuts, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The tar's old and new bytes, a piece at a time."""
    at = 0
    for offset, (data, length) in [*sorted(cuts.stretches.items()), (size, (b"", 0))]:
        for start in range(at, offset, _STEP):
            yield (old := stream.read(min(_STEP, offset - start))), old
        for start in range(0, length, _STEP):
            count = min(_STEP, length - start)
            yield stream.read(count), data[start : start + count].ljust(count, b"\0")
        at = offset + length
