"""A training loop that never lets go of the interpreter, and functions for `map_batch`.

Each is a fixed amount of work, not of time, so that what a loader takes from it shows.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.timing import Median, seconds_of

STEP_SECONDS = 0.05


def spin(turns: int) -> int:
    total = 0
    for turn in range(turns):
        total ^= turn & 255
    return total


def launch(turns: int) -> None:
    """A step on a GPU as the CPU sees it: a little Python for each kernel, and a wait without the lock."""
    for _ in range(turns):
        spin(1000)
        time.sleep(0.0002)


def map_in_python(turns: int, batch: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return batch | {"mapped": spin(turns)}


def map_in_numpy(size: int, batch: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """Nearly all of its time is outside the interpreter lock."""
    return batch | {"mapped": float(np.sin(rng.random(size)).sum())}


def amount_for(seconds: float, work: Callable[[int], object]) -> int:
    """The argument with which `work` takes so long."""
    amount = 20_000
    for rounds in (1, 3):  # a guess, and then a measurement at about the right size
        taken = Median.of(seconds_of(partial(work, amount)) for _ in range(rounds))
        amount = max(round(amount * seconds / taken), 1)
    return amount


def train(
    batches: Iterator[Any], turns: int, steps: int, step: Callable[[int], object] = spin
) -> dict[str, float]:
    """The mean "wait" for a batch and the mean "step", in milliseconds."""
    waited, start = 0.0, time.perf_counter()
    for _ in range(steps):
        step(turns)
        asked = time.perf_counter()
        _batch = next(batches)  # held during the step, as a trainer's is
        waited += time.perf_counter() - asked
    return {"wait": 1000 * waited / steps, "step": 1000 * (time.perf_counter() - start - waited) / steps}
