"""`Writer` against webdataset's `ShardWriter`."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webdataset as wds

import wdsgen
from tools.benchmark import contenders
from tools.benchmark.rows import RATE, Row
from tools.benchmark.run import Run
from tools.benchmark.sets import as_members
from tools.benchmark.timing import best_seconds, read_epoch
from tools.benchmark.workloads import SMALL, Sample


def measure(run: Run) -> Iterator[Row]:
    count = run.size(10_240, 512)
    samples = [as_members(sample) | {"__key__": f"{i:09}"} for i, sample in enumerate(SMALL.samples(count))]
    writers = {
        "wdsgen": wdsgen.Writer,
        "its defaults": partial(stock_writer, mtime=None),
        "`mtime=0`": stock_writer,
    }
    rates = dict.fromkeys(writers, 0.0)
    for _ in range(run.size(3, 1)):  # in turns, since a machine's speed drifts
        rates = {name: max(rates[name], _rate(run, writers[name], samples)) for name in writers}
    ours = rates.pop("wdsgen")
    for (settings, theirs), least in zip(rates.items(), (5, None), strict=True):
        work = f"Writing {SMALL.title}, against `ShardWriter` with {settings}"
        yield Row(work, {"wdsgen": ours, "ShardWriter": theirs}, RATE, ours / theirs, least=least)


def stock_writer(folder: Path, mtime: int | None = 0) -> wds.ShardWriter:
    """A whole-number time spares it the PAX header that it writes for each member by default."""
    folder.mkdir()
    return wds.ShardWriter(f"{folder}/%06d.tar", maxsize=256e6, verbose=0, mtime=mtime)


def _rate(run: Run, open_writer: Callable[[Path], Any], samples: list[Sample]) -> float:
    with run.temporary(needs=run.effort.epochs * len(samples) * 12e3) as scratch:
        numbers = itertools.count()

        def write() -> None:
            with open_writer(scratch / str(next(numbers))) as writer:
                for sample in samples:
                    writer.write(sample)

        seconds = best_seconds(write, run.effort)
        urls = sorted(map(str, (scratch / "0").rglob("*.tar")))
        loader = contenders.webdataset_loader(urls, SMALL.batch_size, contenders.latent_decoding(SMALL), 0)
        read_epoch(loader, len(samples), SMALL.check)
    return len(samples) / seconds
