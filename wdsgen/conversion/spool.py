"""Putting a unit's records in their order, on disk rather than in memory."""

import os
from collections.abc import Iterator
from typing import IO, NamedTuple

from wdsgen.plan.hashing import derive
from wdsgen.shards.records import Record
from wdsgen.shards.shard import Rows


class _Entry(NamedTuple):
    position: int
    offset: int
    size: int
    bucket: tuple[float, ...]
    rows: Rows


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0
        # A group is one item, and so is a sample without a group.
        self._items: dict[str, dict[int | str, list[_Entry]]] = {}

    def add(self, split: str, record: Record, position: int, data: bytes, rows: Rows) -> None:
        # Images lie in order of aspect ratio, which leaves runs under any later choice of buckets.
        width, height = record.image_size or (1, 1)
        entry = _Entry(position, self._size, len(data), (*(record.latent_size or ()), width / height), rows)
        name = record.key if record.group is None else record.group
        self._items.setdefault(split, {}).setdefault(name, []).append(entry)
        self._file.write(data)
        self._size += len(data)

    def shards(
        self, split: str, most: int, size: int, seed: int | None
    ) -> Iterator[Iterator[tuple[bytes, Rows]]]:
        """The records of up to `most` shards of about `size`: shuffled by `seed`, or in source order."""
        self._file.flush()
        named = [(name, sorted(entries)) for name, entries in self._items[split].items()]
        named.sort(key=lambda item: item[1][0].position if seed is None else derive(seed, item[0]))
        total = sum(entry.size for _, entries in named for entry in entries)
        count = min(max(round(total / size), 1), most)
        shards: dict[int, list[list[_Entry]]] = {}
        before = 0
        for _, entries in named:
            shards.setdefault(before * count // total, []).append(entries)
            before += sum(entry.size for entry in entries)
        for items in shards.values():
            if seed is not None:
                items.sort(key=lambda entries: entries[0].bucket)
            yield ((self._read(entry), entry.rows) for entries in items for entry in entries)

    def _read(self, entry: _Entry) -> bytes:
        data = b""
        while len(data) < entry.size:  # one call gives 2 GB at most
            if not (part := os.pread(self._file.fileno(), entry.size - len(data), entry.offset + len(data))):
                raise OSError("a temporary file was cut")
            data += part
        return data
