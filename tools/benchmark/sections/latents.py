"""Local latents: against webdataset and a raw read, with CFG dropout, and from a cold page cache."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import wdsgen
from tools.benchmark import contenders
from tools.benchmark.rows import RATE, Row, require
from tools.benchmark.run import CORES, Run
from tools.benchmark.sets import latent_set, null_text
from tools.benchmark.timing import Effort, best_seconds, read_epoch, warm
from tools.benchmark.workloads import LARGE, SMALL, Workload


def measure(run: Run) -> Iterator[Row]:
    for workload, least in ((SMALL, 20), (LARGE, 10)):
        folder, count = latent_set(run, workload), workload.count(run.quick)
        urls = wdsgen.Dataset(folder).urls
        ours = contenders.wdsgen_rate(run, folder, workload)
        theirs = contenders.webdataset_rate(run, urls, workload)
        ours = max(ours, contenders.wdsgen_rate(run, folder, workload))  # two tries, as webdataset has
        yield Row(
            workload.title,
            {"wdsgen": ours, "webdataset": theirs.rate},
            RATE,
            ours / theirs.rate,
            least=least,
            settings={"webdataset": theirs.settings},
            panel=workload.name,
        )
        for threads in sorted({1, min(CORES, len(urls))}):
            raw = contenders.raw_rate(run, urls, count, threads)
            work = f"{workload.title}, against a raw read on {threads} thread{'s' * (threads > 1)}"
            figures = {"wdsgen": ours, "raw read": raw}
            yield Row(work, figures, RATE, 100 * ours / raw, "%", least=60, panel=workload.name)
        yield _dropout(run, folder, workload)
        yield _cold(run, folder, workload)


def _dropout(run: Run, folder: Path, workload: Workload) -> Row:
    """The two take turns, since the difference is smaller than a machine's drift."""
    stages, count = contenders.plain_stages(workload), workload.count(run.quick)
    with (
        wdsgen.Loader(folder, *stages) as plain,
        wdsgen.Loader(folder, *stages, wdsgen.cfg_dropout(0.1)) as dropping,
    ):
        warm(plain.__iter__, count, workload.check, run.warm_up)
        warm(dropping.__iter__, count, partial(_check_dropout, workload, min(count, 1000)), run.warm_up)
        figures = {"without": 0.0, "with": 0.0}
        for _ in range(run.effort.epochs):
            for name, loader in (("without", plain), ("with", dropping)):
                rate = count / best_seconds(partial(read_epoch, loader, count), Effort(epochs=1))
                figures[name] = max(figures[name], rate)
    cost = 100 * (1 - figures["with"] / figures["without"])
    return Row(f"{workload.title}, cost of `cfg_dropout(0.1)`", figures, RATE, cost, "%", most=10)


def _check_dropout(workload: Workload, null_class: int, batch: dict[str, Any]) -> None:
    key, null = ("cls", null_class) if "cls" in workload.fields else ("text", null_text(workload))
    for row, dropped in enumerate(batch["dropped"].tolist()):
        if dropped:
            require(np.array_equal(batch[key][row], null), f"A dropped sample's {key} is not the null.")
        else:
            workload.identify({name: batch[name][row] for name in workload.fields})


def _cold(run: Run, folder: Path, workload: Workload) -> Row:
    work, count = f"{workload.title}, cold page cache", workload.count(run.quick)
    urls = wdsgen.Dataset(folder).urls

    def rate(epoch: Callable[[], object]) -> float:
        for path in folder.rglob("*.*"):
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())  # a page that is not yet on the disk would stay
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        epoch()
        return count / (time.perf_counter() - start)

    def ours() -> None:
        with wdsgen.Loader(folder, *contenders.plain_stages(workload)) as loader:
            read_epoch(loader, count, workload.check)

    def theirs(workers: int) -> None:
        decoding = contenders.latent_decoding(workload)
        read_epoch(
            contenders.webdataset_loader(urls, workload.batch_size, decoding, workers), count, workload.check
        )

    before = psutil.Process().io_counters().read_bytes
    raw = rate(lambda: list(map(contenders.read_file, urls)))
    if psutil.Process().io_counters().read_bytes - before < 0.9 * sum(map(os.path.getsize, urls)):
        return Row(f"{work}: not measured, since this file system keeps its files in memory", {}, RATE)
    figures = {"wdsgen": rate(ours)}
    stock = contenders.best({f"{n} workers": rate(partial(theirs, n)) for n in contenders.WORKERS})
    figures |= {"webdataset": stock.rate, "raw read": raw}
    return Row(
        work, figures, RATE, figures["wdsgen"] / stock.rate, least=1, settings={"webdataset": stock.settings}
    )
