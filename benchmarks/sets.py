"""The wdsgen sets that several sections read."""

from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

import wdsgen
from benchmarks import pictures
from benchmarks.run import Run
from benchmarks.workloads import MIN_SHARDS, Sample, Workload, noise


def as_members(sample: Sample) -> Sample:
    return {name if name == "cls" else f"{name}.npy": value for name, value in sample.items()}


def null_text(workload: Workload) -> np.ndarray | None:
    return noise(0, workload.record["text"].shape) if "text" in workload.fields else None


def write_latents(folder: Path, workload: Workload, count: int) -> None:
    shard_size = workload.samples_per_shard(count) * workload.record.itemsize
    with wdsgen.Writer(folder, shard_size=shard_size, null=null_text(workload)) as writer:
        for sample in workload.samples(count):
            writer.write(as_members(sample))


def latent_set(run: Run, workload: Workload, long: bool = False) -> Path:
    count = workload.count(run.quick, long)
    return run.kept(f"{workload.name}-{count}", lambda folder: write_latents(folder, workload, count))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class ImageSet:
    """JPEGs of one size. A few pictures recur, and a sample's class says which it is."""

    def __init__(self, run: Run, size: pictures.Size) -> None:
        self.title = f"{size[0]}×{size[1]} JPEG"
        self.batch_size = run.size(32, 4)
        self.count = self.batch_size * run.size(64 if size == pictures.IMAGENET else 16, 4)
        self.files = pictures.encoded(size, run.size(24, 2), run.photos)
        self.crops = pictures.Crops(self.files)
        self.folder = run.kept(f"images-{self.count}-{xxh3_64_hexdigest(b''.join(self.files))}", self._write)

    def stages(self, batch_size: int | None = None, **options: Any) -> list[Any]:
        return [
            wdsgen.bucket_batch(batch_size or self.batch_size),
            wdsgen.decode(size=pictures.CROP, **options),
        ]

    def _write(self, folder: Path) -> None:
        numbers = [i % len(self.files) for i in range(self.count)]
        shard_size = sum(len(self.files[number]) for number in numbers) // MIN_SHARDS
        with wdsgen.Writer(folder, shard_size=shard_size) as writer:
            for number in numbers:
                writer.write({"jpg": self.files[number], "cls": number})
