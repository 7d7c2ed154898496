"""webshart: tars with JSON indices, read by a Rust core. It does not collate, and shuffles only by bucket."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import webshart

from benchmarks.peers.common import WORKERS, Batch, Trials, collate, torch_epoch, write_tars
from benchmarks.workloads import Workload

Places = list[list[int]]  # The shard and the file in it, for each sample of a batch.


class _Sampler:
    def __init__(self, folder: Path, batch_size: int) -> None:
        dataset = webshart.discover_dataset(str(folder))
        sizes = [dataset.get_shard_file_count(shard) for shard in range(dataset.num_shards)]
        self.places = np.array([(shard, file) for shard, size in enumerate(sizes) for file in range(size)])
        self.batch_size = batch_size
        self.random = np.random.default_rng(0)

    def __iter__(self) -> Iterator[Places]:
        places = self.places[self.random.permutation(len(self.places))]
        for start in range(0, len(places), self.batch_size):
            yield places[start : start + self.batch_size].tolist()


class _Batches:
    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.folder = folder

    @cached_property
    def readers(self) -> list[Any]:
        # Opened on first use, since a reader cannot be handed to a worker process.
        dataset = webshart.discover_dataset(str(self.folder))
        return [dataset.open_shard(shard).read_file for shard in range(dataset.num_shards)]

    def __getitem__(self, places: Places) -> Batch:
        readers = self.readers
        return collate(self.workload, (readers[shard](file) for shard, file in places))


def write(workload: Workload, count: int, folder: Path) -> None:
    write_tars(workload, count, folder)
    webshart.MetadataExtractor().extract_metadata(str(folder), str(folder))


def trials(workload: Workload, folder: Path) -> Trials:
    sampler = _Sampler(folder, workload.batch_size)
    for workers in WORKERS:
        epoch = torch_epoch(_Batches(workload, folder), workers, sampler=sampler, batch_size=None)
        yield f"raw bytes, hand-written sampler, {workers} workers", epoch
