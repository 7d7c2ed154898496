"""How long a training loop that never lets go of the interpreter waits for its data."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import wdsgen
from tools.benchmark import contenders
from tools.benchmark.pictures import IMAGENET, LARGE_PICTURE
from tools.benchmark.rows import Row
from tools.benchmark.run import Run
from tools.benchmark.sets import ImageSet, latent_set
from tools.benchmark.timing import Effort, best_seconds
from tools.benchmark.workloads import WORKLOADS

STEP_SECONDS = 0.05


def measure(run: Run) -> Iterator[Row]:
    for workload in WORKLOADS.values():
        title = f"{workload.title}, batch {workload.batch_size}"
        yield _train(run, title, latent_set(run, workload), contenders.plain_stages(workload), workload.check)
    # Batches that one core can decode within a step, since the loop takes another.
    for size, batch_size in ((IMAGENET, run.size(16, 4)), (LARGE_PICTURE, 4)):
        images = ImageSet(run, size)
        yield _train(
            run, f"{images.title}, batch {batch_size}", images.folder, images.stages(batch_size), images.check
        )


def _train(run: Run, title: str, folder: Path, stages: list[Any], check: contenders.Check) -> Row:
    # A step is a fixed amount of work, not of time, so that what the loader takes from it shows.
    turns = round(STEP_SECONDS * 100_000 / best_seconds(lambda: _spin(100_000), Effort()))
    alone = best_seconds(lambda: _spin(turns), run.effort)
    warm_up, waits, steps = run.size(60, 1), [], []
    with wdsgen.Loader(folder, *stages) as loader:
        batches = contenders.epochs(loader)
        check(next(batches))
        for _ in range(warm_up + run.size(200, 4)):
            start = time.perf_counter()
            _spin(turns)
            asked = time.perf_counter()
            batch = next(batches)
            waits.append(time.perf_counter() - asked)
            steps.append(asked - start)
        check(batch)
    wait, step = float(np.mean(waits[warm_up:])), float(np.mean(steps[warm_up:]))
    seconds = {
        "wait": wait,
        f"wait in the first {warm_up} steps": float(np.mean(waits[:warm_up])),
        "step": step,
        "step with no loader": alone,
    }
    figures = {name: 1000 * value for name, value in seconds.items()}
    return Row(f"Time waiting for {title}", figures, "ms", 100 * wait / (wait + step), "%", most=2)


def _spin(turns: int) -> None:
    total = 0
    for turn in range(turns):
        total ^= turn & 255
