"""One rank of 256 on an index of ten million samples, and of a billion; a set of 100,000 fragments.

The shards are hard links to one tar, so every checksum holds and the page cache is warm. Samples fall in 31
buckets. The index of ten million is one real fragment, with 1,000 samples a shard. The index of a billion is
1,000 links to a fragment of a million, in 40,000 shards, with runs of 800 equal shapes. A Loader treats the
links as different files, but a real disk would add its seeks.

Each figure is from a fresh process with a batch of 32. The time includes importing wdsgen and reading the
index. The resume is at 90% of the second epoch, and must give the same batch as a loader that ran on. The
peak memory includes the workers and whatever has been prefetched. Steady reading is four seconds after four
of warm-up, against ten links to the same fragment.

For segments, the run changes its batch size twice in one epoch, at about a third and at two thirds of it. A
fresh process resumes in the middle of the third segment, and in another row with yet another batch size.

In the set of 100,000 fragments, opening reads one manifest. The first sample, a Loader and an append's check
for repeated keys also read every list of fragments.

Only light modules are imported at the top, since a fresh process imports this one and times the rest.
"""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import wdsgen
from benchmarks.processes import in_fresh_process
from benchmarks.rows import RATE, Row, require
from benchmarks.run import Run
from benchmarks.timing import derived, medians, medians_by_figure, percent

MOST_SECONDS_TO_OPEN = 2


class Job(NamedTuple):
    folder: Path
    per_shard: int
    world_size: int
    batch_size: int
    aspect: bool

    def loader(self) -> Any:
        batching = wdsgen.bucket_batch(
            self.batch_size, aspect=wdsgen.aspect_buckets() if self.aspect else None
        )
        decoding = wdsgen.decode(fields=["image" if self.aspect else "latents", "cls"])
        return wdsgen.Loader(
            self.folder, batching, decoding, rank=self.world_size // 3, world_size=self.world_size
        )

    def check(self, batch: dict[str, Any]) -> None:
        places = [int(key) % self.per_shard for key in batch["__key__"]]
        require(batch["cls"].tolist() == places, "A sample does not have its key's class.")
        if not self.aspect:
            require(
                (batch["latents"] == batch["cls"].view(-1, 1, 1, 1) % 1000).all(),
                "A sample has the wrong latents.",
            )


class Start(NamedTuple):
    imports: float
    seconds: float
    keys: list[str]


def measure(run: Run) -> Iterator[Row]:
    yield from _ten_million(run)
    yield from _billion(run)
    yield from _many_fragments(run)


def _ten_million(run: Run) -> Iterator[Row]:
    from benchmarks import linked_sets

    per_shard, shards = run.size(1000, 62), run.size(10_000, 100)
    make = partial(in_fresh_process, linked_sets.write_buckets, shards, per_shard)
    folder, title = run.kept(f"scale-{shards}x{per_shard}", make), f"{shards * per_shard:,} samples"
    job = Job(folder, per_shard, run.size(256, 2), run.size(32, 4), aspect=False)
    yield from _starts(run, f"{title}, latent buckets", job, seconds=3, megabytes=500)
    yield from _starts(run, f"{title}, aspect buckets", job._replace(aspect=True), seconds=3, megabytes=500)
    (touched, index_files), usage = in_fresh_process(_whole_epoch, job)
    figures = {"shards read": touched, "index files read": index_files}
    # Half of the usual limit of a process.
    yield Row(f"{title}, most files open in a whole epoch", figures, "", usage.open_files, "", most=512)


