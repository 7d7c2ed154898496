"""How well `convert` mixes a source that is sorted by class, and what the mixing costs.

The sources have 64 classes in order, and fill 64 shards. χ²/df compares the classes in each 100 steps of a
Loader with an even spread, and is about 1 for a uniform shuffle. The pictures cost almost nothing to check,
which is the worst case for the time that mixing adds.
"""

import io
import itertools
import shutil
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import wdsgen
from benchmarks import layouts, pictures
from benchmarks.processes import in_fresh_process
from benchmarks.rows import Row, require
from benchmarks.run import Run
from benchmarks.timing import medians_by_figure, ratio

CLASSES, BATCH, STEPS = 64, 32, 100
FILES = 64
"""Of tars or row groups. Each has one class and fills about one shard."""
IMAGE_BYTES = 14_000


def measure(run: Run) -> Iterator[Row]:
    count = run.size(32_000, BATCH * STEPS)
    sources: dict[str, Callable[[Path, int], None]] = {
        f"{FILES} tars": partial(_write_tars, suffix="tar", mode="w"),
        f"{FILES} compressed tars": partial(_write_tars, suffix="tar.gz", mode="w:gz"),
        f"parquet in {FILES} row groups": partial(_write_parquet, groups=FILES),
        "parquet in one row group": partial(_write_parquet, groups=1),
    }
    for name, write in sources.items():
        with run.temporary(needs=4 * count * IMAGE_BYTES) as scratch:
            (scratch / "source").mkdir()
            write(scratch / "source", count)
            run.settle()
            yield from _compare(run, f"{count:,} sorted JPEGs, {name}", scratch, count)


def _compare(run: Run, work: str, scratch: Path, count: int) -> Iterator[Row]:
    source, dest = scratch / "source", scratch / "set"
    ways = {"shuffled": True, "`shuffle=False`": False}
    seeds = {name: itertools.count() for name in ways}

    def convert(name: str) -> dict[str, float]:
        options = {"shard_size": count * 16_000 // FILES, "shuffle": ways[name], "seed": next(seeds[name])}
        seconds = in_fresh_process(layouts.timed_conversion, source, dest, options)[0]
        clumping = _clumping(dest, count)
        shutil.rmtree(dest)
        return {"seconds": seconds, "clumping": clumping}

    found = medians_by_figure({name: partial(convert, name) for name in ways}, run.long_effort.rounds)
    times, chi = found["seconds"], found["clumping"]
    yield Row(f"{work}: classes in {STEPS} steps", chi, "χ²/df", chi["shuffled"], "", most=2)
    yield Row(f"{work}: time", times, "s", ratio(*times.values()), most=1.5)


def _clumping(folder: Path, count: int) -> float:
    """The mean χ²/df of the classes in each window of a Loader's steps. A uniform shuffle gives about 1."""
    loader = wdsgen.Loader(folder, wdsgen.bucket_batch(BATCH), wdsgen.decode(fields=["cls"]), threads=0)
    labels = np.concatenate([batch["cls"].numpy() for batch in loader])
    require(np.array_equal(np.sort(labels), _labels(count)), f"{folder} has other labels than its source.")
    # Of a small set, one window would be the whole epoch, which is uniform in any order.
    windows = labels.reshape(-1, min(BATCH * STEPS, count // 10))
    counts = np.array([np.bincount(window, minlength=CLASSES) for window in windows])
    expected = windows.shape[1] / CLASSES
    return float(((counts - expected) ** 2 / expected).sum(1).mean() / (CLASSES - 1))


def _labels(count: int) -> np.ndarray:
    return np.arange(count) * CLASSES // count


def _images(count: int) -> Iterator[bytes]:
    """They take next to no time to check, so nothing hides the cost of mixing."""
    picture, generator = pictures.encoded((16, 16), 1)[0], np.random.default_rng(0)
    # What follows a JPEG's end is ignored.
    return (picture + generator.bytes(IMAGE_BYTES - len(picture)) for _ in range(count))


def _write_tars(folder: Path, count: int, suffix: str, mode: str) -> None:
    images, labels = _images(count), _labels(count)
    for file, numbers in enumerate(np.array_split(np.arange(count), FILES)):
        with tarfile.open(folder / f"{file:03}.{suffix}", mode) as tar:
            for number in numbers:
                for field, data in (("jpg", next(images)), ("cls", b"%d" % labels[number])):
                    member = tarfile.TarInfo(f"{number:06}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))


def _write_parquet(folder: Path, count: int, groups: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"image": list(_images(count)), "label": _labels(count)})
    pq.write_table(table, folder / "data.parquet", row_group_size=count // groups)
