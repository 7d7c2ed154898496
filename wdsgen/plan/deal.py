"""Dealing a global batch to the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsgen.plan.hashing import derive, permutation


class Hand(NamedTuple):
    """One rank's part of a step."""

    items: np.ndarray
    slots: np.ndarray
    """Each item's place in the global batch, which no world size changes. Padding lies past its end."""
    repeats: np.ndarray
    """For padding, which repeat it is: the copies of one repeated item share a number. -1 where valid."""

    @property
    def valid(self) -> np.ndarray:
        return self.repeats < 0


@dataclass(frozen=True)
class Dealer:
    rank: int
    world_size: int
    short: bool
    """Whether an incomplete batch stays small, or is padded to full size."""
    copies: int = 1
    scatter: bool = False
    """Whether an item's copies are spread over the ranks, or kept on one."""

    def deal(self, items: np.ndarray, slots: int, key: int) -> Hand:
        """`items` are the step's, `slots` how many a full step has, and `key` is the step's own."""
        if self.scatter:
            cards = permutation(derive(key, "scatter"), len(items) * self.copies)
            hand = self._slice(items[cards // self.copies], slots * self.copies)
            return self._padded_by_item(hand, items) if len(items) < slots else hand
        hand = self._slice(items, slots)
        if self.copies == 1:
            return hand
        places = (hand.slots[:, None] * self.copies + np.arange(self.copies)).ravel()
        return Hand(*(np.repeat(column, self.copies) for column in hand))._replace(slots=places)

    def _slice(self, items: np.ndarray, slots: int) -> Hand:
        # An incomplete batch is spread evenly, so that as few ranks as possible hold padding alone.
        first, last = (-(-rank * len(items) // self.world_size) for rank in (self.rank, self.rank + 1))
        size = max(last - first, 1) if self.short else slots // self.world_size
        places = np.arange(first, first + size)
        if last - first == size:
            return Hand(items[first:last], places, np.full(size, -1))
        valid = places < last
        padding_before = self.rank * size - first if not self.short else self.rank - first
        repeats = np.where(valid, -1, padding_before + places - last)
        # A rank repeats its own items where it has any, so that padding costs no further reads.
        sources = first + (places - first) % (last - first) if last > first else repeats % len(items)
        return Hand(items[sources], np.where(valid, places, slots + repeats), repeats)

    def _padded_by_item(self, hand: Hand, items: np.ndarray) -> Hand:
        """Make scattered padding whole groups too: `copies` repeats of one item, then of the next."""
        repeats = np.where(hand.valid, -1, hand.repeats // self.copies)
        return hand._replace(
            items=np.where(hand.valid, hand.items, items[repeats % len(items)]), repeats=repeats
        )
