"""The one way that every contender is timed."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

Batch = TypeVar("Batch")

MAX_EPOCHS = 5
ENOUGH_SECONDS = 3.0
# Loaders may drop or pad a last batch.
TOLERANCE = 0.05


def samples_per_second(
    epoch: Callable[[], Iterable[Batch]],
    batch_length: Callable[[Batch], int],
    count: int,
    *,
    check: Callable[[Batch], None] | None = None,
) -> float:
    """The best rate of a few whole epochs of `count` samples, after one that warms caches and workers.

    `check` is given the warm-up's first batch, so that no loader has to be abandoned midway for it.
    """

    def run(check: Callable[[Batch], None] | None) -> float:
        delivered = 0
        start = time.perf_counter()
        for batch in epoch():
            if check and not delivered:
                check(batch)
            delivered += batch_length(batch)
        seconds = time.perf_counter() - start
        if abs(delivered - count) > TOLERANCE * count:
            raise AssertionError(f"An epoch delivered {delivered} of {count} samples.")
        return min(delivered, count) / seconds

    run(check)
    deadline = time.perf_counter() + ENOUGH_SECONDS
    rates = [run(None)]
    while len(rates) < MAX_EPOCHS and time.perf_counter() < deadline:
        rates.append(run(None))
    return max(rates)
