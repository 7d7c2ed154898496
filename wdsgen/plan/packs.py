"""The packs of an epoch: a pure function of the items' sizes, the seed and the epoch.

Items of one size are a *class*. A step's *form* lists the classes in each rank's pack. Forms are found by
packing a sample of the items, and each is used as often as the classes have items for it. Each epoch then
deals every class's items into the forms' places.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from wdsgen.plan.hashing import derive, permutation
from wdsgen.plan.lanes import MOST_SORTED_BLOCKS, BlockOrder
from wdsgen.plan.packing import balanced, pack, spread
from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sequences import chained, chained_places
from wdsgen.plan.shares import Members, Share, cycle_key, epochs_counts
from wdsgen.runtime.errors import WdsgenError

_SAMPLE = 30_000
"""About how many items are packed one by one."""
_SAMPLE_STEPS = 64
"""The fewest steps that a sample must fill, since ranks are balanced by choosing among its packs."""

_Form = list[list[int]]
"""For each rank, the class of each item in its pack."""


@dataclass(frozen=True)
class SizeClass:
    shares: Sequence[Share]
    size: int
    cost: float


class _Layout(NamedTuple):
    forms: list[_Form]
    uses: list[int]
    """How many steps have each form."""


class PackPlan:
    """Items are numbered as in a `Plan`. Every epoch has the same number of steps."""

    def __init__(
        self,
        classes: Sequence[SizeClass],
        span: int,
        budget: int,
        *,
        world_size: int,
        seed: int,
        shuffle: bool,
    ) -> None:
        self.classes, self._span, self._budget, self._world_size = classes, span, budget, world_size
        self._seed, self._shuffle = seed, shuffle
        self._sizes = [one.size for one in classes]
        self._balances_cost = any(one.cost != one.size for one in classes)
        # Where a mixture's counts differ by epoch, the fullest epochs decide, with a little to spare.
        epochs = max(len(share.counts) for one in classes for share in one.shares)
        tokens = sum(epochs_counts(one.shares, epochs) * one.size for one in classes)
        self._usual = self._layout(self._counts(int(np.argmax(tokens))), derive(seed, "packs"), 0)
        self._varies, self._length = epochs > 1, sum(self._usual.uses)
        if self._varies:
            self._length += math.ceil(self._length / 200)

    def __len__(self) -> int:
        return self._length

    def walk(self, epoch: int, start: int = 0) -> Iterator[list[np.ndarray]]:
        """Each rank's items, for each step from `start` on. Only at an epoch's end can a rank have none."""
        forms, flat, turns = self._turns(epoch)
        taken = self._taken(flat, turns[:start])
        dealers: dict[int, Callable[[np.ndarray], np.ndarray]] = {}
        for turn in map(int, turns[start:]):
            items = np.empty(len(flat[turn]), np.int64)
            for number in set(flat[turn].tolist()):
                dealer = dealers.get(number) or dealers.setdefault(number, self._dealer(number, epoch))
                places = np.flatnonzero(flat[turn] == number)
                items[places] = dealer(taken[number] + np.arange(len(places)))
                taken[number] += len(places)
            yield np.split(items, np.cumsum([len(one) for one in forms[turn][:-1]], dtype=np.int64))

    def members(self, epoch: int) -> list[Members]:
        """What each share gives to this epoch."""
        return [one for number in range(len(self.classes)) for one in self._members(number, epoch)]

    def used(self, epoch: int, steps: int) -> Iterator[tuple[Share, Ranges]]:
        """For each share, the places among its items that the epoch's first steps take."""
        _, flat, turns = self._turns(epoch)
        for number, count in enumerate(self._taken(flat, turns[:steps]).tolist()):
            if count:
                parts, order = self._order(number, epoch)
                places = order.image(Ranges.below(count)) if order else Ranges.below(count)
                for part, own in zip(parts, chained_places(places, list(map(len, parts))), strict=True):
                    yield part.share, part.image(own)

    def empty_packs(self, epoch: int = 0) -> int:
        return sum(
            uses * sum(not one for one in form) for form, uses in zip(*self._layout_of(epoch), strict=True)
        )

    def _turns(self, epoch: int) -> tuple[list[_Form], list[np.ndarray], np.ndarray]:
        """The epoch's forms, the classes of each for all ranks together, and the form of each step."""
        forms, uses = self._layout_of(epoch)
        turns = np.repeat(np.arange(len(forms)), uses)
        if self._shuffle:  # the step that is not full stays the last
            turns[:-1] = turns[permutation(derive(self._seed, epoch, "turns"), len(turns) - 1)]
        return (
            forms,
            [np.array([number for one in form for number in one], np.int64) for form in forms],
            turns,
        )

    def _taken(self, flat: Sequence[np.ndarray], turns: np.ndarray) -> np.ndarray:
        """How many items of each class these steps have."""
        taken = np.zeros(len(self.classes), np.int64)
        for number, times in enumerate(np.bincount(turns, minlength=len(flat)).tolist()):
            np.add.at(taken, flat[number], times)
        return taken

    def _counts(self, epoch: int) -> np.ndarray:
        return np.array([sum(share.count(epoch) for share in one.shares) for one in self.classes])

    def _layout_of(self, epoch: int) -> _Layout:
        """Pack anew, so that items get new neighbours. The number of steps must stay the same."""
        if not (self._shuffle or self._varies):
            return self._usual
        counts = self._counts(epoch)
        for attempt in range(16 if self._varies else 1):
            key = derive(self._seed, epoch if self._shuffle else 0, "packs", attempt)
            layout = self._layout(counts, key, len(self) if self._varies else 0)
            if sum(layout.uses) == len(self):
                return layout
        if self._varies:
            raise WdsgenError(
                f"The samples that epoch {epoch} takes of the mixture do not fit its {len(self):,} steps. "
                "Give the Mixture whole numbers of repeats, or pack_batch more tokens."
            )
        return self._usual

    def _layout(self, counts: np.ndarray, key: int, least_steps: int) -> _Layout:
        world_size, layout, counts = self._world_size, _Layout([], []), counts.copy()
        while True:
            steps = int(counts @ self._sizes) // (self._budget * world_size)
            times = max(min(int(counts.sum()) // _SAMPLE, steps // _SAMPLE_STEPS), 1)
            # Rare classes would miss the sample, and be left to the end without small items to fill up.
            while times > 1 and (counts % times) @ self._sizes > (counts @ self._sizes) // 4:
                times //= 2
            items = np.repeat(np.arange(len(counts)), counts // times).tolist()
            sizes = [self._sizes[number] for number in items]
            packs = self._in_steps(
                pack(sizes, self._budget, key, world_size if self._balances_cost else 1), items
            )
            whole = (len(packs) - 1) // world_size * world_size
            if times == 1:
                last_steps = max(least_steps - sum(layout.uses) - whole // world_size, 1)
                # Each added step shares the items of a few other steps, so that no pack is nearly empty.
                kept = max(whole - 4 * (last_steps - 1) * world_size, 0)
                packs[kept:] = spread(packs[kept:], sizes, whole - kept + last_steps * world_size)
            for first in range(0, len(packs) if times == 1 else whole, world_size):
                step = packs[first : first + world_size]
                if not self._balances_cost and first < whole:
                    step = balanced(step, sizes)
                form = [[items[i] for i in one] for one in step]
                layout.forms.append(form)
                layout.uses.append(times)
                np.subtract.at(counts, np.array(list(chain(*form)), np.int64), times)
            if times == 1:
                return layout

    def _in_steps(self, packs: list[list[int]], items: list[int]) -> list[list[int]]:
        """Order the packs so that those of a step cost about the same. The emptiest come last."""

        def size(members: list[int]) -> int:
            return sum(self.classes[items[i]].size for i in members)

        def cost(members: list[int]) -> float:
            return sum(self.classes[items[i]].cost for i in members)

        packs.sort(key=size, reverse=True)
        whole = (len(packs) - 1) // self._world_size * self._world_size
        return sorted(packs[:whole], key=cost, reverse=True) + packs[whole:]

    def _dealer(self, number: int, epoch: int) -> Callable[[np.ndarray], np.ndarray]:
        """A function that gives a class's items at these places of the epoch's order."""
        parts, order = self._order(number, epoch)
        members = chained(parts)
        return (lambda places: members[order.at(places)]) if order else members.__getitem__

    def _members(self, number: int, epoch: int) -> list[Members]:
        return [
            share.members(epoch, self._span, 1, cycle_key(self._seed, number, i), ascending=False)
            for i, share in enumerate(self.classes[number].shares)
        ]

    def _order(self, number: int, epoch: int) -> tuple[list[Members], BlockOrder | None]:
        """A class's items by share, and the order in which the epoch deals the chain of those."""
        parts = [one for one in self._members(number, epoch) if len(one)]
        count, key = sum(map(len, parts)), derive(self._seed, epoch, "class", number)
        return parts, BlockOrder(count, 1, key, count > MOST_SORTED_BLOCKS) if self._shuffle else None
