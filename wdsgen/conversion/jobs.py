"""Cutting a source into jobs of work, from its sizes alone, so that no shard depends on who writes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wdsgen.conversion.settings import Settings
from wdsgen.format.paths import check_split_name
from wdsgen.plan.hashing import derive
from wdsgen.sources.base import InputChunk

CHUNKS_PER_SHARD = 256


@dataclass(frozen=True)
class ShardJob:
    """The chunks that one worker reads, shuffles and writes as about one shard."""

    split: str
    """Under `--split`, "train" stands for all the splits that it deals out."""
    shards: int
    """The most shards that it makes for each split."""
    chunks: Sequence[InputChunk]
    """In the source's order."""

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def samples(self) -> int:
        return sum(chunk.samples for chunk in self.chunks)


def split_of(chunk: InputChunk, settings: Settings) -> str:
    return "train" if chunk.split is None or chunk.split in (settings.split or ()) else chunk.split


def cut_jobs(chunks: Sequence[InputChunk], settings: Settings) -> Iterator[tuple[ShardJob, list[int]]]:
    """Each job, and the numbers of its chunks."""
    by_split: dict[str, list[int]] = {}
    for number, chunk in enumerate(chunks):
        by_split.setdefault(split_of(chunk, settings), []).append(number)
    for split, numbers in by_split.items():
        check_split_name(split)
        if settings.shuffle and split == "train":
            # By name, so that fixing or removing one file leaves the jobs before it as they were.
            numbers.sort(key=lambda n: derive(settings.seed, ascii(chunks[n].name), chunks[n].start))
        for chosen, size in _filled(numbers, chunks, settings.shard_size):
            shards = max(round(size / settings.shard_size), 1)
            yield ShardJob(split, shards, [chunks[number] for number in chosen]), chosen


def _filled(numbers: list[int], chunks: Sequence[InputChunk], limit: int) -> Iterator[tuple[list[int], int]]:
    chosen: list[int] = []
    size = 0
    for number in numbers:
        if chosen and size + chunks[number].size // 2 >= limit:
            yield sorted(chosen), size
            chosen, size = [], 0
        chosen.append(number)
        size += chunks[number].size
    yield sorted(chosen), size
