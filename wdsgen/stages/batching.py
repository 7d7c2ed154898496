"""What the batching stages share. Each describes its batches to a Loader, or else makes them itself."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

from wdsgen.codecs.fields import TENSOR, decode_value, parse_field_name
from wdsgen.codecs.tensor import PADDED, latent_size
from wdsgen.codecs.variants import is_variant
from wdsgen.runtime.arguments import Size, check_choice
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.aspect_buckets import aspect_buckets
from wdsgen.stages.base import Stage, wrong_order

Sample = dict[str, Any]

# What a batching stage tells decode. They ride on the samples, so that a user's stage may rebuild the list.
VALID, GROUP_ID, CROP = "__valid__", "__group__", "__crop__"

_OPEN_BUCKETS = 256


class BucketKey(NamedTuple):
    """What the samples of a bucket have in common."""

    crop: Size | None = None
    grid: Size | None = None
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    """By batch key, those of the wanted tensors that cannot be padded."""

    @property
    def size(self) -> Size | None:
        return self.crop or self.grid

    def __str__(self) -> str:
        sizes = [("{}×{}", self.crop), ("{}×{} latents", self.grid)]
        parts = [form.format(*size) for form, size in sizes if size]
        parts += [f"{key} {'×'.join(str(size or '*') for size in shape)}" for key, shape in self.shapes]
        return ", ".join(parts) or "all"


class BatchStream(Iterator[list[Sample]]):
    """The batches of a plain pipeline. A `decode` that comes next tells it which fields are wanted."""

    def __init__(self, batches: Callable[[Callable[[str], bool]], Iterator[list[Sample]]]) -> None:
        self.wants: Callable[[str], bool] = lambda key: key == "latents" or key.endswith("_latents")
        self._batches = batches(lambda key: self.wants(key))

    def __next__(self) -> list[Sample]:
        return next(self._batches)


class Batching(Stage):
    """A batch is made of items of one bucket. An item is a sample or, as `unit` says, a prompt group."""

    unit = "samples"
    takes_whole_groups = False
    """Whether a group stands for all its samples, or for its first."""
    aspect: aspect_buckets | None = None
    copies = 1
    """How many times a batch has each item."""
    scatters = False
    """Whether those copies are spread over the ranks."""

    def __init__(self, tail: str, seed: int = 0) -> None:
        super().__init__(seed)
        self.tail = check_choice("tail", tail, ("pad", "drop", "short"))

    def __call__(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        return BatchStream(lambda wants: self._batches(samples, wants))

    def _batches(self, samples: Iterable[Sample], wants: Callable[[str], bool]) -> Iterator[list[Sample]]:
        waiting: dict[BucketKey, tuple[int, list[list[Sample]]]] = {}
        for crop, item in self._items(map(self._raw, samples)):
            bucket = _bucket_of(item[0], crop, wants)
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

    def _items(self, samples: Iterator[Sample]) -> Iterator[tuple[Size | None, list[Sample]]]:
        """In a plain pipeline: each item's samples, after the size that their images are cropped to."""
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


def shaping_keys(tensors: Collection[str]) -> list[str]:
    """Those of a set's tensors whose shapes make buckets: all that are not padded, or shaped like another."""
    ignored = {*(PADDED if "text" in tensors else ()), *(["latents_std"] if "latents" in tensors else ())}
    return sorted(key for key in tensors if key not in ignored and not is_variant(key))


def _bucket_of(sample: Sample, crop: Size | None, wants: Callable[[str], bool]) -> BucketKey:
    tensors = {parse_field_name(name)[0]: name for name in sample if _is_tensor(name)}
    wanted = [key for key in shaping_keys(tensors) if wants(key)]
    try:
        shapes = {
            key: decode_value(tensors[key], sample[tensors[key]]).shape
            for key in {*wanted, "latents"} & tensors.keys()
        }
    except WdsgenError as error:
        raise sample_error(sample, error) from None
    grid = latent_size(shapes["latents"]) if "latents" in shapes else None
    return BucketKey(crop, grid, tuple((key, shapes[key]) for key in wanted))


def _is_tensor(name: str) -> bool:
    return name[:2] != "__" and parse_field_name(name)[1] is TENSOR


def sample_error(sample: Sample, cause: Exception | str) -> WdsgenError:
    place = f"{sample['__url__']}, sample" if "__url__" in sample else "Sample"
    return WdsgenError(f"{place} {sample.get('__key__')!r}: {cause}.")
