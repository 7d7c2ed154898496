"""A new Loader's first epoch against its later ones.

Each round is a fresh process that has done its imports. The first epoch is timed from the Loader's
construction, and the later epochs after the usual warm-up. The latents are the long sets, of 409,600 and
10,240 samples, so that an epoch takes about a second.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import wdsgen
from benchmarks import contenders
from benchmarks.child import in_child
from benchmarks.pictures import IMAGENET
from benchmarks.rows import RATE, Row
from benchmarks.run import Run
from benchmarks.sets import ImageSet, latent_set
from benchmarks.timing import Check, Effort, medians_by_figure, percent, read_epoch, repeating
from benchmarks.workloads import WORKLOADS


def measure(run: Run) -> Iterator[Row]:
    for workload in run.chosen(WORKLOADS | {"500x375": None}).values():
        if workload:
            folder, count = latent_set(run, workload, long=True), workload.count(run.quick, long=True)
            stages = partial(contenders.plain_stages, workload)
            yield _row(
                run, workload.title, folder, stages, count, workload.check, run.long_effort.close_rounds
            )
        else:
            images = ImageSet(run, IMAGENET)
            yield _row(
                run,
                images.title,
                images.folder,
                images.stages,
                images.count,
                images.crops.check,
                run.long_effort.rounds,
            )


def _row(
    run: Run, title: str, folder: Path, stages: Callable[[], Any], count: int, check: Check, rounds: int
) -> Row:
    for url in wdsgen.Dataset(folder).urls:
        contenders.read_file(url)  # into the page cache

    def in_new_process() -> dict[str, float]:
        [rates] = in_child(f"{__name__}:_epochs", run.effort, folder, stages, count, check)
        return rates

    found = medians_by_figure({"wdsgen": in_new_process}, rounds)
    rates = {epoch: one["wdsgen"] for epoch, one in found.items()}
    work = f"{title}, a new Loader's first epoch of {count:,} samples"
    return Row(work, rates, RATE, percent(rates["first"], rates["later"]), "%", least=75)


def _epochs(
    effort: Effort, folder: Path, stages: Callable[[], Any], count: int, check: Check
) -> Iterator[dict[str, float]]:
    make, given, first_batch = wdsgen.Loader, stages(), []  # which does the imports
    start = time.perf_counter()
    with make(folder, *given) as loader:
        read_epoch(loader, count, first_batch.append)
        seconds = time.perf_counter() - start
        check(first_batch.pop())
        later = repeating(partial(read_epoch, loader, count))
        later(effort.warm_up - seconds)
        rates = {"first": count / seconds, "later": later(effort.seconds)}
    yield rates
