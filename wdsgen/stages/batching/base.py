"""What the batching stages share. Each states its rules, and a Loader or `stages.stream` follows them."""

from collections.abc import Iterable, Iterator
from typing import Any

from wdsgen.plan.slices import BatchSplitter
from wdsgen.read.collate import DecodeOptions
from wdsgen.runtime.arguments import check_choice
from wdsgen.stages.base import Stage
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.stages.batching.buckets import BucketKey
from wdsgen.stages.order import Place, wrong_order
from wdsgen.stages.samples import RawSample, is_raw_sample
from wdsgen.stages.stream.batches import BatchStream, Item, filled_batch, items_by_bucket
from wdsgen.stages.stream.groups import whole_groups


class Batching(Stage):
    """A batch is made of items of one bucket. An item is a sample or a prompt group."""

    place = Place.BATCHING
    unit = "samples"
    """What an item is: "samples" or "prompts"."""
    takes_whole_groups = False
    """Whether a prompt stands for all the samples of its group, or only for the first."""
    aspect: aspect_buckets | None = None
    copies = 1
    """How many times a batch has each item."""
    scatters = False
    """Whether a Loader spreads an item's copies over the ranks."""
    patch: int | None = None
    """For a stage that packs, the side of a token in latent cells."""

    def __init__(self, tail: str, seed: int = 0) -> None:
        super().__init__(seed)
        self.tail = check_choice("tail", tail, ("pad", "drop", "short"))

    def __call__(self, samples: Iterable[RawSample]) -> Iterator[list[RawSample]]:
        return BatchStream(lambda decoding: self._batches(map(self._checked, samples), decoding))

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        """The number of items in a global batch."""
        raise NotImplementedError

    def splitter(self, rank: int, world_size: int, *, scatter: bool) -> BatchSplitter:
        """What turns a step's items into a rank's batch, with their copies and the tail's padding."""
        return BatchSplitter(rank, world_size, self.tail == "short", self.copies, scatter)

    def identity(self) -> str:
        """All that decides the batches, except their size. Saved states hold this text."""
        return f"{self.stored_name} tail={self.tail}"

    def is_like(self, identity: str) -> bool:
        """Whether the stage of a saved state differs from this one in the size of its batches at most."""
        return identity == self.identity()

    def _batches(
        self, samples: Iterator[RawSample], decoding: DecodeOptions | None
    ) -> Iterator[list[RawSample]]:
        """The batches of a plain pipeline. `decoding` is None unless `decode` is the next stage."""
        splitter = self.splitter(0, 1, scatter=False)
        waiting = items_by_bucket(self._items(samples), decoding, lambda bucket: self.slots(bucket, 1))
        for bucket in waiting:
            if bucket.is_full or self.tail != "drop":
                yield filled_batch(bucket, splitter)

    def _items(self, samples: Iterator[RawSample]) -> Iterator[Item]:
        """The items of a plain pipeline. By default they are prompts."""
        for group in whole_groups(samples):
            yield Item(group if self.takes_whole_groups else group[:1])

    def _checked(self, sample: Any) -> RawSample:
        if not is_raw_sample(sample):
            raise wrong_order(
                f"{type(self).__name__} takes raw samples, so it goes after read_shards and before decode"
            )
        return dict(sample)
