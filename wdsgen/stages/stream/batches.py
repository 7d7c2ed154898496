"""Sorting a stream of samples into buckets, and making a batch of each bucket that fills."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from wdsgen.plan.slices import BatchSplitter, padding_group
from wdsgen.read.collate import DecodeOptions
from wdsgen.runtime.arguments import Size
from wdsgen.stages.batching.buckets import BucketKey, warn_of_short_videos
from wdsgen.stages.samples import RawSample, with_facts
from wdsgen.stages.stream.measure import bucket_of

_MOST_OPEN_BUCKETS = 256


class BatchStream(Iterator[list[RawSample]]):
    """The batches of a plain pipeline. A `decode` that comes next sets `decoding`, which decides buckets."""

    def __init__(self, batches: Callable[[DecodeOptions | None], Iterator[list[RawSample]]]) -> None:
        self.decoding: DecodeOptions | None = None
        self._start = batches
        self._batches: Iterator[list[RawSample]] | None = None

    def __next__(self) -> list[RawSample]:
        if self._batches is None:
            self._batches = self._start(self.decoding)
        return next(self._batches)


class Item(NamedTuple):
    """What takes one slot of a batch: a sample, or the samples of a prompt group."""

    samples: list[RawSample]
    crop: Size | None = None
    """The size of the item's aspect bucket."""


class OpenBucket(NamedTuple):
    """The items that wait for a bucket's next batch."""

    slots: int
    items: list[Item]

    @property
    def is_full(self) -> bool:
        return len(self.items) == self.slots


def items_by_bucket(
    items: Iterable[Item], decoding: DecodeOptions | None, slots_of: Callable[[BucketKey], int]
) -> Iterator[OpenBucket]:
    """Each bucket as it fills, and at the end the incomplete ones. If too many are open, the fullest goes."""
    too_short, example = 0, ""
    waiting: dict[BucketKey, OpenBucket] = {}
    for item in items:
        key = bucket_of(item.samples[0], item.crop, decoding)
        if key.clip == 0:
            too_short += 1
            example = example or repr(item.samples[0].get("__key__"))
            continue
        if key not in waiting:
            if len(waiting) == _MOST_OPEN_BUCKETS:
                fullest = max(waiting, key=lambda other: len(waiting[other].items) / waiting[other].slots)
                yield waiting.pop(fullest)
            waiting[key] = OpenBucket(slots_of(key), [])
        bucket = waiting[key]
        bucket.items.append(item)
        if bucket.is_full:
            yield waiting.pop(key)
    yield from waiting.values()
    if too_short:
        warn_of_short_videos(too_short, example)


def filled_batch(bucket: OpenBucket, splitter: BatchSplitter) -> list[RawSample]:
    """The bucket's samples, with the copies and the padding that a Loader with one rank would give them."""
    dealt = splitter.split_batch(np.arange(len(bucket.items)), bucket.slots, key=0)
    batch = []
    for number, repeat in zip(dealt.items.tolist(), dealt.repeats.tolist(), strict=True):
        samples, crop = bucket.items[number]
        for sample in samples:
            if crop:
                sample = with_facts(sample, crop=crop)
            if repeat >= 0:
                sample = with_facts(sample, valid=False, batch_group=padding_group(repeat))
            batch.append(dict(sample))  # a user's stage may change one copy in place
    return batch
