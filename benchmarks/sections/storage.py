"""Reading from S3, on a MinIO server on loopback.

MinIO shares the cores with the loader, so these rates are bound by the processor and not by a network. A
proxy adds the latency and counts the bytes, including those of the index. Both rates of a latency row go
through it. The times to a first batch include making the loader. The sets that 4 ranks read are made by the
converter, and each rank's samples must equal those that it gets from the disk. Small samples need a request
for each of a batch's lanes, and a larger `memory` makes those requests longer and fewer.
"""

import gc
import shutil
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
from webdataset.tariterators import group_by_keys, tar_file_expander

import wdsgen
from benchmarks import contenders, layouts
from benchmarks.rows import RATE, Row, pair, require
from benchmarks.run import Run
from benchmarks.sets import latent_set, size_of
from benchmarks.timing import Round, medians, percent, race, ratio, read_epoch, reading, repeating
from benchmarks.workloads import LARGE, SMALL, Workload
from tests.servers import Proxy, Store, s3_server

LATENCY = 0.03
RANKS = 4


def measure(run: Run) -> Iterator[Row]:
    if not shutil.which("minio"):
        raise FileNotFoundError(
            "minio is not on the PATH. Install it, for one as conda-forge's minio-server."
        )
    with s3_server("minio") as store, Proxy(store) as proxy:
        for workload in run.chosen({one.name: one for one in (LARGE, SMALL)}).values():
            url = _upload(run, store, latent_set(run, workload))
            yield from _rates(run, store, url, workload)
            yield _latency(run, proxy, url, workload)
            yield _resume(run, store, url, workload)
            yield _cache(run, proxy, url, workload)
        for title, write, count, batching in (
            ("8 latent buckets", layouts.write_latent_buckets, run.size(7200, 288), wdsgen.bucket_batch(8)),
            (
                "aspect buckets",
                layouts.write_mixed_ratios,
                run.size(6000, 64),
                wdsgen.bucket_batch(run.size(8, 1), aspect=wdsgen.aspect_buckets()),
            ),
        ):
            folder = run.kept(f"{title.replace(' ', '-')}-{count}", partial(_converted, run, write, count))
            yield _shares(proxy, title, folder, _upload(run, store, folder), batching)


def _upload(run: Run, store: Store, folder: Path) -> str:
    url = f"{store.url}/{folder.name}"
    store.filesystem().put(str(folder), url, recursive=True)
    run.settle()
    return url


def _converted(run: Run, write: Any, count: int, folder: Path) -> None:
    with run.temporary() as scratch:
        write(scratch / "source", count)
        wdsgen.convert(scratch / "source", folder, shard_size="32MB")


def _rates(run: Run, store: Store, url: str, workload: Workload) -> Iterator[Row]:
    urls, count = wdsgen.Dataset(url, storage_options=store.options).urls, workload.count(run.quick)
    gc.collect()  # or each forked worker would try to close the sessions that we are done with
    with _loader(url, workload, store) as loader:
        field = {
            "webdataset": contenders.webdataset_on_latents(
                urls, workload, count, partial(_read_with_s3fs, store.options)
            ),
            "wdsgen": reading(loader.__iter__, count, workload.check),
        }
        if workload is LARGE:
            field["s3fs"] = _downloads(store, urls, count)
        rates = race(field, run.long_effort, close=("wdsgen", "s3fs"))
    if workload is LARGE:
        work, figures = f"{workload.title}, against a bare download", pair(rates, "s3fs")
        yield Row(work, figures, RATE, percent(*figures.values()), "%", least=85)
    work, figures = f"{workload.title}, against webdataset over s3fs", pair(rates, "webdataset")
    yield Row(work, figures, RATE, ratio(*figures.values()), least=1 if workload is LARGE else 5)


def _downloads(store: Store, urls: list[str], count: int) -> dict[str, Round]:
    files = store.filesystem()
    sizes = files.sizes(urls)

    def download(piece: int) -> int:
        ranges = [
            (url, start, min(start + piece, size))
            for url, size in zip(urls, sizes, strict=True)
            for start in range(0, size, piece)
        ]
        received = 0
        # In turns, and dropped at once, since holding on to gigabytes would slow it.
        for first in range(0, len(ranges), 32):
            paths, starts, ends = map(list, zip(*ranges[first : first + 32], strict=True))
            received += sum(map(len, files.cat_ranges(paths, starts, ends, batch_size=8, on_error="raise")))
        require(received == sum(sizes), "s3fs did not download every byte.")
        return count

    pieces = {"4 MB ranges": 4 << 20, "16 MB ranges": 16 << 20, "whole shards": max(sizes)}
    return {name: repeating(partial(download, piece)) for name, piece in pieces.items()}


