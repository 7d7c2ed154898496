"""One rank of 256 on an index of ten million samples, and of one million.

Only light modules are imported at the top, since a fresh process imports this one and times the rest.
"""

import io
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import wdsgen
from tools.benchmark.processes import in_fresh_process
from tools.benchmark.rows import Row, require
from tools.benchmark.run import Run

MOST_SECONDS = 3
MOST_MEGABYTES = 500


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
                (batch["latents"] == batch["cls"].view(-1, 1, 1, 1)).all(), "A sample has the wrong latents."
            )


class Start(NamedTuple):
    imports: float
    seconds: float
    keys: list[str]
    index_files: int


def measure(run: Run) -> Iterator[Row]:
    per_shard, largest = run.size(1000, 62), run.size(10_000, 100)
    for shards in (largest // 10, largest):
        make = partial(in_fresh_process, _generate, shards, per_shard)
        folder = run.kept(f"scale-{shards}x{per_shard}", make)
        title = f"{shards * per_shard:,} samples"
        job = Job(folder, per_shard, run.size(256, 2), run.size(32, 4), aspect=False)
        yield from _starts(f"{title}, latent buckets", job, has_target=shards == largest)
        if shards == largest:
            yield from _starts(f"{title}, aspect buckets", job._replace(aspect=True), has_target=True)
        (touched, index_files), usage = in_fresh_process(_whole_epoch, job)
        figures = {"shards read": touched, "index files read": index_files}
        # Half of the usual limit of a process.
        yield Row(f"{title}, most files open in a whole epoch", figures, "", usage.open_files, "", most=512)


def _starts(title: str, job: Job, has_target: bool) -> Iterator[Row]:
    with job.loader() as loader:
        loader.seek(1, len(loader) * 9 // 10)
        batches = iter(loader)
        next(batches)
        state, following = loader.state_dict(), next(batches)["__key__"]
    first, first_usage = in_fresh_process(_start, job, None)
    resumed, resumed_usage = in_fresh_process(_start, job, state)
    require(resumed.keys == following, "The resumed loader gave another batch than the one that went on.")

    figures = {"first batch": first.seconds, "resume": resumed.seconds}
    worst, most = max(figures.values()), MOST_SECONDS if has_target else None
    figures["importing torch and webdataset, not counted"] = first.imports
    yield Row(f"{title}, time to a batch", figures, "s", worst, " s", most=most)
    figures = {"first batch": first_usage.total, "resume": resumed_usage.total}
    most = MOST_MEGABYTES if has_target else None
    yield Row(f"{title}, peak memory with torch", figures, "MB", max(figures.values()), " MB", most=most)
    if has_target and not job.aspect:
        figures = {"first batch": first.index_files, "resume": resumed.index_files}
        yield Row(f"{title}, index files read", figures, "", max(figures.values()), "", most=10)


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

    imported, opened = time.perf_counter(), _opened(job.folder)
    with job.loader() as loader:
        if state:
            loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds = time.perf_counter() - imported
    job.check(batch)
    return Start(imported - start, seconds, batch["__key__"], sum(".wdsgen" in path for path in opened))


def _whole_epoch(job: Job) -> tuple[int, int]:
    opened, shards = _opened(job.folder), set()
    with job.loader() as loader:
        for step, batch in enumerate(loader):
            shards.update(int(key) // job.per_shard for key in batch["__key__"])
            if step % 16 == 0:
                job.check(batch)
    return len(shards), sum(".wdsgen" in path for path in opened)


def _generate(shards: int, per_shard: int, folder: Path) -> None:
    """Every shard is a hard link to one real tar, so each checksum in the index is true."""
    from dataclasses import replace

    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from PIL import Image

    from wdsgen.format.manifest import read_manifest, write_manifest
    from wdsgen.storage.location import Location
    from wdsgen.write.destination import shard_name
    from wdsgen.write.index_writer import IndexWriter

    sizes = wdsgen.aspect_buckets()
    with wdsgen.Writer(folder) as writer:
        for place in range(per_shard):
            width, height = (side // 8 for side in sizes[place * len(sizes) // per_shard])
            Image.new("RGB", (width, height), "teal").save(file := io.BytesIO(), "JPEG")
            latents = np.full((4, height, width), place, np.float16)
            writer.write({"latents.npy": latents, "jpg": file.getvalue(), "cls": place})
        writer._finish_shard()
        [shard], [table] = writer._index.shards, writer._index.tables()

    root = Location(folder)
    index, table = IndexWriter(root, "train"), table.drop_columns("shard")
    positions = np.random.default_rng(0).permutation(shards * per_shard).reshape(shards, -1)
    for number in range(shards):
        name = shard_name("train", number)
        if number:
            os.link(folder / shard.name, folder / name)
        keys = pc.utf8_lpad(pa.array(np.arange(per_shard) + number * per_shard).cast(pa.string()), 9, "0")
        own = {"key": keys, "origin": keys, "position": pa.array(positions[number])}
        index.add(
            replace(shard, name=name), pa.table({name: table[name] for name in table.column_names} | own)
        )
    manifest = read_manifest(root)
    manifest.splits["train"] = index.finish(manifest.splits["train"].fields, None)
    write_manifest(root, manifest)