def _billion(run: Run) -> Iterator[Row]:
    from benchmarks import linked_sets

    per_shard, shards, jobs = run.size(25_000, 124), run.size(40, 4), {}
    for count in (run.size(1000, 20), run.size(10, 2)):
        make = partial(in_fresh_process, linked_sets.write_bucket_fragments, count, shards, per_shard)
        folder = run.kept(f"scale-{count}x{shards}x{per_shard}", make)
        job = Job(folder, per_shard, run.size(256, 2), run.size(32, 4), aspect=False)
        jobs[f"{count * shards * per_shard:,} samples"] = job
    title = next(iter(jobs))
    yield from _starts(run, f"{title}, latent buckets", jobs[title], seconds=5, megabytes=1000)

    peaks: dict[str, float] = {}

    def steady(name: str) -> float:
        rate, usage = in_fresh_process(_steady_rate, jobs[name], run.effort.warm_up, 4 * run.effort.seconds)
        peaks[name] = max(peaks.get(name, 0), usage.total)
        return rate

    rates = medians({name: partial(steady, name) for name in jobs}, run.long_effort.rounds)
    yield Row(f"{title}, steady reading", rates, RATE, percent(*rates.values()), "%")
    yield Row(f"{title}, peak memory in steady reading", peaks, "MB", peaks[title], " MB", most=1000)
    yield from _segments(run, f"{title}, three segments", jobs[title])


