"""One epoch from a cold page cache, against a plain sequential read and against webdataset.

`posix_fadvise` drops the files from the page cache before each round, which is one epoch including the
loader's start. A virtual machine's host may still have them cached. The 410 KB samples are the long set, of
10,240. The sequential read takes the tars one after another, 1 MiB at a time.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil

import wdsgen
from benchmarks import contenders
from benchmarks.rows import RATE, Row, pair
from benchmarks.run import Run
from benchmarks.sets import latent_set
from benchmarks.timing import Round, percent, race, ratio, read_epoch, seconds_of
from benchmarks.workloads import LARGE, WORKLOADS, Workload


def measure(run: Run) -> Iterator[Row]:
    for workload in run.chosen(WORKLOADS).values():
        yield from _rows(run, workload)


def _rows(run: Run, workload: Workload) -> Iterator[Row]:
    long = workload is LARGE
    folder, count = latent_set(run, workload, long), workload.count(run.quick, long)
    work, urls = f"{workload.title}, cold page cache", wdsgen.Dataset(folder).urls
    if not _can_be_evicted(folder, urls[0]):
        yield Row(f"{work}: not measured, since this file system keeps its files in memory", {}, RATE)
        return

    def cold(epoch: Callable[[], object]) -> Round:
        def rate(seconds: float) -> float:
            _evict(folder)
            return count / seconds_of(epoch)

        return rate

    def ours() -> None:
        with wdsgen.Loader(folder, *contenders.plain_stages(workload)) as loader:
            read_epoch(loader, count, workload.check)

    def theirs(workers: int) -> None:
        decoding = contenders.latent_decoding(workload)
        loader = contenders.webdataset_loader(urls, workload.batch_size, decoding, workers)
        read_epoch(loader, count, workload.check)

    rivals = {
        "sequential": cold(lambda: list(map(contenders.read_file, urls))),
        "webdataset": {f"{n} workers": cold(partial(theirs, n)) for n in contenders.WORKERS},
    }
    rates = race({"wdsgen": cold(ours)} | run.chosen(rivals), run.long_effort, close=("wdsgen", "sequential"))
    if "sequential" in rates:
        figures = {"wdsgen": rates["wdsgen"], "sequential read": rates["sequential"]}
        share, least = percent(*figures.values()), 85 if long else None
        yield Row(f"{work}, against a plain sequential read", figures, RATE, share, "%", least=least)
    if "webdataset" in rates:
        figures = pair(rates, "webdataset")
        yield Row(f"{work}, against webdataset", figures, RATE, ratio(*figures.values()), least=1)


def _evict(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # a page that is not yet on the disk would stay
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _can_be_evicted(folder: Path, tar: str) -> bool:
    _evict(folder)
    before = psutil.Process().io_counters().read_bytes
    contenders.read_file(tar)
    return psutil.Process().io_counters().read_bytes - before >= 0.9 * os.path.getsize(tar)
