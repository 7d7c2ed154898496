"""The samples that every contender reads. Only numpy is imported, so that every peer's environment can."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

Sample = dict[str, Any]

MIN_SHARDS = 8
SHARD_BYTES = 256 * 2**20
# A sample's first latents spell its number in this base, whose digits float16 holds exactly.
_BASE = 1024
_PLACES = np.array([1, _BASE, _BASE**2])


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    batch_size: int
    default_count: int
    long_count: int
    """For an epoch of about a second."""
    record: np.dtype  # One sample's fields, with their shapes and dtypes.

    @property
    def fields(self) -> tuple[str, ...]:
        return self.record.names or ()

    def sample(self, index: int) -> Sample:
        sample: Sample = {}
        for position, name in enumerate(self.fields):
            shape = self.record[name].shape
            if name == "cls":
                sample[name] = index % 1000
            elif name == "mask":
                sample[name] = np.arange(shape[0]) <= index % shape[0]
            else:
                sample[name] = noise(index * 7919 + position * 104_729, shape)
        sample["latents"][0, 0, : len(_PLACES)] = index // _PLACES % _BASE
        return sample

    def count(self, quick: bool, long: bool = False) -> int:
        return 4 * self.batch_size if quick else self.long_count if long else self.default_count

    def samples(self, count: int) -> Iterator[Sample]:
        return map(self.sample, range(count))

    def samples_per_shard(self, count: int) -> int:
        shards = max(MIN_SHARDS, -(-count * self.record.itemsize // SHARD_BYTES))
        even = -(-count // shards)
        return even if even * (shards - 1) < count else max(1, count // shards)

    def identify(self, sample: Mapping[str, Any]) -> int:
        """The number of a sample that is right in every value."""
        index = number_in(sample["latents"])
        for name, value in self.sample(index).items():
            if not np.array_equal(sample[name], value):
                raise AssertionError(f"Sample {index} has the wrong {name}.")
        return index

    def check(self, batch: Mapping[str, Any]) -> None:
        """Raise unless this is a full, shuffled batch of distinct samples, right in every value."""
        arrays = {name: batch[name].numpy() for name in self.fields}
        for name, array in arrays.items():
            wanted = (self.record[name].base, (self.batch_size, *self.record[name].shape))
            if (array.dtype, array.shape) != wanted:
                raise AssertionError(f"{name} is {(array.dtype, array.shape)}, not {wanted}.")
        indices = [
            self.identify({name: arrays[name][row] for name in arrays}) for row in range(self.batch_size)
        ]
        if len(set(indices)) < len(indices) or (np.diff(indices) == 1).all():
            raise AssertionError(f"The batch repeats samples or is not shuffled: {indices}.")


def number_in(latents: Any) -> int:
    return int(np.asarray(latents)[0, 0, : len(_PLACES)].astype(np.int64) @ _PLACES)


def noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    start = seed % 2**19
    return _pool()[start : start + math.prod(shape)].reshape(shape).copy()


@cache
def _pool() -> np.ndarray:
    # Slicing one pool is far quicker than drawing each sample. Only RandomState promises the same
    # numbers in every version of numpy.
    return np.random.RandomState(0).standard_normal(2**20).astype(np.float16)


SMALL = Workload(
    "small", "8 KB latents", 256, 51_200, 409_600, np.dtype([("latents", "f2", (4, 32, 32)), ("cls", "i8")])
)
LARGE = Workload(
    "large",
    "410 KB samples",
    32,
    2_560,
    10_240,
    np.dtype(
        [
            ("latents", "f2", (32, 16, 16)),
            ("text", "f2", (96, 1024)),
            ("mask", "?", (96,)),
            ("teacher", "f2", (256, 384)),
        ]
    ),
)
WORKLOADS = {workload.name: workload for workload in (SMALL, LARGE)}
