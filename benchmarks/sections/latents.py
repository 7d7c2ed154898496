"""Local latents: against a bare `preadv` and a raw read, with CFG dropout, and through `as_dataset()`.

The bare `preadv` reads the batches of a Loader's first epoch, with one system call for each sample, straight
into the rows of a page-aligned batch that each thread reuses. It knows every offset beforehand, reads only
tensors and checks no checksum.

The raw read takes every byte of the tars in order, on every core, into small buffers, and makes no batch.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import wdsgen
from benchmarks import contenders
from benchmarks.preadv import bare_preadv
from benchmarks.rows import PREADV, RATE, Row, pair, require
from benchmarks.run import Run
from benchmarks.sets import latent_set, null_text
from benchmarks.timing import derived, percent, race, reading
from benchmarks.workloads import LARGE, WORKLOADS, Workload


def measure(run: Run) -> Iterator[Row]:
    for workload in run.chosen(WORKLOADS).values():
        folder, count = latent_set(run, workload), workload.count(run.quick)
        stages = contenders.plain_stages(workload)
        with (
            wdsgen.Loader(folder, *stages) as plain,
            wdsgen.Loader(folder, *stages, wdsgen.cfg_dropout(0.1)) as dropping,
            bare_preadv(folder, workload) as bare,
        ):
            field = {
                "wdsgen": reading(plain.__iter__, count, workload.check),
                PREADV: bare,
                "dropout": reading(
                    dropping.__iter__, count, partial(_check_dropout, workload, min(count, 1000))
                ),
                "as_dataset": reading(partial(_in_order, plain.as_dataset()), count, workload.check),
                "raw read": contenders.raw_read(wdsgen.Dataset(folder).urls, count),
            }
            rates = race(field, run.effort, close=("wdsgen", PREADV))
        for rival, least in ((PREADV, 80 if workload is LARGE else None), ("raw read", None)):
            work, figures = f"{workload.title}, against a {rival}", pair(rates, rival)
            yield Row(work, figures, RATE, percent(*figures.values()), "%", least=least)
        figures = {"without": rates["wdsgen"].first(run.effort.rounds), "with": rates["dropout"]}
        cost = derived(lambda without, dropping: 100 * (1 - dropping / without), *figures.values())
        yield Row(f"{workload.title}, cost of `cfg_dropout(0.1)`", figures, RATE, cost, "%", most=10)
        figures = {"`as_dataset()`": rates["as_dataset"], "the Loader": figures["without"]}
        work = f"{workload.title}, `as_dataset()` in order"
        yield Row(work, figures, RATE, percent(*figures.values()), "%", least=50)


def _in_order(dataset: Any) -> Iterator[Any]:
    return (dataset[number] for number in range(len(dataset)))


def _check_dropout(workload: Workload, null_class: int, batch: dict[str, Any]) -> None:
    key, null = ("cls", null_class) if "cls" in workload.fields else ("text", null_text(workload))
    for row, dropped in enumerate(batch["dropped"].tolist()):
        if dropped:
            require(np.array_equal(batch[key][row], null), f"A dropped sample's {key} is not the null.")
        else:
            workload.identify({name: batch[name][row] for name in workload.fields})