def _segments(run: Run, title: str, job: Job) -> Iterator[Row]:
    state = None
    for size, share in ((job.batch_size, 3), (2 * job.batch_size, 2), (job.batch_size, 2)):
        with job._replace(batch_size=size).loader() as loader:
            if state:
                loader.load_state_dict(state)
            loader.seek(0, loader.step + (len(loader) - loader.step) // share)
            state, following = loader.state_dict(), next(iter(loader))["__key__"]
    require(bool(state) and len(state["segments"]) == 3, "The state does not have three segments.")

    def start(own: Job) -> dict[str, float]:
        found, usage = in_fresh_process(_start, own, state)
        require(
            own != job or found.keys == following, "A resume gave another batch than the run that went on."
        )
        return {"s": found.seconds, "MB": usage.total}

    starts = {
        "resume": partial(start, job),
        "with a further change": partial(start, job._replace(batch_size=3)),
    }
    found = medians_by_figure(starts, run.long_effort.rounds)
    yield Row(f"{title}, time to a batch", found["s"], "s", derived(max, *found["s"].values()), " s", most=5)
    yield Row(
        f"{title}, peak memory with torch",
        found["MB"],
        "MB",
        derived(max, *found["MB"].values()),
        " MB",
        most=1000,
    )

    def steady(state: dict[str, Any] | None) -> float:
        return float(
            in_fresh_process(_steady_rate, job, run.effort.warm_up, 4 * run.effort.seconds, state)[0]
        )

    field = {"the third segment": partial(steady, state), "the first": partial(steady, None)}
    rates = medians(field, run.effort.rounds)
    yield Row(f"{title}, steady reading", rates, RATE, percent(*rates.values()), "%", least=90)


def _steady_rate(job: Job, warm_up: float, seconds: float, state: dict[str, Any] | None = None) -> float:
    with job.loader() as loader:
        if state:
            loader.load_state_dict(state)
        batches = iter(loader.repeat())
        for duration in (warm_up, seconds):
            start, samples = time.perf_counter(), 0
            while not samples or time.perf_counter() < start + duration:
                samples += len((batch := next(batches))["cls"])
            rate = samples / (time.perf_counter() - start)
            job.check(batch)
    return rate


def _many_fragments(run: Run) -> Iterator[Row]:
    from benchmarks import linked_sets

    count = run.size(100_000, 600)
    with run.temporary(needs=count * 10_000) as parent:
        folder, title = parent / "set", f"{count:,} fragments"
        in_fresh_process(linked_sets.write_fragments, count, folder)
        run.settle()
        opening = {"wdsgen": lambda: in_fresh_process(_open, folder, count)[0]}
        figures = {name: one["wdsgen"] for name, one in medians_by_figure(opening, run.effort.rounds).items()}
        total = derived(lambda *parts: sum(parts), *figures.values())
        yield Row(f"{title}, time to a first batch", figures, "s", total, " s", most=MOST_SECONDS_TO_OPEN)

        before = _listings(folder)
        start = time.perf_counter()
        with wdsgen.Writer(folder, append=True) as writer:
            writer.write(linked_sets.fragment_sample())
        seconds = time.perf_counter() - start
        require(len(wdsgen.Dataset(folder)) == count + 1, "The appended sample is missing.")
        written = sum(size for _, _, size in _listings(folder) - before)
        figures = {"written": written / 1e6, "there before": sum(size for _, _, size in before) / 1e6}
        share = 100 * figures["written"] / figures["there before"]
        most = None if run.quick else 5
        yield Row(f"{title}, manifest bytes that an append writes", figures, "MB", share, "%", most=most)
        yield Row(f"{title}, time for an append", {"one sample": seconds}, "s")


def _listings(folder: Path) -> set[tuple[Path, int, int]]:
    """The manifests and their lists of fragments, each with its time and size."""
    paths = (folder / ".wdsgen").rglob("*.json")
    return {(path, path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


def _open(folder: Path, count: int) -> dict[str, float]:
    import webdataset  # noqa: F401

    open_dataset, stages = wdsgen.Dataset, (wdsgen.bucket_batch(32), wdsgen.decode())
    start = time.perf_counter()
    dataset = open_dataset(folder)
    require(len(dataset) == count, "The set has the wrong length.")
    opened = time.perf_counter()
    with wdsgen.Loader(dataset, *stages) as loader:
        batch = next(iter(loader))
        delivered = time.perf_counter()
    require((batch["latents"] == 1).all(), "A sample has the wrong latents.")
    return {"Dataset and len": opened - start, "then a Loader's first batch": delivered - opened}


def _starts(run: Run, title: str, job: Job, seconds: float, megabytes: float) -> Iterator[Row]:
    with job.loader() as loader:
        loader.seek(1, len(loader) * 9 // 10)
        batches = iter(loader)
        next(batches)
        state, following = loader.state_dict(), next(batches)["__key__"]

    def start(state: dict[str, Any] | None) -> dict[str, float]:
        found, usage = in_fresh_process(_start, job, state)
        require(
            not state or found.keys == following, "A resume gave another batch than the run that went on."
        )
        return {"s": found.seconds, "imports": found.imports, "MB": usage.total}

    starts = {"first batch": partial(start, None), "resume": partial(start, state)}
    found = medians_by_figure(starts, run.long_effort.rounds)
    figures = found["s"] | {"importing torch and webdataset, not counted": found["imports"]["resume"]}
    yield Row(
        f"{title}, time to a batch", figures, "s", derived(max, *found["s"].values()), " s", most=seconds
    )
    peak = derived(max, *found["MB"].values())
    yield Row(f"{title}, peak memory with torch", found["MB"], "MB", peak, " MB", most=megabytes)


def _opened(folder: Path) -> set[str]:
    """Fills with the paths that this process opens in the folder."""
    paths: set[str] = set()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(str(folder)):
            paths.add(str(arguments[0]))

    sys.addaudithook(note)
    return paths


def _start(job: Job, state: dict[str, Any] | None) -> Start:
    start = time.perf_counter()
    import torch  # noqa: F401
    import webdataset  # noqa: F401

    imported = time.perf_counter()
    with job.loader() as loader:
        if state:
            loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds = time.perf_counter() - imported
    job.check(batch)
    return Start(imported - start, seconds, batch["__key__"])


def _whole_epoch(job: Job) -> tuple[int, int]:
    opened, shards = _opened(job.folder), set()
    with job.loader() as loader:
        for step, batch in enumerate(loader):
            shards.update(int(key) // job.per_shard for key in batch["__key__"])
            if step % 16 == 0:
                job.check(batch)
    return len(shards), sum(".wdsgen" in path for path in opened)
