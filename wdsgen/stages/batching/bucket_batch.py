"""Batches of one shape."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from wdsgen.runtime.arguments import check_int, counted, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey
from wdsgen.stages.samples import RawSample
from wdsgen.stages.stream.batches import Item
from wdsgen.stages.stream.groups import shuffled_rows
from wdsgen.stages.stream.measure import image_size


class bucket_batch(Batching):
    """Makes batches whose samples have one shape: the same aspect bucket, clip length and tensor shapes.

    Args:
        batch_size: Samples for each rank. For a size by bucket, give a mapping or a function of the bucket's
            (width, height), which is its crop or else its latent grid. For clips, a mapping's keys may also
            be frames or (width, height, frames), and a function may take (size, frames).
        aspect: The result of `aspect_buckets`, or a list of (width, height). `decode` crops images to fit.
        tail: What becomes of a bucket's last, incomplete batch. "pad" fills it with repeats that are false in
            `valid`. "drop" leaves it out, and a shuffling Loader drops other samples each epoch. "short"
            yields it smaller, padded only so that no rank is empty.
        seed: In a plain pipeline, seeds the shuffle of the rows of stacked records.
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
        if aspect is not None:
            self.aspect = aspect if isinstance(aspect, aspect_buckets) else aspect_buckets(aspect)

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
            given = next((key for key in _names_of(bucket) if key in self._size), None)
            if given is None:
                raise WdsgenError(
                    f"batch_size has no size for the bucket {name}. Add the key {frames or size}."
                )
            count = self._size[given]
        else:
            count = self._size(size, frames or 1) if _takes_frames(self._size) else self._size(size)
        return check_int(f"The batch_size of the bucket {name}", count) * world_size

    def identity(self) -> str:
        return super().identity() + (f" {self.aspect!r}" if self.aspect else "")

    def _items(self, samples: Iterator[RawSample]) -> Iterator[Item]:
        rows = shuffled_rows(samples, self._pass_key())
        if not self.aspect:
            yield from (Item([sample]) for sample in rows)
            return
        outliers, example = 0, ""
        for sample in rows:
            width, height = image_size(sample)
            buckets, is_outlier = self.aspect.assign(np.array([width]), np.array([height]))
            if is_outlier[0]:
                outliers += 1
                example = example or repr(sample.get("__key__"))
                if self.aspect.drops_outliers:
                    continue
            yield Item([sample], crop=self.aspect[int(buckets[0])])
        if outliers:
            self.aspect.warn_of_outliers(outliers, example)


def _names_of(bucket: BucketKey) -> Iterator[tuple[int, ...]]:
    """The keys under which `batch_size` may give a bucket's size, the most specific first."""
    size, frames = bucket.size, bucket.frames
    if frames:
        if size:
            yield (*size, frames)
        yield (frames,)
    if size:
        yield size
        if size[0] == size[1]:
            yield size[:1]


def _bucket_name(given: Any) -> tuple[int, ...]:
    """A key of `batch_size` as a tuple. A lone number is a clip's frames, or else the side of a square."""
    if isinstance(given, tuple) and len(given) == 3:
        return tuple(check_int("A key of batch_size", number) for number in given)
    size = parse_size("A key of batch_size", given)
    return size[:1] if isinstance(given, numbers.Integral) else size


def _takes_frames(function: Callable[..., int]) -> bool:
    """Whether a `batch_size` function needs a second argument."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in function, such as max
        pass
    return False
