"""Cutting a source into units of work, from its sizes alone, so that no shard depends on who writes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wdsgen.conversion.settings import Settings
from wdsgen.plan.hashing import derive
from wdsgen.shards.destination import check_split_name
from wdsgen.sources.base import Piece

PIECES_PER_SHARD = 256


@dataclass(frozen=True)
class Unit:
    split: str
    """Under `--split`, "train" stands for all the splits that it deals out."""
    first_shard: int
    shards: int
    """How many numbers it may use. It leaves a gap if it turns out smaller than its pieces said."""
    pieces: Sequence[Piece]
    """In the source's order."""

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def samples(self) -> int:
        return sum(piece.samples for piece in self.pieces)


def split_of(piece: Piece, settings: Settings) -> str:
    return "train" if piece.split is None or piece.split in (settings.split or ()) else piece.split


def cut_units(pieces: Sequence[Piece], settings: Settings) -> Iterator[tuple[Unit, list[int]]]:
    """Each unit, and the numbers of its pieces."""
    by_split: dict[str, list[int]] = {}
    for number, piece in enumerate(pieces):
        by_split.setdefault(split_of(piece, settings), []).append(number)
    for split, numbers in by_split.items():
        check_split_name(split)
        if settings.shuffle and split == "train":
            # By name, so that mending or removing one file leaves the units before it as they were.
            numbers.sort(key=lambda n: derive(settings.seed, ascii(pieces[n].name), pieces[n].start))
        first_shard = 0
        for chosen, size in _filled(numbers, pieces, settings.shard_size):
            shards = max(round(size / settings.shard_size), 1)
            yield Unit(split, first_shard, shards, [pieces[number] for number in chosen]), chosen
            first_shard += shards


def _filled(numbers: list[int], pieces: Sequence[Piece], limit: int) -> Iterator[tuple[list[int], int]]:
    chosen: list[int] = []
    size = 0
    for number in numbers:
        if chosen and size + pieces[number].size // 2 >= limit:
            yield sorted(chosen), size
            chosen, size = [], 0
        chosen.append(number)
        size += pieces[number].size
    yield sorted(chosen), size
