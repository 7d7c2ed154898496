"""The least that a loader of tensors must do: one system call a sample, straight into a batch's rows."""

import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

import wdsgen
from benchmarks.buffers import lend
from benchmarks.rows import require
from benchmarks.run import CORES
from benchmarks.timing import Round, repeating
from benchmarks.workloads import Workload, number_in

Place = tuple[int, int]  # A file's descriptor, and where a sample's first tensor starts in it.
Layout = tuple[tuple[int, str], ...]  # Each tensor's distance from that, and its field.


@contextmanager
def bare_preadv(folder: Path, workload: Workload) -> Iterator[dict[str, Round]]:
    """For one thread and for one a core. It reads the batches of a Loader's first epoch, and no checksum."""
    stages = (wdsgen.bucket_batch(workload.batch_size), wdsgen.decode(fields=["latents"]))
    with wdsgen.Loader(folder, *stages, threads=0) as loader:
        order = [(batch["__key__"], number_in(batch["latents"][-1])) for batch in loader]
    with ExitStack() as stack:
        places, layout = _locate(wdsgen.Dataset(folder).urls, workload, stack)
        batches = [[places[key] for key in keys] for keys, _ in order]
        readers = [_Reader(workload, layout) for _ in range(CORES)]
        for reader in readers:
            reader.read(iter(batches[:1]))
            wanted = workload.sample(order[0][1])
            same = all(np.array_equal(rows[-1], wanted[name]) for name, rows in reader.batch.items())
            require(same, "preadv read another sample than the Loader.")
        pool = stack.enter_context(ThreadPoolExecutor(CORES))

        def epoch(threads: int) -> int:
            remaining = iter(batches)
            return sum(pool.map(lambda reader: reader.read(remaining), readers[:threads]))

        yield {f"{n} thread{'s' * (n > 1)}": repeating(partial(epoch, n)) for n in sorted({1, CORES})}


class _Reader:
    """One thread's batch, which it fills again and again."""

    def __init__(self, workload: Workload, layout: Layout) -> None:
        self.batch = {name: _aligned_rows(workload.batch_size, workload.record[name]) for _, name in layout}
        # What lies between two tensors is headers, which go to a buffer that nobody reads.
        gaps = [
            [bytearray(following - start - workload.record[name].itemsize)]
            for (start, name), (following, _) in pairwise(layout)
        ]
        self._rows = [
            [
                buffer
                for (_, name), gap in zip(layout, [*gaps, []], strict=True)
                for buffer in (self.batch[name][row].data.cast("B"), *gap)
            ]
            for row in range(workload.batch_size)
        ]
        self._size = sum(map(len, self._rows[0]))

    def read(self, batches: Iterator[list[Place]]) -> int:
        """Gives the number of samples, by the bytes that came."""
        received = 0
        for batch in batches:
            for buffers, (descriptor, offset) in zip(self._rows, batch, strict=True):
                received += os.preadv(descriptor, buffers, offset)
        return received // self._size


def _aligned_rows(count: int, row: np.dtype) -> np.ndarray:
    return lend(count * row.itemsize).view(row.base).reshape(count, *row.shape)


def _locate(urls: list[str], workload: Workload, stack: ExitStack) -> tuple[dict[str, Place], Layout]:
    places, layouts = {}, set()
    for url in urls:
        file, tensors = stack.enter_context(open(url, "rb")), {}  # noqa: SIM115
        with tarfile.open(fileobj=file) as tar:
            for member in tar:
                key, name, *suffix = member.name.split(".")
                if suffix == ["npy"]:
                    start = member.offset_data + member.size - workload.record[name].itemsize
                    tensors.setdefault(key, []).append((start, name))
        for key, found in tensors.items():
            places[key] = (file.fileno(), found[0][0])
            layouts.add(tuple((start - found[0][0], name) for start, name in found))
    require(len(layouts) == 1, "The samples are not all laid out alike.")
    return places, layouts.pop()
