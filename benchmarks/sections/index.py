"""What reading costs where the index is larger than its cache: bytes of it, and the size of requests."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

import wdsgen
from benchmarks import linked_sets
from benchmarks.processes import in_fresh_process
from benchmarks.rows import Row
from benchmarks.run import Run
from benchmarks.sections.scale import Job
from tests.servers import Proxy, http_server


def measure(run: Run) -> Iterator[Row]:
    per_shard, shards = run.size(25_000, 124), run.size(160, 10)
    write = partial(linked_sets.write_buckets, has_pictures=False)
    folder = run.kept(f"index-{shards}x{per_shard}", partial(in_fresh_process, write, shards, per_shard))
    title, job = f"{shards * per_shard:,} samples", Job(folder, per_shard, 1, run.size(32, 4), aspect=False)
    for order, shuffle, most in (("the default order", True, 500), ('`shuffle="full"`', "full", 5000)):
        figures = _bytes_read(job, shuffle, run.size(10_000, 100))
        work = f"{title}, bytes read for each sample in {order}"
        yield Row(work, figures, "bytes", figures["of the index"], " bytes", most=most)

    for span, steps in (("a run's start", run.size(10_000, 100)), ("a whole epoch", None)):
        figures = _mean_requests(job, steps)
        yield Row(f"{title}, mean HTTP request in {span}", figures, "KB", figures["all"], " KB", least=500)


def _loader(job: Job, source: Path | str, **options: Any) -> Any:
    return wdsgen.Loader(source, wdsgen.bucket_batch(job.batch_size), wdsgen.decode(), **options)


def _read(job: Job, loader: Any, steps: int | None) -> int:
    samples = 0
    for step, batch in enumerate(islice(loader, steps)):
        samples += len(batch["cls"])
        if step % 64 == 0:
            job.check(batch)
    return samples


def _mean_requests(job: Job, steps: int | None) -> dict[str, float]:
    with http_server(job.folder) as store, Proxy(store) as proxy:
        with _loader(job, proxy.url) as loader:
            _read(job, loader, steps)
        sizes = [request.sent for request in proxy.requests if request.method == "GET"]
        of_tars = [request.sent for request in proxy.requests if request.path.endswith(".tar")]
    return {"all": sum(sizes) / len(sizes) / 1e3, "for tars": sum(of_tars) / len(of_tars) / 1e3}


def _bytes_read(job: Job, shuffle: bool | str, steps: int) -> dict[str, float]:
    """Tars are read with `preadv`, so whatever else the process reads is counted as index."""
    preadv, of_tars = os.preadv, 0

    def counting(*arguments: Any) -> int:
        nonlocal of_tars
        of_tars += (size := preadv(*arguments))
        return size

    with _loader(job, job.folder, shuffle=shuffle, threads=0) as loader:
        _read(job, loader, 1)  # for the imports, which are read too
    before, os.preadv = psutil.Process().io_counters().read_chars, counting
    try:
        with _loader(job, job.folder, shuffle=shuffle, threads=0) as loader:
            samples = _read(job, loader, steps)
    finally:
        os.preadv = preadv
    total = psutil.Process().io_counters().read_chars - before
    return {"of the index": (total - of_tars) / samples, "of tars": of_tars / samples}
