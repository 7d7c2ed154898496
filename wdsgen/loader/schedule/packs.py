"""The schedule of packs."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsgen.loader.schedule.absent import TOKENS
from wdsgen.loader.schedule.base import Schedule
from wdsgen.loader.schedule.summary import BucketSummary
from wdsgen.plan.hashing import derive
from wdsgen.plan.packs import PackPlan, SizeClass
from wdsgen.plan.shares import Share
from wdsgen.plan.slices import RankSlice
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.buckets import BucketKey
from wdsgen.stages.batching.pack_batch import pack_batch


class PackSchedule(Schedule):
    _batching: pack_batch
    _plan: PackPlan

    def batch_sizes(self) -> dict[BucketKey, float]:
        return {BucketKey(): max(self.samples / len(self), 1)}

    def settings(self) -> dict[str, Any]:
        classes = derive(*(f"{one.size} {one.cost:.6g}" for one in self._plan.classes))
        batching = f"{self._packing.identity()} {classes:x}"
        return super().settings() | {"batching": batching, "world_size": self.world_size}

    def _make_plan(self) -> int:
        self._packing = copy.copy(self._batching)
        if self.terms.saved:
            self._packing.tokens = int(self.terms.saved["batching"].split()[1].removeprefix("tokens="))
        by_size: dict[int, list[Share]] = {}
        self._sizes: dict[BucketKey, int] = {}
        for key, shares in self._shares().items():
            self._sizes[key] = self._tokens(key)
            by_size.setdefault(self._sizes[key], []).extend(shares)
        classes = [SizeClass(by_size[size], size, self._batching.cost_of(size)) for size in sorted(by_size)]
        order: dict[str, Any] = {
            "world_size": self.world_size,
            "seed": self._seed,
            "shuffle": bool(self._shuffle),
        }
        self._plan = PackPlan(classes, int(self._starts[-1]), self._packing.tokens, **order)
        return len(self._plan)

    def _tokens_in_outline(self) -> list[int]:
        return [self._sizes.get(key, 0) for key in self._keys]

    def _tokens(self, key: BucketKey) -> int:
        shapes: dict[str, Any] = dict(key.shapes)
        if TOKENS in shapes:
            return int(shapes[TOKENS][0])
        try:
            if None in shapes.get("latents", ()):
                raise WdsgenError("the index lacks the shape of its latents. Run `wdsgen compact` on the set")
            return self._packing.tokens_of(shapes)
        except WdsgenError as error:
            items = next(items for items in self._sets if key in items.buckets)
            first = int(items.buckets[key][np.zeros(1, np.int64)][0])
            name = items.table.catalog.cell("key", int(items.rows(np.array([first]))[0]))
            raise WdsgenError(f"{items.table}, sample {name!r} ({items.origin(first)}): {error}.") from None

    def _slices(self, rank: int, epoch: int, start: int) -> Iterator[tuple[BucketKey, RankSlice]]:
        # A rank that has no sample in a last step gets a sample of the smallest size, marked as padding.
        share = self._plan.classes[0].shares[0]
        padding = share.items[np.zeros(1, np.int64)].astype(np.int64) + share.start
        for packs in self._plan.walk(epoch, start):
            items, before = packs[rank], sum(map(len, packs[:rank]))
            if len(items):
                yield BucketKey(), RankSlice(items, before + np.arange(len(items)), np.full(len(items), -1))
            else:
                slots = np.array([sum(map(len, packs)) + rank])
                yield BucketKey(), RankSlice(padding, slots, np.array([rank]))

    def _summary_rows(self, epoch: int) -> list[BucketSummary]:
        classes, packs = self._plan.classes, len(self) * self.world_size
        tokens = sum(one.size * share.count(epoch) for one in classes for share in one.shares)
        name = f"packs of {self._batching.tokens:,} tokens, {tokens / packs / self._batching.tokens:.1%} full"
        samples = sum(self._counts)
        return [
            BucketSummary(name, samples, round(samples / packs), len(self), self._plan.empty_packs(epoch), 0)
        ]
