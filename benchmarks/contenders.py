"""wdsgen, stock webdataset and a raw read, on the same tars."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from benchmarks.buffers import lend
from benchmarks.run import CORES
from benchmarks.timing import Check, Round, reading, repeating
from benchmarks.workloads import MIN_SHARDS, Workload

WORKERS = sorted({0, 2, min(CORES, MIN_SHARDS)} - {1})


def plain_stages(workload: Workload) -> list[Any]:
    return [wdsgen.bucket_batch(workload.batch_size), wdsgen.decode()]


def webdataset_loader(
    urls: list[str], batch_size: int, decoding: Sequence[Any], workers: int, source: Any = None
) -> DataLoader:
    """Batches are made in the workers, which persist. A small shuffle buffer is the quickest."""
    pipeline = wds.DataPipeline(
        wds.SimpleShardList(urls),
        wds.split_by_worker,
        wds.shuffle(len(urls)),
        source or wds.tarfile_to_samples(),
        wds.shuffle(4 * batch_size),
        *decoding,
        wds.batched(batch_size, collation_fn=torch.utils.data.default_collate),
    )
    with warnings.catch_warnings(action="ignore"):  # of more workers than cores
        return DataLoader(pipeline, batch_size=None, num_workers=workers, persistent_workers=workers > 0)


def latent_decoding(workload: Workload) -> list[Any]:
    return [wds.decode(), wds.map(partial(_by_batch_key, workload.fields))]


def _by_batch_key(fields: Sequence[str], sample: dict[str, Any]) -> dict[str, Any]:
    return {name: sample[name if name == "cls" else f"{name}.npy"] for name in fields}


def webdataset(
    urls: list[str], batch_size: int, decoding: Sequence[Any], count: int, check: Check, source: Any = None
) -> dict[str, Round]:
    """For each number of workers."""
    loaders = {f"{n} workers": webdataset_loader(urls, batch_size, decoding, n, source) for n in WORKERS}
    return {setting: reading(loader.__iter__, count, check) for setting, loader in loaders.items()}


def webdataset_on_latents(
    urls: list[str], workload: Workload, count: int, source: Any = None
) -> dict[str, Round]:
    return webdataset(urls, workload.batch_size, latent_decoding(workload), count, workload.check, source)


def raw_read(paths: list[str], count: int) -> dict[str, Round]:
    """Every byte of the files, in order and on every core, into buffers that stay in the core's cache."""

    def epoch(piece: int) -> int:
        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(partial(read_file, piece=piece), paths))
        return count

    return {f"{piece >> 10} KiB reads": repeating(partial(epoch, piece)) for piece in (1 << 18, 1 << 20)}


def read_file(path: str, piece: int = 1 << 20) -> None:
    buffer, size = lend(piece).data, 0
    with open(path, "rb", buffering=0) as file:
        while read := file.readinto(buffer):
            size += read
    if size != Path(path).stat().st_size:
        raise AssertionError(f"{path} was not read to its end.")
