"""What reading costs where the index is larger than its cache: bytes of it, and the size of requests.

The set has small latents in 31 buckets, in linked shards as in the `scale` section. One rank reads batches of
32 with the default `memory`, and "a run's start" is the first 10,000 batches. Bytes are what the process's
read calls return in that start, including those that open the set. A proxy on loopback counts the requests.

Memory limits the size of requests: 31 buckets of 32 slots make 992 places to read from, and each holds one
range at a time. Ranges start short so that the first batches come soon. An index too large to keep adds a
small request for each run of samples.
"""

import os
from collections.abc import Iterable, Iterator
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
from tests.servers.proxy import Request


def measure(run: Run) -> Iterator[Row]:
    per_shard, shards = run.size(25_000, 124), run.size(160, 10)
    write = partial(linked_sets.write_buckets, has_pictures=False)
    folder = run.kept(f"index-{shards}x{per_shard}", partial(in_fresh_process, write, shards, per_shard))
    title, job = f"{shards * per_shard:,} samples", Job(folder, per_shard, 1, run.size(32, 4), aspect=False)
    start_steps = run.size(10_000, 100)
    for order, shuffle, most in (("the default order", True, 500), ('`shuffle="full"`', "full", 5000)):
        figures = _bytes_read(job, shuffle, start_steps)
        work = f"{title}, bytes read for each sample in {order}"
        yield Row(work, figures, "bytes", figures["of the index"], " bytes", most=most)

    for span, figures in _mean_requests(job, start_steps).items():
        yield Row(f"{title}, mean HTTP request in {span}", figures, "KB", figures["all"], " KB", least=500)


def _loader(job: Job, source: Path | str, **options: Any) -> Any:
    return wdsgen.Loader(source, wdsgen.bucket_batch(job.batch_size), wdsgen.decode(), **options)


def _read(job: Job, batches: Iterable[Any], steps: int | None) -> int:
    samples = 0
    for step, batch in enumerate(islice(batches, steps)):
        samples += len(batch["cls"])
        if step % 64 == 0:
            job.check(batch)
    return samples


def _mean_requests(job: Job, start_steps: int) -> dict[str, dict[str, float]]:
    """The mean size of the requests in the first steps of an epoch, and in all of it."""
    with http_server(job.folder) as store, Proxy(store) as proxy, _loader(job, proxy.url) as loader:
        batches = iter(loader)
        _read(job, batches, start_steps)
        in_start = len(proxy.requests)  # some are still under way, so their sizes are taken later
        _read(job, batches, None)
    return {"a run's start": _mean_kb(proxy.requests[:in_start]), "a whole epoch": _mean_kb(proxy.requests)}


def _mean_kb(requests: list[Request]) -> dict[str, float]:
    sizes = [request.sent for request in requests if request.method == "GET"]
    of_tars = [request.sent for request in requests if request.path.endswith(".tar")]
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
