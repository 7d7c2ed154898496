"""What the batching stages share. Each describes its batches to a Loader, or else makes them itself."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

from wdsgen.codecs.fields import Kind, decode_value, parse_field_name
from wdsgen.runtime.arguments import Size, check_choice
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.aspect_buckets import aspect_buckets
from wdsgen.stages.base import Stage, wrong_order
from wdsgen.write.records import latent_size

Sample = dict[str, Any]

# What a batching stage tells decode. They ride on the samples, so that a user's stage may rebuild the list.
VALID, GROUP_ID, CROP = "__valid__", "__group__", "__crop__"

_OPEN_BUCKETS = 256


class BucketKey(NamedTuple):
    """What the samples of a bucket have in common."""

    crop: Size | None = None
    grid: Size | None = None

    @property
    def size(self) -> Size | None:
        return self.crop or self.grid

    def __str__(self) -> str:
        sizes = [("{}×{}", self.crop), ("{}×{} latents", self.grid)]
        return ", ".join(form.format(*size) for form, size in sizes if size) or "all"


class Batching(Stage):
    """A batch is made of items of one bucket. An item is a sample or, as `unit` says, a prompt group."""

    unit = "samples"
    takes_whole_groups = False
    """Whether a group stands for all its samples, or for its first."""
    aspect: aspect_buckets | None = None
    copies = 1
    scatters = False

    def __init__(self, tail: str, seed: int = 0) -> None:
        super().__init__(seed)
        self.tail = check_choice("tail", tail, ("pad", "drop", "short"))

    def __call__(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        waiting: dict[BucketKey, tuple[int, list[list[Sample]]]] = {}
        for bucket, item in self._items(map(self._raw, samples)):
            if bucket not in waiting:
                if len(waiting) == _OPEN_BUCKETS:
                    fullest = max(waiting, key=lambda other: len(waiting[other][1]) / waiting[other][0])
                    yield from self._batch(fullest, *waiting.pop(fullest))
                waiting[bucket] = (self.slots(bucket, 1), [])
            slots, items = waiting[bucket]
            items.append(item)
            if len(items) == slots:
                yield from self._batch(bucket, *waiting.pop(bucket))
        for bucket, (slots, items) in waiting.items():
            yield from self._batch(bucket, slots, items)

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        """The items in a global batch."""
        raise NotImplementedError

    def _items(self, samples: Iterator[Sample]) -> Iterator[tuple[BucketKey, list[Sample]]]:
        raise NotImplementedError

    def identity(self) -> str:
        """All that decides the batches, except their size."""
        return f"{type(self).__name__} tail={self.tail}"

    def _raw(self, sample: Any) -> Sample:
        if not isinstance(sample, Mapping) or "group" in sample or sample.keys() == {"url"}:
            raise wrong_order(
                f"{type(self).__name__} takes raw samples, so it goes after read_shards and before decode"
            )
        return dict(sample)

    def _batch(self, bucket: BucketKey, slots: int, items: list[list[Sample]]) -> Iterator[list[Sample]]:
        if len(items) < slots and self.tail == "drop":
            return
        repeats = enumerate(islice(cycle(items), slots - len(items) if self.tail == "pad" else 0))
        padding = [[sample | {VALID: False, GROUP_ID: -1 - i} for sample in item] for i, item in repeats]
        facts = {CROP: bucket.crop} if bucket.crop else {}
        yield [sample | facts for item in items + padding for sample in item for _ in range(self.copies)]


def field_of(sample: Sample, key: str) -> tuple[str, Any] | None:
    """The name and raw value of the member that has this batch key."""
    return next(
        (item for item in sample.items() if item[0][:2] != "__" and parse_field_name(item[0])[0] == key), None
    )


def grid_of(sample: Sample) -> Size | None:
    latents = field_of(sample, "latents")
    if latents is None or parse_field_name(latents[0])[1] is not Kind.TENSOR:
        return None
    try:
        return latent_size(decode_value(*latents).shape)
    except WdsgenError as error:
        raise sample_error(sample, error) from None


def sample_error(sample: Sample, cause: Exception | str) -> WdsgenError:
    place = f"{sample['__url__']}, sample" if "__url__" in sample else "Sample"
    return WdsgenError(f"{place} {sample.get('__key__')!r}: {cause}.")
