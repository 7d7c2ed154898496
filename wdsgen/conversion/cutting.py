"""Cutting a source into jobs of work, from its sizes alone, so that no shard depends on who writes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from wdsgen.conversion.divide.files import Part
from wdsgen.conversion.settings import Settings
from wdsgen.format.paths import check_split_name
from wdsgen.plan.hashing import derive
from wdsgen.sources.base import AnyChunk

_CHUNKS_PER_SHARD = 256


@dataclass(frozen=True)
class ChunkRun:
    """The chunks that one worker reads, shuffles and writes as about one shard."""

    split: str
    """Under `--split`, "train" stands for all the splits that it deals out."""
    shards: int
    """The most shards that it makes for each split."""
    chunks: Sequence[AnyChunk]
    """The chunks, in the source's order."""
    keeps_order: bool = False
    """Its samples are not shuffled, whatever the settings say."""

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def samples(self) -> int:
        return sum(chunk.samples for chunk in self.chunks)

    @property
    def sample_size(self) -> int:
        return max(self.size // max(self.samples, 1), 1)


def chunk_size(settings: Settings) -> int:
    """The bytes in a chunk that let each shard draw from all over the source."""
    return max(settings.shard_size // _CHUNKS_PER_SHARD, 1)


def is_shuffled(split: str, settings: Settings) -> bool:
    return settings.shuffle and split == "train"


def split_of(chunk: AnyChunk, settings: Settings) -> str:
    return "train" if chunk.split is None or chunk.split in (settings.split or ()) else chunk.split


def cut_jobs(
    chunks: Sequence[AnyChunk], settings: Settings, growth: float = 1
) -> Iterator[tuple[ChunkRun, list[int]]]:
    """The chunks of each job, and their numbers. `growth` is the stored bytes for each byte of a chunk."""
    # In steps of a fifth, so that fixing a file seldom moves the cuts.
    limit = max(round(settings.shard_size / 2 ** (round(4 * math.log2(growth)) / 4)), 1)
    by_split: dict[str, list[int]] = {}
    for number, chunk in enumerate(chunks):
        by_split.setdefault(split_of(chunk, settings), []).append(number)
    for split, numbers in by_split.items():
        check_split_name(split)
        if is_shuffled(split, settings):
            # By name, so that fixing or removing one file leaves the jobs before it as they were.
            numbers.sort(key=lambda n: draw(chunks[n], settings.seed))
        for chosen, size in filled(numbers, chunks, limit):
            shards = max(round(size / limit), 1)
            yield ChunkRun(split, shards, [chunks[number] for number in chosen]), chosen


def filled(
    numbers: list[int], chunks: Sequence[AnyChunk] | Mapping[int, AnyChunk], limit: int
) -> Iterator[tuple[list[int], int]]:
    """Runs of these chunks that have about `limit` bytes: the numbers in each, and its size."""
    chosen: list[int] = []
    size = 0
    for number in numbers:
        chunk = chunks[number]
        if chosen and size + chunk.size // 2 >= limit and not _are_tied(chunks[chosen[-1]], chunk):
            yield sorted(chosen), size
            chosen, size = [], 0
        chosen.append(number)
        size += chunk.size
    yield sorted(chosen), size


def draw(chunk: AnyChunk, seed: int) -> int:
    """A chunk's place in the shuffle. It does not depend on the other chunks."""
    return (
        derive(seed, ascii(chunk.shared), 0) if chunk.shared else derive(seed, ascii(chunk.name), chunk.start)
    )


def _are_tied(one: AnyChunk, other: AnyChunk) -> bool:
    """Whether they share a file, or are parts that a group would be parted between."""
    if one.shared:
        return one.shared == other.shared
    return isinstance(other.data, Part) and (one.name, one.start) == (other.name, other.start)
