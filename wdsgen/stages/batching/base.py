"""What the batching stages share. Each describes its batches to a Loader, or else makes them itself."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import cycle, islice
from typing import Any, NamedTuple

from wdsgen.codecs.fields import REFERENCE, TENSOR, decode_value, parse_field_name
from wdsgen.codecs.image.further import reference_size
from wdsgen.codecs.image.images import measure_image
from wdsgen.codecs.tensor.codec import PADDED, latent_size
from wdsgen.codecs.variants import is_variant
from wdsgen.codecs.video.clips import VideoFacts, clip_lengths
from wdsgen.codecs.video.codec import PAGES, VIDEO_KEYS, facts_of
from wdsgen.read.collate import DecodeOptions
from wdsgen.runtime.arguments import Size, check_choice, counted
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.base import Stage, wrong_order
from wdsgen.stages.batching.aspect_buckets import aspect_buckets

Sample = dict[str, Any]

# What a batching stage tells decode. They ride on the samples, so that a user's stage may rebuild the list.
VALID, GROUP_ID, CROP, PATCH = "__valid__", "__group__", "__crop__", "__patch__"

_OPEN_BUCKETS = 256


class BucketKey(NamedTuple):
    """What the samples of a bucket have in common."""

    crop: Size | None = None
    grid: Size | None = None
    shapes: tuple[tuple[str, tuple[int | None, ...]], ...] = ()
    """By batch key, those of the wanted tensors that cannot be padded, and of references."""
    clip: int | None = None
    """The frames of its decoded clips."""

    @property
    def frames(self) -> int | None:
        """Of its clips, or else of its latents where those differ in it."""
        latents = dict(self.shapes).get("latents", ())
        return self.clip or (latents[1] if len(latents) == 4 else None)

    @property
    def size(self) -> Size | None:
        return self.crop or self.grid

    def __str__(self) -> str:
        sizes = [("{}×{}", self.crop), ("{}×{} latents", self.grid)]
        parts = [form.format(*size) for form, size in sizes if size]
        parts += [counted(self.clip, "frame")] if self.clip else []
        parts += [f"{key} {'×'.join(str(size or '*') for size in shape)}" for key, shape in self.shapes]
        return ", ".join(parts) or "all"


class BatchStream(Iterator[list[Sample]]):
    """The batches of a plain pipeline. A `decode` that comes next tells it what will be decoded."""

    def __init__(self, batches: Callable[[DecodeOptions | None], Iterator[list[Sample]]]) -> None:
        self.decoding: DecodeOptions | None = None
        self._start = batches
        self._batches: Iterator[list[Sample]] | None = None

    def __next__(self) -> list[Sample]:
        self._batches = self._batches or self._start(self.decoding)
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
    patch: int | None = None
    """If it packs: the side of a token, in latent cells."""

    def __init__(self, tail: str, seed: int = 0) -> None:
        super().__init__(seed)
        self.tail = check_choice("tail", tail, ("pad", "drop", "short"))

    def __call__(self, samples: Iterable[Sample]) -> Iterator[list[Sample]]:
        return BatchStream(lambda decoding: self._batches(samples, decoding))

    def _batches(self, samples: Iterable[Sample], decoding: DecodeOptions | None) -> Iterator[list[Sample]]:
        too_short: list[Any] = []
        waiting: dict[BucketKey, tuple[int, list[list[Sample]]]] = {}
        for crop, item in self._items(map(self._raw, samples)):
            bucket = _bucket_of(item[0], crop, decoding)
            if bucket.clip == 0:
                too_short.append(item[0].get("__key__"))
                continue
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
        if too_short:
            warn_of_short_videos(len(too_short), repr(too_short[0]))

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        """The items in a global batch."""
        raise NotImplementedError

    def _items(self, samples: Iterator[Sample]) -> Iterator[tuple[Size | None, list[Sample]]]:
        """In a plain pipeline: each item's samples, after the size that their images are cropped to."""
        raise NotImplementedError

    def identity(self) -> str:
        """All that decides the batches, except their size."""
        return f"{self.stored_name} tail={self.tail}"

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


def warn_of_short_videos(count: int, example: str) -> None:
    warn(
        f"Too short for a clip, and left out: {counted(count, 'video')}, such as {example}. "
        "Add a shorter length to decode's frames."
    )


def video_facts(sample: Sample) -> VideoFacts | None:
    """Of a raw sample's video, if it has one."""
    video = next((sample[key] for key in sorted(VIDEO_KEYS.intersection(sample))), None)
    return None if video is None else facts_of(video, sample.get(PAGES))


def _bucket_of(sample: Sample, crop: Size | None, decoding: DecodeOptions | None) -> BucketKey:
    names = {parse_field_name(name)[0]: name for name in sample if name[:2] != "__"}

    def is_wanted(key: str) -> bool:
        return decoding.wants_field(names[key]) if decoding else key.rpartition("_")[2] == "latents"

    tensors = [key for key, name in names.items() if parse_field_name(name)[1] is TENSOR]
    wanted = list(filter(is_wanted, shaping_keys(tensors)))
    target, clip = crop or (decoding and decoding.size), None
    try:
        read = {*wanted, "latents"}.intersection(tensors)
        shapes = {key: decode_value(names[key], sample[names[key]]).shape for key in read}
        for key in sorted(
            key for key in names if parse_field_name(names[key])[1] is REFERENCE and is_wanted(key)
        ):
            size = measure_image(sample[names[key]])
            shapes[key] = (reference_size(size, math.prod(target)) if target else size)[::-1]
            wanted.append(key)
        if decoding and decoding.frames and decoding.wants("video"):
            facts = video_facts(sample)
            clip = (
                int(clip_lengths(facts.frames, facts.duration, decoding.frames, decoding.fps)) if facts else 1
            )
    except WdsgenError as error:
        raise sample_error(sample, error) from None
    grid = latent_size(shapes["latents"]) if "latents" in shapes else None
    return BucketKey(crop, grid, tuple((key, shapes[key]) for key in wanted), clip)


def sample_error(sample: Sample, cause: Exception | str) -> WdsgenError:
    place = f"{sample['__url__']}, sample" if "__url__" in sample else "Sample"
    return WdsgenError(f"{place} {sample.get('__key__')!r}: {cause}.")
