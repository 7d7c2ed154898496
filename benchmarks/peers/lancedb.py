"""LanceDB: a table in Lance's columnar format, from which a Rust core takes rows."""

import itertools
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import lancedb
import numpy as np
import pyarrow as pa
import torch
from lancedb.permutation import Permutation, Transforms
from lancedb.streaming import StreamingDataset
from torch.utils.data import get_worker_info

from benchmarks.peers.common import (
    WORKERS,
    Batch,
    Trials,
    as_batch,
    collate,
    numbered_epochs,
    records,
    rows_per_read,
)
from benchmarks.workloads import Workload


def write(workload: Workload, count: int, folder: Path) -> None:
    kind = pa.large_binary()  # which is read with less work than bytes or lists of a fixed size
    schema = pa.schema([pa.field("record", kind, False, {"lance-encoding:compression": "none"})])
    remaining = records(workload, count)
    batches = (
        pa.record_batch([pa.array(itertools.islice(remaining, workload.batch_size), kind)], schema)
        for _ in range(0, count, workload.batch_size)
    )
    lancedb.connect(folder).create_table("records", pa.RecordBatchReader.from_batches(schema, batches))


def trials(workload: Workload, folder: Path) -> Trials:
    clump = workload.batch_size // 8
    readers = {
        "StreamingDataset": partial(_streamed, clump=None),
        f"StreamingDataset, clumps of {clump}": partial(_streamed, clump=clump),
        "Permutation, hand-written sampler": _taken,
    }
    for workers in WORKERS:
        for settings, reader in readers.items():
            epoch = numbered_epochs(partial(_batches, workload, folder, reader), workers)
            yield f"raw bytes, {settings}, {workers} workers", epoch


@cache
def _table(folder: Path) -> Any:
    return lancedb.connect(folder).open_table("records")


def _batches(workload: Workload, folder: Path, reader: Any, epoch: int) -> Iterator[Batch]:
    """A batch's records come in one buffer, so they are copied only to leave a worker."""
    for block in reader(workload, _table(folder), epoch):
        yield collate(workload, block) if get_worker_info() else as_batch(workload, torch.from_numpy(block))


def _streamed(workload: Workload, table: Any, epoch: int, clump: int | None) -> Iterator[np.ndarray]:
    worker = get_worker_info()
    rows = StreamingDataset(
        table,
        num_splits=worker.num_workers if worker else 1,  # one each, so that no reads are interleaved
        epoch=epoch,
        read_batch_size=rows_per_read(workload),
        shuffle_clump_size=clump,
        # A transform must give an item for each row, so each row stands for its whole batch.
        transform=lambda read: [block for block in _blocks(workload, read) for _ in range(len(block))],
    )
    return itertools.islice(rows, 0, None, workload.batch_size)


def _taken(workload: Workload, table: Any, epoch: int) -> Iterator[np.ndarray]:
    """The layer below StreamingDataset, which cannot resume but does nothing in Python for each row."""
    rows = Permutation.identity(table).with_transform(Transforms.arrow2arrow)
    order, size = np.random.default_rng(epoch).permutation(rows.num_rows), rows_per_read(workload)
    if worker := get_worker_info():
        order = np.array_split(order, worker.num_workers)[worker.id]
    for start in range(0, len(order), size):
        yield from _blocks(workload, rows.take_offsets(order[start : start + size].tolist()))


def _blocks(workload: Workload, read: pa.RecordBatch) -> list[np.ndarray]:
    """A view of the records of each batch, as [B,bytes]."""
    column, width, size = read.column(0), workload.record.itemsize, workload.batch_size
    _, offsets, values = column.buffers()
    first = np.frombuffer(offsets, np.int64)[column.offset]
    data = np.frombuffer(values, np.uint8, len(column) * width, first).reshape(-1, width)
    return [data[start : start + size] for start in range(0, len(data), size)]
