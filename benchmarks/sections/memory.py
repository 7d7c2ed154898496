"""Peak memory of writing, converting and loading, at 1× and 10× the data.

Each figure is the peak of a fresh process and all its children, sampled every 50 ms, with shared memory and
libraries counted once. Loading goes on for several epochs, and pauses so that prefetching fills up. The size
of the index on disk is subtracted from the larger set's peak. The noise scores have SDXL's shapes, with 12
prompts in a batch.

Index rows wait on disk until a set is finished. What still grows in writing is a `Writer`'s record of the
keys and groups that it was given, and the converter's list of a folder's files.
"""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import wdsgen
from benchmarks import layouts
from benchmarks.processes import in_fresh_process
from benchmarks.rows import Row, require
from benchmarks.run import Run
from benchmarks.sets import size_of, write_latents
from benchmarks.timing import read_epoch, reading
from benchmarks.workloads import LARGE, SMALL, Workload

FLAT = 1.2
"""Ten times the data may take this many times the memory, its index aside."""
PROMPTS_PER_BATCH = 12


def measure(run: Run) -> Iterator[Row]:
    for workload, usual in ((LARGE, run.size(1024, 32)), (SMALL, run.size(40_960, 256))):
        making, loading = {}, {}
        for count in (usual, 10 * usual):
            name = f"{count:,} samples"
            with run.temporary(needs=2.5 * count * workload.record.itemsize) as scratch:
                folder = scratch / "set"
                if workload is LARGE:
                    layouts.write_pt(scratch / "source", count, per_file=256)
                    _, usage = in_fresh_process(layouts.timed_conversion, scratch / "source", folder)
                    shutil.rmtree(scratch / "source")
                else:
                    _, usage = in_fresh_process(write_latents, folder, workload, count)
                making[name] = usage.total
                loading[name] = in_fresh_process(_load, run, folder, workload, count)[1].total
                index = size_of(folder / ".wdsgen") / 1e6
        for verb, peaks in (("Converting" if workload is LARGE else "Writing", making), ("Loading", loading)):
            small, large = peaks.values()
            work = f"{verb} {workload.title}, memory for 10× the data"
            yield Row(work, peaks | {"the larger index": index}, "MB", (large - index) / small, most=FLAT)

    folder, prompts = layouts.noise_score_set(run)
    _, usage = in_fresh_process(_load_groups, run, folder)
    figures = {"all processes": usage.total, "the train split": size_of(folder / "train") / 1e6}
    yield Row(
        f"Grouped batches of {prompts} × {layouts.NOISES} noise scores",
        figures,
        "MB",
        usage.total,
        " MB",
        most=1000,
    )


def _pause(run: Run) -> float:
    """How long the reader dwells on a batch, so that the loader fills all that it prefetches into."""
    return 0.1 if run.quick else 1.5


def _load(run: Run, folder: Path, workload: Workload, count: int) -> None:
    with wdsgen.Loader(folder, wdsgen.bucket_batch(workload.batch_size), wdsgen.decode()) as loader:
        reading(loader.__iter__, count, workload.check)(run.effort.warm_up)
        read_epoch(loader, count, lambda batch: time.sleep(_pause(run)))


def _load_groups(run: Run, folder: Path) -> None:
    stages = (
        wdsgen.group_by_prompt(run.size(PROMPTS_PER_BATCH, 2)),
        wdsgen.decode(),
        wdsgen.normalize_scores("hpsv2"),
    )
    with wdsgen.Loader(folder, *stages) as loader:
        for _ in range(run.size(3, 1)):
            rows = 0
            for batch in loader:
                layouts.check_noise(
                    batch["latents"][0], batch["text"][0], int(batch["group"][0]), batch["meta"][0]
                )
                time.sleep(0 if rows else _pause(run))
                rows += int(batch["valid"].sum())
            require(rows == len(wdsgen.Dataset(folder)), f"An epoch of {folder} had only {rows} rows.")
