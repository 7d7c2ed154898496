"""One rank of 256 on an index of ten million samples, and of one million; a set of 100,000 fragments.

Only light modules are imported at the top, since a fresh process imports this one and times the rest.
"""

import io
import os
import shutil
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
    yield from _many_fragments(run)


def _many_fragments(run: Run) -> Iterator[Row]:
    count = run.size(100_000, 600)
    with run.temporary(needs=count * 10_000) as parent:
        folder, title = parent / "set", f"{count:,} fragments"
        in_fresh_process(generate_fragments, count, folder)
        run.settle()
        figures, _ = in_fresh_process(_open, folder, count)
        opening = figures["Dataset and len"]
        yield Row(f"{title}, time to open", figures, "s", opening, " s", most=MOST_SECONDS_TO_OPEN)

        before = _listings(folder)
        start = time.perf_counter()
        with wdsgen.Writer(folder, append=True) as writer:
            writer.write(fragment_sample())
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

    from wdsgen.codecs.base import StoreOptions
    from wdsgen.format.paths import private_folder
    from wdsgen.storage.location import Location
    from wdsgen.write.index_writer import IndexWriter
    from wdsgen.write.records import make_record
    from wdsgen.write.schema import Schema, fields_of
    from wdsgen.write.shard import index_rows, write_shard

    sizes, records = wdsgen.aspect_buckets(), []
    for place in range(per_shard):
        width, height = (side // 8 for side in sizes[place * len(sizes) // per_shard])
        Image.new("RGB", (width, height), "teal").save(file := io.BytesIO(), "JPEG")
        latents = np.full((4, height, width), place, np.float16)
        sample = {"latents.npy": latents, "jpg": file.getvalue(), "cls": place}
        records.append(make_record(sample, f"{place:09d}", "", StoreOptions()))
    schema, packed = Schema(fields_of(records[0])), []
    for place, record in enumerate(records):
        schema.admit(record)
        data, starts = record.packed()
        packed.append((data, index_rows(record, data, starts, schema.keys, place)))
    root, staging = Location(folder), private_folder()
    shard, table = write_shard(root, staging, schema.keys, packed)

    index = IndexWriter(root, staging)
    positions = np.random.default_rng(0).permutation(shards * per_shard).reshape(shards, -1)
    for number in range(shards):
        name = f"{staging}/{number}.tar"
        os.link(folder / shard.name, folder / name)
        keys = pc.utf8_lpad(pa.array(np.arange(per_shard) + number * per_shard).cast(pa.string()), 9, "0")
        own = {"key": keys, "origin": keys, "position": pa.array(positions[number])}
        index.add(
            replace(shard, name=name), pa.table({name: table[name] for name in table.column_names} | own)
        )
    _commit(folder, staging, index.finish_fragment(list(schema.seen.values()), None), index.class_count)


def _commit(folder: Path, staging: str, fragment: Any, class_count: int | None) -> None:
    from wdsgen.format.change import Change, SplitChange
    from wdsgen.format.commit import commit
    from wdsgen.format.manifest import Manifest
    from wdsgen.storage.location import Location

    splits = {"train": SplitChange(staging, is_whole=True, new=[fragment])}
    commit(Location(folder), Manifest(), Change("Writer", splits, class_count=class_count))


def fragment_sample() -> dict[str, Any]:
    import numpy as np

    return {"latents.npy": np.ones((4, 8, 8), np.float16)}


def generate_fragments(count: int, folder: Path) -> None:
    """As after so many appends of one sample. Each fragment's files are hard links to those of a real one."""
    from dataclasses import replace

    from wdsgen.format.fragments import FragmentList
    from wdsgen.format.manifest import Split, encode_manifest
    from wdsgen.format.paths import DATA, HEAD, shard_name, version_name, wids_name
    from wdsgen.format.versions import read_manifest
    from wdsgen.storage.location import Location

    def linked(path: str, number: int, name: str) -> str:
        """A file system allows only so many links to a file, so every thousandth is a copy."""
        if number % 1000:
            os.link(latest[path], folder / name)
        else:
            latest[path] = shutil.copyfile(folder / path, folder / name)
        return name

    def linked_file(file: Any, number: int) -> Any:
        name = linked(file.path, number, f"{DATA}/many/{number:016x}.{file.name.rpartition('/')[2]}")
        return replace(file, name=name.removeprefix(".wdsgen/"))

    with wdsgen.Writer(folder, append=True) as writer:
        writer.write(fragment_sample())
    root, latest = Location(folder), {}
    manifest = read_manifest(root)
    [fragment] = manifest.splits["train"].fragments(root)
    [group], [shard], fragments = fragment.groups, fragment.shards, []
    (folder / DATA / "many").mkdir()
    for number in range(count):
        own = replace(
            group,
            catalog=linked_file(group.catalog, number),
            locations=linked_file(group.locations, number),
            shards=(replace(shard, name=linked(shard.name, number, shard_name("train", number + 1))),),
        )
        fragments.append(replace(fragment, groups=(own,)))
    parts = (fragments[first : first + 256] for first in range(0, count, 256))
    split = Split([FragmentList.write(part, root, f"{DATA}/many") for part in parts], changed=1)
    data = encode_manifest(replace(manifest, splits={"train": split}, next_shard={"train": count + 1}))
    for name in (version_name(1), HEAD):
        (root / name).write(data)
    for name in (shard.name, wids_name("train")):
        (root / name).remove()
