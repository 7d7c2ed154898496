"""What the peers share. Each stores a sample as one run of raw bytes, which is the fastest for them all."""

import io
import itertools
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.buffers import lend
from benchmarks.workloads import Workload

Batch = dict[str, torch.Tensor]
Epoch = Callable[[], Iterable[Batch]]
# A description of the settings, and a function that starts an epoch with them.
Trials = Iterator[tuple[str, Epoch]]

WORKERS = sorted({0, 2, min(os.cpu_count() or 2, 16)})
# A worker fills these in turn. It runs two batches ahead, or four once another has finished, and the
# consumer holds at most two.
_SHARED_BUFFERS = 6
_DTYPES = {"float16": torch.float16, "int64": torch.int64, "bool": torch.bool}


def records(workload: Workload, count: int) -> Iterator[bytes]:
    for sample in workload.samples(count):
        yield b"".join(np.asarray(sample[name], workload.record[name].base).data for name in workload.fields)


def collate(workload: Workload, rows: Iterable[Any]) -> Batch:
    """Copy each record once, into memory that starts a page and is used again."""
    width = workload.record.itemsize
    size = workload.batch_size * width
    # As in torch's own collation, filling shared memory saves a second copy on leaving a worker.
    data = next(_shared_buffers(size)) if get_worker_info() else torch.from_numpy(lend(size))
    target, end = data.numpy().data, 0
    for row in rows:
        target[end : end + width] = row
        end += width
    return as_batch(workload, data[:end])


@cache
def _shared_buffers(size: int) -> Iterator[torch.Tensor]:
    storages = (torch.UntypedStorage._new_shared(size) for _ in range(_SHARED_BUFFERS))
    return itertools.cycle(torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages)


def as_batch(workload: Workload, data: torch.Tensor) -> Batch:
    """The fields of consecutive records. They are views, so the peers are spared making them contiguous."""
    batch = {}
    fields = [workload.record[name] for name in workload.fields]
    columns = data.view(-1, workload.record.itemsize).split([field.itemsize for field in fields], dim=1)
    for name, field, column in zip(workload.fields, fields, columns, strict=True):
        batch[name] = column.view(_DTYPES[field.base.name]).view(-1, *field.shape)
    return batch


def rows_per_read(workload: Workload) -> int:
    """Whole batches of at least 8 MiB. Smaller reads pay more for each call, and larger ones for memory."""
    return workload.batch_size * -(-(2**23) // (workload.batch_size * workload.record.itemsize))


def torch_epoch(dataset: Any, workers: int, **options: Any) -> Epoch:
    return DataLoader(dataset, num_workers=workers, persistent_workers=workers > 0, **options).__iter__


class _Epochs(IterableDataset):
    def __init__(self, batches: Callable[[int], Iterator[Batch]]) -> None:
        self.batches = batches
        self.number = -1

    def __iter__(self) -> Iterator[Batch]:
        self.number += 1
        return self.batches(self.number)


def numbered_epochs(batches: Callable[[int], Iterator[Batch]], workers: int) -> Epoch:
    """For a peer that is built anew for each epoch's number, and shares the work among workers by itself."""
    epochs = _Epochs(batches)
    # These peers run native threads, which do not survive a fork.
    context = {"multiprocessing_context": "spawn"}
    epoch = torch_epoch(epochs, workers, batch_size=None, **context) if workers else epochs.__iter__
    for _ in epoch():  # so that the pilot does not count the seconds of imports against the setting
        pass
    return epoch


def write_tars(workload: Workload, count: int, folder: Path) -> None:
    remaining = records(workload, count)
    per_shard = workload.samples_per_shard(count)
    for first in range(0, count, per_shard):
        with tarfile.open(folder / f"shard-{first // per_shard:04}.tar", "w") as tar:
            for index, record in enumerate(itertools.islice(remaining, per_shard), first):
                member = tarfile.TarInfo(f"{index:09}.bin")
                member.size = len(record)
                tar.addfile(member, io.BytesIO(record))
