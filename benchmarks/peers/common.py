"""What the peers share. Each stores a sample as one run of raw bytes, which is the fastest for them all."""

import io
import itertools
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from benchmarks.workloads import Workload

Batch = dict[str, torch.Tensor]
Epoch = Callable[[], Iterable[Batch]]
# A description of the settings, and a function that starts an epoch with them.
Trials = Iterator[tuple[str, Epoch]]

WORKERS = sorted({0, 2, min(os.cpu_count() or 2, 16)})
_DTYPES = {"float16": torch.float16, "int64": torch.int64, "bool": torch.bool}


def records(workload: Workload, count: int) -> Iterator[bytes]:
    for sample in workload.samples(count):
        yield b"".join(np.asarray(sample[name], workload.record[name].base).data for name in workload.fields)


def collate(workload: Workload, rows: Iterable[Any]) -> Batch:
    """Copy each record once. The fields are views, so the peers are spared making them contiguous."""
    width = workload.record.itemsize
    size = workload.batch_size * width
    if get_worker_info():
        # As in torch's own collation: filling shared memory saves a second copy on leaving the worker.
        data = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
    else:
        data = torch.from_numpy(np.empty(size, np.uint8))
    target, end = data.numpy().data, 0
    for row in rows:
        target[end : end + width] = row
        end += width
    batch = {}
    fields = [workload.record[name] for name in workload.fields]
    columns = data[:end].view(-1, width).split([field.itemsize for field in fields], dim=1)
    for name, field, column in zip(workload.fields, fields, columns, strict=True):
        batch[name] = column.view(_DTYPES[field.base.name]).view(-1, *field.shape)
    return batch


def torch_epoch(dataset: Any, workers: int, **options: Any) -> Epoch:
    return DataLoader(dataset, num_workers=workers, persistent_workers=workers > 0, **options).__iter__


def write_tars(workload: Workload, count: int, folder: Path) -> None:
    remaining = records(workload, count)
    per_shard = workload.samples_per_shard(count)
    for first in range(0, count, per_shard):
        with tarfile.open(folder / f"shard-{first // per_shard:04}.tar", "w") as tar:
            for index, record in enumerate(itertools.islice(remaining, per_shard), first):
                member = tarfile.TarInfo(f"{index:09}.bin")
                member.size = len(record)
                tar.addfile(member, io.BytesIO(record))
