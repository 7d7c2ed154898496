"""What a Loader's worker processes gain over its threads, alone and beside a busy training loop.

`processes=True` is compared with `processes=False`: first as a rate, and then beside the loop of the
`waiting` section. There, each round has a new Loader and times 50 steps after 15 of warm-up. The gain is in a
step's whole time, including its wait.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import wdsgen
from benchmarks import contenders, training
from benchmarks.pictures import IMAGENET
from benchmarks.rows import RATE, Row
from benchmarks.run import Run
from benchmarks.sets import ImageSet, latent_set
from benchmarks.timing import Check, derived, medians_by_figure, race, ratio, reading
from benchmarks.workloads import WORKLOADS

WAYS = {"processes": True, "threads": False}


def measure(run: Run) -> Iterator[Row]:
    for workload in run.chosen(WORKLOADS | {"500x375": None}).values():
        if workload:
            folder, stages = latent_set(run, workload), contenders.plain_stages(workload)
            yield _alone(run, workload.title, folder, stages, workload.count(run.quick), workload.check)
            yield _beside_a_loop(run, workload.title, folder, stages, workload.check)
        else:
            images = ImageSet(run, IMAGENET)
            folder, check = images.folder, images.crops.check
            yield _alone(run, images.title, folder, images.stages(), images.count, check)
            yield _beside_a_loop(run, images.title, folder, images.stages(run.size(16, 4)), check)


def _alone(run: Run, title: str, folder: Path, stages: list[Any], count: int, check: Check) -> Row:
    with ExitStack() as stack:
        field = {}
        for name, processes in WAYS.items():
            loader = stack.enter_context(wdsgen.Loader(folder, *stages, processes=processes))
            field[name] = reading(loader.__iter__, count, check)
        rates = race(field, run.effort)
    return Row(f"{title}, gain from processes", rates, RATE, ratio(rates["processes"], rates["threads"]))


def _beside_a_loop(run: Run, title: str, folder: Path, stages: list[Any], check: Check) -> Row:
    turns = training.amount_for(training.STEP_SECONDS, training.spin)

    def train(processes: bool) -> dict[str, float]:
        """A new Loader each round, since one that lags would catch up during the other's turn."""
        with wdsgen.Loader(folder, *stages, processes=processes) as loader:
            batches = iter(loader.repeat())
            check(next(batches))
            training.train(batches, turns, run.size(15, 1))
            return training.train(batches, turns, run.size(50, 2))

    found = medians_by_figure(
        {name: partial(train, way) for name, way in WAYS.items()}, run.long_effort.rounds
    )
    figures = {f"{part} with {name}": found[part][name] for name in WAYS for part in ("step", "wait")}
    gain = derived(lambda *times: sum(times[2:]) / sum(times[:2]), *figures.values())
    return Row(f"{title}, gain from processes beside a busy loop", figures, "ms", gain)
