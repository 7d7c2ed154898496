"""Mosaic Streaming: MDS shards."""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.peers.common import WORKERS, Batch, Trials, collate, records, torch_epoch
from benchmarks.workloads import Workload

# Its ready-made image datasets, unused here, import torchvision, which must match the build of torch.
sys.modules["streaming.vision"] = ModuleType("streaming.vision")

from streaming import LocalDataset, MDSWriter, StreamingDataset  # noqa: E402


def write(workload: Workload, count: int, folder: Path) -> None:
    size_limit = workload.samples_per_shard(count) * workload.record.itemsize
    with MDSWriter(out=str(folder), columns={"record": "bytes"}, size_limit=size_limit) as writer:
        for record in records(workload, count):
            writer.write({"record": record})


def _collate(workload: Workload, samples: list[dict[str, Any]]) -> Batch:
    return collate(workload, (sample["record"] for sample in samples))


def trials(workload: Workload, folder: Path) -> Trials:
    options = {"batch_size": workload.batch_size, "collate_fn": partial(_collate, workload)}
    for workers in WORKERS:
        # The shards are local, so a limit on running ahead would only make its threads wait.
        dataset = StreamingDataset(
            local=str(folder), shuffle=True, batch_size=workload.batch_size, predownload=2**31
        )
        yield (
            f"raw bytes, StreamingDataset, unlimited predownload, {workers} workers",
            torch_epoch(dataset, workers, **options),
        )
        epoch = torch_epoch(LocalDataset(str(folder)), workers, shuffle=True, **options)
        yield f"raw bytes, LocalDataset, {workers} workers", epoch
