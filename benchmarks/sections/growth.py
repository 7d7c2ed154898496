"""Converting one file of gigabytes, and one of a tenth of its size.

Each source is a single file, so the converter must divide it: `.pt` with the 410 KB samples, parquet with
1536×1024 JPEGs in row groups of 256, and HDF5 with 512×512 PNGs. A worker's memory is the highest resident
size of any one process, including the pages of mapped files.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import layouts, pictures
from benchmarks.processes import in_fresh_process
from benchmarks.rows import Row
from benchmarks.run import Run
from benchmarks.sets import size_of
from benchmarks.timing import medians_by_figure, ratio
from benchmarks.workloads import LARGE

LINEAR = 12
"""Ten times the data may take this many times as long."""


def measure(run: Run) -> Iterator[Row]:
    yield from _growth(
        run,
        ".pt",
        LARGE.record.itemsize,
        lambda folder, n: layouts.write_pt(folder, n, n),
        layouts.check_latents,
    )
    for kind, write, files in (
        ("parquet", layouts.write_parquet, pictures.encoded(pictures.LARGE_PICTURE, run.size(8, 2))),
        ("HDF5", layouts.write_hdf5, pictures.encoded((512, 512), run.size(8, 2), format="PNG")),
    ):
        each = sum(map(len, files)) / len(files)
        yield from _growth(
            run, kind, each, partial(write, files=files), partial(layouts.check_pictures, files=files)
        )


def _growth(
    run: Run, kind: str, each: float, write: Callable[[Path, int], None], check: Callable[[Path, int], None]
) -> Iterator[Row]:
    """One file of each size, which leaves the converter to divide it."""
    least = math.ceil(run.size(400_000_000, 1_000_000) / each)
    with run.temporary(needs=26 * least * each) as scratch:

        def convert(count: int) -> dict[str, float]:
            run.settle()
            seconds, usage = in_fresh_process(layouts.timed_conversion, scratch / str(count), scratch / "set")
            check(scratch / "set", count)
            shutil.rmtree(scratch / "set")
            return {"seconds": seconds, "memory": usage.largest}

        sources = {}
        for count in (least, 10 * least):
            write(scratch / str(count), count)
            sources[f"{size_of(scratch / str(count)) / 1e9:.2g} GB"] = partial(convert, count)
        found = medians_by_figure(sources, run.long_effort.rounds)
    (small, large), seconds, memory = sources, found["seconds"], found["memory"]
    yield Row(f"One {kind} file, peak memory of a worker", memory, "MB", memory[large], " MB", most=1500)
    growth = ratio(seconds[large], seconds[small])
    yield Row(f"One {kind} file, time for 10× the data", seconds, "s", growth, most=LINEAR)
