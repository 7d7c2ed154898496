"""The one way that every contender is timed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

Batch = TypeVar("Batch")

# Loaders may drop or pad a last batch.
TOLERANCE = 0.05


class Effort(NamedTuple):
    """Timing stops at whichever comes first."""

    epochs: int = 10
    seconds: float = 2.0


def best_seconds(work: Callable[[], object], effort: Effort) -> float:
    deadline, times = time.perf_counter() + effort.seconds, []
    while not times or (len(times) < effort.epochs and time.perf_counter() < deadline):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def read_epoch(batches: Iterable[Batch], count: int, check: Callable[[Batch], None] | None = None) -> int:
    """Take every batch, and check the first. Gives the number of samples."""
    delivered = 0
    for batch in batches:
        if check and not delivered:
            check(batch)
        delivered += len(batch["latents" if "latents" in batch else "image"])
    if abs(delivered - count) > TOLERANCE * count:
        raise AssertionError(f"An epoch delivered {delivered} of {count} samples.")
    return min(delivered, count)


def warm(
    epoch: Callable[[], Iterable[Batch]], count: int, check: Callable[[Batch], None], seconds: float
) -> int:
    """Run one checked epoch, and more until `seconds` have passed. Gives an epoch's number of samples."""
    deadline = time.perf_counter() + seconds
    while True:
        delivered = read_epoch(epoch(), count, check)
        if time.perf_counter() >= deadline:
            return delivered


def samples_per_second(
    epoch: Callable[[], Iterable[Batch]],
    count: int,
    check: Callable[[Batch], None],
    effort: Effort,
    warm_up: float = 0,
) -> float:
    """The best rate of a few whole epochs, with caches and workers warm."""
    return warm(epoch, count, check, warm_up) / best_seconds(lambda: read_epoch(epoch(), count), effort)


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender's median figure. They take turns, and each round starts with the next one."""
    names, figures = list(contenders), defaultdict(list)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            figures[name].append(contenders[name]())
    return {name: statistics.median(figures[name]) for name in names}


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
