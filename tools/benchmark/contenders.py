"""wdsgen, stock webdataset and a raw read, on the same tars."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from tools.benchmark.run import CORES, Run
from tools.benchmark.timing import best_seconds, samples_per_second
from tools.benchmark.workloads import MIN_SHARDS, Workload

Check = Callable[[Any], None]

WORKERS = sorted({0, 2, min(CORES, MIN_SHARDS)} - {1})


class Best(NamedTuple):
    rate: float
    settings: str


def best(trials: dict[str, float]) -> Best:
    return Best(*max((rate, settings) for settings, rate in trials.items()))


def loader_rate(run: Run, url: Any, stages: Sequence[Any], count: int, check: Check, **options: Any) -> float:
    with wdsgen.Loader(url, *stages, **options) as loader:
        warm_up = 0 if "processes" in options else run.warm_up  # told what to use, it starts with that
        return samples_per_second(loader.__iter__, count, check, run.effort, warm_up)


def plain_stages(workload: Workload) -> list[Any]:
    return [wdsgen.bucket_batch(workload.batch_size), wdsgen.decode()]


def wdsgen_rate(run: Run, url: Any, workload: Workload, **options: Any) -> float:
    return loader_rate(run, url, plain_stages(workload), workload.count(run.quick), workload.check, **options)


def webdataset_loader(
    urls: list[str], batch_size: int, decoding: Sequence[Any], workers: int, reading: Any = None
) -> DataLoader:
    """Batches are made in the workers, which persist. A small shuffle buffer is the quickest."""
    pipeline = wds.DataPipeline(
        wds.SimpleShardList(urls),
        wds.split_by_worker,
        wds.shuffle(len(urls)),
        reading or wds.tarfile_to_samples(),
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


def best_of_workers(run: Run, make: Callable[[int], DataLoader], count: int, check: Check) -> Best:
    return best(
        {f"{n} workers": samples_per_second(make(n).__iter__, count, check, run.effort) for n in WORKERS}
    )


def webdataset_rate(run: Run, urls: list[str], workload: Workload, reading: Any = None) -> Best:
    make = partial(webdataset_loader, urls, workload.batch_size, latent_decoding(workload), reading=reading)
    return best_of_workers(run, make, workload.count(run.quick), workload.check)


def raw_rate(run: Run, paths: list[str], count: int, threads: int) -> float:
    """Every byte of the files, in order, into a buffer that stays in the processor's cache."""
    with ThreadPoolExecutor(threads) as pool:
        return count / min(
            best_seconds(
                lambda piece=piece: list(pool.map(partial(read_file, piece=piece), paths)), run.effort
            )
            for piece in (1 << 18, 1 << 20)
        )


def read_file(path: str, piece: int = 1 << 20) -> None:
    buffer, size = bytearray(piece), 0
    with open(path, "rb", buffering=0) as file:
        while read := file.readinto(buffer):
            size += read
    if size != Path(path).stat().st_size:
        raise AssertionError(f"{path} was not read to its end.")


def epochs(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader
