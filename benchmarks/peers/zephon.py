"""Zephon: a pipeline of operators over other projects' formats.

Its guide advises a binary format for tensors. It reads LitData's chunks with its own code, and needs less
processor time for them than for Vortex. The process runner is left out, since it would start anew each epoch.
"""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.peers import litdata
from benchmarks.peers.common import WORKERS, Batch, Trials, collate, numbered_epochs, rows_per_read
from benchmarks.workloads import Workload

write = litdata.write


def trials(workload: Workload, folder: Path) -> Trials:
    for name in ("bytes", "tokens"):
        for runner, workers in [("threads", 0), *(("inline", workers) for workers in WORKERS)]:
            yield (
                f"LitData {name}, {runner} runner, {workers} workers",
                numbered_epochs(partial(_batches, workload, folder / name, runner, workers), workers),
            )


@cache
def _dataset(folder: Path) -> Dataset:
    """Opened in each process, since a Dataset that no pipeline has used cannot be handed to a worker."""
    return Dataset.from_path("records", str(folder))


def _batches(workload: Workload, folder: Path, runner: str, workers: int, epoch: int) -> Iterator[Batch]:
    fetched = rows_per_read(workload)
    source = StaticMixtureWorkSource(
        [_dataset(folder)], {"records": 1.0}, chunk_size=fetched, seed=epoch, shuffle_within_shard=True
    )
    pipeline = (
        Pipeline(source)
        .fetch(max_batch=fetched)
        .batch(workload.batch_size)
        .options(runner=runner, canonical_replicas=max(workers, 1))
    )
    for batch in pipeline:
        yield collate(workload, (record.payload for record in batch.records))
