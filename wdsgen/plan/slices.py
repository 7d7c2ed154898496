"""Dealing a global batch to the ranks."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from wdsgen.plan.hashing import derive, permutation

_Repeats = TypeVar("_Repeats", int, np.ndarray)


class RankSlice(NamedTuple):
    """One rank's part of a step."""

    items: np.ndarray
    slots: np.ndarray
    """Each item's place in the global batch, which no world size changes. Padding lies past its end."""
    repeats: np.ndarray
    """-1 for a real item. Padding is numbered from 0, and the copies of a padded item share a number."""

    @property
    def valid(self) -> np.ndarray:
        return self.repeats < 0


def padding_group(repeats: _Repeats) -> _Repeats:
    """The group of a repeat that pads a batch. It is negative, so it is no real sample's group."""
    return -1 - repeats


@dataclass(frozen=True)
class BatchSplitter:
    rank: int
    world_size: int
    short: bool
    """Whether an incomplete batch stays small, or is padded to full size."""
    copies: int = 1
    scatter: bool = False
    """Whether an item's copies are spread over the ranks, or kept on one."""

    def split_batch(self, items: np.ndarray, slots: int, key: int) -> RankSlice:
        """This rank's part of a step's `items`. A full step has `slots` items, and `key` seeds scattering."""
        if self.scatter:
            copies = permutation(derive(key, "scatter"), len(items) * self.copies)
            part = self._slice(items[copies // self.copies], slots * self.copies)
            return self._padded_by_item(part, items) if len(items) < slots else part
        part = self._slice(items, slots)
        if self.copies == 1:
            return part
        places = (part.slots[:, None] * self.copies + np.arange(self.copies)).ravel()
        return RankSlice(*(np.repeat(column, self.copies) for column in part))._replace(slots=places)

    def _slice(self, items: np.ndarray, slots: int) -> RankSlice:
        # An incomplete batch is spread evenly, so that as few ranks as possible hold padding alone.
        first, last = (-(-rank * len(items) // self.world_size) for rank in (self.rank, self.rank + 1))
        size = max(last - first, 1) if self.short else slots // self.world_size
        places = np.arange(first, first + size)
        if last - first == size:
            return RankSlice(items[first:last], places, np.full(size, -1))
        valid = places < last
        padding_before = self.rank - first if self.short else self.rank * size - first
        repeats = np.where(valid, -1, padding_before + places - last)
        # A rank repeats its own items where it has any, so that padding costs no further reads.
        sources = first + (places - first) % (last - first) if last > first else repeats % len(items)
        return RankSlice(items[sources], np.where(valid, places, slots + repeats), repeats)

    def _padded_by_item(self, own: RankSlice, items: np.ndarray) -> RankSlice:
        """Make scattered padding whole groups too: `copies` repeats of one item, then of the next."""
        repeats = np.where(own.valid, -1, own.repeats // self.copies)
        return own._replace(
            items=np.where(own.valid, own.items, items[repeats % len(items)]), repeats=repeats
        )
