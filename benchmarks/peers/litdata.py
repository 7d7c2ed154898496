"""LitData: binary chunks, memory-mapped where they are local."""

from functools import partial
from pathlib import Path

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache, TokensLoader

from benchmarks.peers.common import WORKERS, Trials, collate, records
from benchmarks.workloads import Workload


def write(workload: Workload, count: int, folder: Path) -> None:
    per_shard = workload.samples_per_shard(count)
    for name in ("bytes", "tokens"):
        (folder / name).mkdir()
        tokens = name == "tokens"
        # TokensLoader's chunk size counts tokens, which are single bytes here.
        chunk_size = per_shard * workload.record.itemsize if tokens else per_shard
        cache = Cache(
            str(folder / name), chunk_size=chunk_size, item_loader=TokensLoader() if tokens else None
        )
        for index, record in enumerate(records(workload, count)):
            cache[index] = np.frombuffer(record, np.uint8) if tokens else record
        cache.done()
        cache.merge()


def trials(workload: Workload, folder: Path) -> Trials:
    for workers in WORKERS:
        readers = {
            "raw bytes": ("bytes", {}),
            "raw bytes, batch_decode=0": ("bytes", {"batch_decode": 0}),
            "raw bytes, batch_decode=all": ("bytes", {"batch_decode": "all"}),
            "raw bytes, TokensLoader": ("tokens", {"item_loader": TokensLoader(workload.record.itemsize)}),
        }
        for settings, (name, options) in readers.items():
            loader = StreamingDataLoader(
                StreamingDataset(str(folder / name), shuffle=True, **options),
                batch_size=workload.batch_size,
                collate_fn=partial(collate, workload),
                num_workers=workers,
                persistent_workers=workers > 0,
            )
            yield f"{settings}, {workers} workers", loader.__iter__
