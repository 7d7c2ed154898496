"""How far an epoch has come through one set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from wdsgen.loader.schedule.items import Items
from wdsgen.plan.lanes import block_length
from wdsgen.plan.quotas import least_seen
from wdsgen.plan.ranges import NOTHING, Ranges
from wdsgen.read.lineage import lineage
from wdsgen.stages.batching.buckets import BucketKey, bucket_order

ByBucket = Mapping[BucketKey, Ranges]
"""For each bucket, places among the set's items in that bucket."""


@dataclass(frozen=True)
class Progress:
    items: Items
    seen: ByBucket = field(default_factory=dict)
    """What the epoch has delivered."""
    owed: ByBucket = field(default_factory=dict)
    """What its last plan has and has not delivered."""
    earlier: ByBucket = field(default_factory=dict)
    """Where epochs take only a part of the set: what those before this one have had of the current round."""

    @property
    def seen_count(self) -> int:
        return sum(one.total for one in self.seen.values())

    def lacking(self, count: int) -> int:
        """How many more items make an epoch that takes `count` of this set."""
        passes, rest = divmod(count, self.items.size)
        if rest:
            return max(count - self.seen_count, 0)
        return count - self.seen_count + sum(one.beyond(passes).total for one in self.seen.values())

    def owing(self, count: int, key: int | None) -> "Progress":
        """With the `count` items as owed that have come least often. `key` seeds the choice among equals."""
        buckets = self.items.buckets
        keys = sorted(buckets, key=bucket_order)
        if not (keys and count):
            return replace(self, owed={})
        seen, earlier = ([part.get(one, NOTHING) for one in keys] for part in (self.seen, self.earlier))
        block = block_length(self.items.size, 1, self.items.item_bytes)
        owed = least_seen(count, [len(buckets[one]) for one in keys], seen, earlier, block, key)
        return replace(self, owed=dict(zip(keys, owed, strict=True)))

    def after(self, used: ByBucket) -> "Progress":
        """Once these of the owed items have been delivered."""
        seen = {key: self.seen.get(key, NOTHING) + used.get(key, NOTHING) for key in {*self.seen, *used}}
        owed = {key: one - used.get(key, NOTHING) for key, one in self.owed.items()}
        return replace(self, seen=seen, owed=owed)

    def carried_to(self, items: Items) -> "Progress":
        """The same progress in another version of the set, or among fewer of its samples."""
        if items is self.items:
            return self
        rows = lineage(self.items.table, items.table)
        parts = (self.seen, self.owed, self.earlier)
        return Progress(items, *(items.places_of(rows.rows_of(self.items.rows_at(part))) for part in parts))
