"""Batches of one shape."""

import inspect
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.fields import ROWS, decode_value
from wdsgen.codecs.image.images import measure_image
from wdsgen.format.stacked import split_rows
from wdsgen.runtime.arguments import Size, check_int, counted, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.stages.batching.base import Batching, BucketKey, Sample, field_of, sample_error, video_facts

_POOL_BYTES = 128 << 20
"""A row keeps its whole record alive, so the pool counts records in full."""


class bucket_batch(Batching):
    """Makes batches whose samples have one shape: the same aspect bucket, clip length and tensor shapes.

    Args:
        batch_size: Samples for each rank. For a size by bucket, give a mapping or a function of the bucket's
            (width, height), which is its crop or else its latent grid. For clips, a mapping's keys may also
            be frames or (width, height, frames), and a function may take (size, frames).
        aspect: From `aspect_buckets`, or a list of (width, height). `decode` crops images to fit.
        tail: What becomes of a bucket's last, incomplete batch. "pad" fills it with repeats that are false in
            `valid`. "drop" leaves it out, and a shuffling Loader drops other samples each epoch. "short"
            yields it smaller, padded only so that no rank is empty.
        seed: In a plain pipeline, for shuffling the rows of stacked records.
    """

    stored_name = "bucket_batch"

    def __init__(
        self,
        batch_size: int | Mapping[Any, int] | Callable[..., int],
        *,
        aspect: Iterable[Any] | None = None,
        tail: str = "pad",
        seed: int = 0,
    ) -> None:
        super().__init__(tail, seed)
        self._size: int | dict[tuple[int, ...], int] | Callable[..., int]
        if isinstance(batch_size, Mapping):
            self._size = {_bucket_name(name): count for name, count in batch_size.items()}
        else:
            self._size = batch_size if callable(batch_size) else check_int("batch_size", batch_size)
        self.aspect = (
            aspect if aspect is None or isinstance(aspect, aspect_buckets) else aspect_buckets(aspect)
        )

    def slots(self, bucket: BucketKey, world_size: int) -> int:
        if isinstance(self._size, int):
            return self._size * world_size
        size, frames = bucket.size, bucket.frames
        if size is None and frames is None:
            raise WdsgenError(
                "These samples are all one bucket, so batch_size must be a number. Or pass aspect=."
            )
        unit = "frame" if bucket.clip else "latent frame"
        name = f"{size} of {counted(frames, unit)}" if frames else size
        if isinstance(self._size, dict):
            sides = [size, size[:1] if size[0] == size[1] else size] if size else []
            names = [*([(*(size or ()), frames), (frames,)] if frames else []), *sides]
            if (given := next((one for one in names if one in self._size), None)) is None:
                raise WdsgenError(
                    f"batch_size has no size for the bucket {name}. Add the key {frames or size}."
                )
            count = self._size[given]
        else:
            count = self._size(size, frames or 1) if _takes_two(self._size) else self._size(size)
        return check_int(f"The batch_size of the bucket {name}", count) * world_size

    def identity(self) -> str:
        return super().identity() + (f" {self.aspect!r}" if self.aspect else "")

    def _items(self, samples: Iterator[Sample]) -> Iterator[tuple[Size | None, list[Sample]]]:
        outliers, example = 0, ""
        for sample in self._rows(samples):
            crop = None
            if self.aspect:
                buckets, is_outlier = self.aspect.assign(*np.array([_image_size(sample)]).T)
                crop = self.aspect[int(buckets[0])]
                if is_outlier[0]:
                    outliers, example = outliers + 1, example or repr(sample.get("__key__"))
                    if self.aspect.drops_outliers:
                        continue
            yield crop, [sample]
        if self.aspect and outliers:
            self.aspect.warn_of_outliers(outliers, example)

    def _rows(self, records: Iterator[Sample]) -> Iterator[Sample]:
        """Open stacked records, and mix their rows, which no earlier stage could."""
        shuffler = random.Random(self._pass_key())
        pool: list[Sample] = []
        held = 0

        def drain() -> Iterator[Sample]:
            shuffler.shuffle(pool)
            while pool:
                yield pool.pop()

        for record in records:
            if ROWS not in record:
                yield record
                continue
            pool += split_rows(record)
            held += sum(len(value) if isinstance(value, bytes) else 1 << 16 for value in record.values())
            if held > _POOL_BYTES:
                yield from drain()
                held = 0
        yield from drain()


def _image_size(sample: Sample) -> Size:
    try:
        if image := field_of(sample, "image"):
            return measure_image(decode_value(*image))
        if facts := video_facts(sample):
            return facts.size
    except WdsgenError as error:
        raise sample_error(sample, error) from None
    raise sample_error(sample, "it has no image, and aspect buckets need one. Leave out aspect=")


def _bucket_name(given: Any) -> tuple[int, ...]:
    """A key of `batch_size`. A lone number is a clip's frames, or else the side of a square."""
    if isinstance(given, tuple) and len(given) == 3:
        return tuple(check_int("A key of batch_size", number) for number in given)
    size = parse_size("A key of batch_size", given)
    return size[:1] if isinstance(given, numbers.Integral) else size


def _takes_two(function: Callable[..., int]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in function, such as max
        pass
    return False