def _read_with_s3fs(options: dict[str, Any], shards: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    files = fsspec.filesystem("s3", **options)  # here, so that each worker has its own
    streams = (
        {"url": shard["url"], "stream": files.open(shard["url"], block_size=16 << 20)} for shard in shards
    )
    return group_by_keys(tar_file_expander(streams))


def _latency(run: Run, proxy: Proxy, url: str, workload: Workload) -> Row:
    """Both go through the proxy, so that its own cost is in neither's favour."""

    def rate(latency: float, seconds: float) -> float:
        proxy.latency = latency
        return epochs(seconds)

    with _loader(url, workload, proxy) as loader:
        epochs = reading(loader.__iter__, workload.count(run.quick), workload.check)
        rates = race({"with": partial(rate, LATENCY), "without": partial(rate, 0)}, run.long_effort)
    proxy.latency = 0
    work = f"{workload.title}, {1000 * LATENCY:.0f} ms added to each request"
    return Row(work, rates, RATE, percent(rates["with"], rates["without"]), "%", least=70)


def _loader(url: str, workload: Workload, source: Store | Proxy, **options: Any) -> Any:
    return wdsgen.Loader(url, *contenders.plain_stages(workload), storage_options=source.options, **options)


def _resume(run: Run, store: Store, url: str, workload: Workload) -> Row:
    def first_batch(state: dict[str, Any] | None, keys: list[str]) -> float:
        start = time.perf_counter()
        with _loader(url, workload, store) as loader:
            if state:
                loader.load_state_dict(state)
            batch = next(iter(loader))
            seconds = time.perf_counter() - start
        workload.check(batch)
        require(
            batch["__key__"] == keys, "A loader began with another batch than an unbroken epoch has there."
        )
        time.sleep(0.1)  # for the server to be rid of the requests that were given up
        return 1000 * seconds

    with _loader(url, workload, store) as loader:
        step = len(loader) * 9 // 10
        epoch = [(batch["__key__"], loader.state_dict()) for batch in loader]
    starts = {
        "resumed": partial(first_batch, epoch[step - 1][1], epoch[step][0]),
        "fresh": partial(first_batch, None, epoch[0][0]),
    }
    times = medians(starts, run.effort.rounds)
    work = f"{workload.title}, first batch on resuming at 90%"
    return Row(work, times, "ms", ratio(times["resumed"], times["fresh"]), most=2)


def _cache(run: Run, proxy: Proxy, url: str, workload: Workload) -> Row:
    """Each epoch has a new loader, so that nothing is left in memory from the first."""
    count, figures = workload.count(run.quick), {}
    with run.temporary(needs=1.5 * count * workload.record.itemsize) as cache:
        for epoch, name in enumerate(("first epoch", "second")):
            proxy.requests.clear()
            with _loader(url, workload, proxy, cache_dir=cache) as loader:
                loader.set_epoch(epoch)
                read_epoch(loader, count, workload.check)
            figures[name] = sum(size for path, size in proxy.bytes_by_path.items() if path.endswith(".tar"))
    work = f"{workload.title}, shard bytes fetched with a cache"
    return Row(work, figures, "bytes", figures["second"], " bytes", most=0)


def _shares(proxy: Proxy, title: str, folder: Path, url: str, batching: Any) -> Row:
    def digests(source: Any, **options: Any) -> list[int]:
        with wdsgen.Loader(source, batching, world_size=RANKS, **options) as loader:
            return [
                hash(bytes(sample.get("jpg") or sample["latents.npy"]))
                for batch in loader
                for sample in batch
            ]

    proxy.requests.clear()
    for rank in range(RANKS):
        same = digests(url, rank=rank, storage_options=proxy.options) == digests(folder, rank=rank)
        require(same, f"Rank {rank} got other samples from the server than from the disk.")
    figures = {"fetched": proxy.bytes_sent / 1e6, "the set": size_of(folder) / 1e6}
    work = f"Bytes that {RANKS} ranks fetch in an epoch, {title}"
    return Row(work, figures, "MB", figures["fetched"] / figures["the set"], most=1.25)
