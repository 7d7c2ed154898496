"""Putting a job's records in their order, on disk rather than in memory."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from wdsgen.codecs.tensor.codec import latent_size
from wdsgen.format.fragments import PLACE
from wdsgen.jobs.samples import Position
from wdsgen.plan.hashing import derive
from wdsgen.storage.large import AnyBytes, LargeBytes
from wdsgen.storage.scratch import Scratch, ScratchRange
from wdsgen.write.records import Record
from wdsgen.write.shard import IndexRows


class _Entry(NamedTuple):
    position: Position
    data: ScratchRange | LargeBytes
    """A long video is on disk already, and is not copied."""
    size: int
    bucket: tuple[Any, ...]
    rows: IndexRows


class Spool:
    """Takes packed records in any order, and gives them back shuffled and cut into shards."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        # A group is one item, and so is a sample without a group.
        self._items: dict[str, dict[int | str, list[_Entry]]] = {}

    def add(self, split: str, record: Record, position: Position, data: AnyBytes, rows: IndexRows) -> None:
        # Images lie in order of aspect ratio, which leaves runs under any later choice of buckets.
        width, height = record.image_size or (1, 1)
        bucket = (_latent_shapes(tuple(record.tensors.items())), width / height)
        kept = data if isinstance(data, LargeBytes) else self._scratch.append(data)
        entry = _Entry(position, kept, len(data), bucket, rows)
        name = record.key if record.group is None else record.group
        self._items.setdefault(split, {}).setdefault(name, []).append(entry)

    def discard(self, split: str, group: int) -> None:
        del self._items[split][group]

    def has(self, split: str) -> bool:
        return bool(self._items.get(split))

    def shards(
        self, split: str, most: int, size: int, seed: int | None
    ) -> Iterator[Iterator[tuple[AnyBytes, IndexRows]]]:
        """The records of up to `most` shards of about `size`: shuffled by `seed`, or in source order.

        Records that replace others come first, in the order of those, so that a plan's reads stay together.
        """
        named = list(self._items[split].items())
        for _, entries in named:
            entries.sort(key=lambda entry: entry.position)
        if seed is None:
            named.sort(key=lambda item: item[1][0].position)
        else:
            named.sort(key=lambda item: derive(seed, item[0]))
        named.sort(key=lambda item: _place(item[1]))
        total = sum(entry.size for _, entries in named for entry in entries)
        count = min(max(round(total / size), 1), most)
        shards: dict[int, list[list[_Entry]]] = {}
        before = 0
        for _, entries in named:
            shards.setdefault(before * count // total, []).append(entries)
            before += sum(entry.size for entry in entries)
        for items in shards.values():
            if seed is not None:
                items.sort(key=lambda entries: (_place(entries), entries[0].bucket))
            yield ((self._read(entry), entry.rows) for entries in items for entry in entries)

    def _read(self, entry: _Entry) -> AnyBytes:
        return entry.data if isinstance(entry.data, LargeBytes) else self._scratch.read(entry.data)


def _place(entries: list[_Entry]) -> float:
    return float(entries[0].rows.columns[0].get(PLACE, math.inf))


@lru_cache(4096)
def _latent_shapes(
    tensors: tuple[tuple[str, tuple[Any, tuple[int, ...]]], ...],
) -> tuple[tuple[int, ...], ...]:
    """The latent grid, and then the shapes of all latents. `tensors` are the items of `Record.tensors`."""
    shapes = {name: shape for name, (_, shape) in sorted(tensors) if name.endswith("latents.npy")}
    return (latent_size(shapes["latents.npy"]) if "latents.npy" in shapes else (), *shapes.values())
