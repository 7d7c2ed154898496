"""`Writer` against webdataset's `ShardWriter`.

A round writes 10,240 samples that are already in memory. wdsgen's time includes its checks, checksums and
index, and flushing the tars to the disk, which `ShardWriter` leaves to the system. By default `ShardWriter`
writes a PAX header for each member, which `mtime=0` avoids.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webdataset as wds

import wdsgen
from benchmarks import contenders
from benchmarks.rows import RATE, Row
from benchmarks.run import Run
from benchmarks.sets import as_members
from benchmarks.timing import medians, ratio, read_epoch, seconds_of
from benchmarks.workloads import SMALL, Sample


def measure(run: Run) -> Iterator[Row]:
    count = run.size(10_240, 512)
    samples = [as_members(sample) | {"__key__": f"{i:09}"} for i, sample in enumerate(SMALL.samples(count))]
    writers = {
        "wdsgen": wdsgen.Writer,
        "its defaults": partial(stock_writer, mtime=None),
        "`mtime=0`": stock_writer,
    }
    for open_writer in writers.values():
        _read_back(run, open_writer, samples)
    rates = medians(
        {name: partial(_rate, run, one, samples) for name, one in writers.items()},
        run.long_effort.close_rounds,
    )
    ours = rates.pop("wdsgen")
    for (settings, theirs), least in zip(rates.items(), (5, None), strict=True):
        work = f"Writing {SMALL.title}, against `ShardWriter` with {settings}"
        yield Row(work, {"wdsgen": ours, "ShardWriter": theirs}, RATE, ratio(ours, theirs), least=least)


def stock_writer(folder: Path, mtime: int | None = 0) -> wds.ShardWriter:
    """A whole-number time spares it the PAX header that it writes for each member by default."""
    folder.mkdir()
    return wds.ShardWriter(f"{folder}/%06d.tar", maxsize=256e6, verbose=0, mtime=mtime)


def _write(open_writer: Callable[[Path], Any], folder: Path, samples: list[Sample]) -> None:
    with open_writer(folder) as writer:
        for sample in samples:
            writer.write(sample)


def _read_back(run: Run, open_writer: Callable[[Path], Any], samples: list[Sample]) -> None:
    """It is the warm-up too."""
    with run.temporary(needs=len(samples) * 12e3) as scratch:
        _write(open_writer, scratch / "set", samples)
        urls = sorted(map(str, scratch.rglob("*.tar")))
        loader = contenders.webdataset_loader(urls, SMALL.batch_size, contenders.latent_decoding(SMALL), 0)
        read_epoch(loader, len(samples), SMALL.check)


def _rate(run: Run, open_writer: Callable[[Path], Any], samples: list[Sample]) -> float:
    run.settle()
    with run.temporary(needs=len(samples) * 12e3) as scratch:
        return len(samples) / seconds_of(partial(_write, open_writer, scratch / "set", samples))
