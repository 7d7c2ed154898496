"""Sources for the converter, as other tools write them, and checks of what it makes of them."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import wdsgen
from benchmarks import pictures
from benchmarks.rows import require
from benchmarks.run import Run
from benchmarks.workloads import LARGE, noise

# torch, h5py and pyarrow are imported where they are used, to keep them out of a measured process.

NOISES = 20
NOISE_SHAPE = (4, 128, 128)
EMBEDDING_SHAPE = (77, 2048)
_PT_KEYS = {
    "latents": "latents",
    "text": "text_embeddings",
    "mask": "text_mask",
    "teacher": "teacher_features",
}


def timed_conversion(source: Path, dest: Path, options: dict[str, Any] | None = None) -> float:
    convert = wdsgen.convert
    start = time.perf_counter()
    convert(source, dest, **(options or {}))
    return time.perf_counter() - start


def spot_checks(folder: Path, count: int) -> Iterator[dict[str, Any]]:
    """A few samples of a set that has them all, to compare with the source."""
    dataset = wdsgen.Dataset(folder)
    require(len(dataset) == count, f"{folder} has {len(dataset)} of {count} samples.")
    for number in np.linspace(0, count - 1, 16).astype(int).tolist():
        yield dataset[number]


def check_pictures(folder: Path, count: int, files: list[bytes]) -> None:
    """A sample's class is the number of its picture."""
    for sample in spot_checks(folder, count):
        same = np.array_equal(sample["image"].permute(1, 2, 0), pictures.pixels(files[int(sample["cls"])]))
        require(same, f"Sample {sample['__key__']} of {folder} does not hold its picture.")


def check_latents(folder: Path, count: int) -> None:
    for sample in spot_checks(folder, count):
        LARGE.identify(sample)


def write_class_folders(folder: Path, count: int, files: list[bytes]) -> None:
    for i in range(count):
        path = folder / f"class{i % len(files):03}/{i:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[i % len(files)])


def write_pt(folder: Path, count: int, per_file: int) -> None:
    import torch

    folder.mkdir()
    for first in range(0, count, per_file):
        numbers = range(first, min(first + per_file, count))
        arrays = {name: np.empty(len(numbers), LARGE.record[name]) for name in LARGE.fields}
        for row, number in enumerate(numbers):
            for name, value in LARGE.sample(number).items():
                arrays[name][row] = value
        tensors = {_PT_KEYS[name]: torch.from_numpy(array) for name, array in arrays.items()}
        torch.save(tensors, folder / f"{first:09}.pt")


def write_latent_buckets(folder: Path, count: int) -> None:
    """Eight grids, the commonest with eight times the samples of the rarest."""
    import torch

    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    for share in range(1, 9):
        rows = count * share // 36
        tensors = {
            "latents": torch.randn(rows, 4, 44 + 4 * share, 80 - 4 * share, generator=generator).half(),
            "text_embeddings": torch.randn(rows, 16, 256, generator=generator).half(),
            "text_mask": torch.ones(rows, 16),
        }
        torch.save(tensors, folder / f"{share}.pt")


def write_mixed_ratios(folder: Path, count: int) -> None:
    """JPEGs from 1:3 to 3:1, most of them near the square."""
    folder = folder / "one-class"
    folder.mkdir(parents=True)
    stretches = np.exp(np.random.default_rng(0).normal(0, 0.2, count).clip(-0.55, 0.55))
    for number, stretch in enumerate(stretches.tolist()):
        size = (round(25 * stretch) * 16, round(25 / stretch) * 16)
        # What follows a JPEG's end is ignored, and makes each file unlike any other.
        (folder / f"{number:06}.jpg").write_bytes(pictures.encoded(size, 1)[0] + b"%d" % number)


def write_parquet(folder: Path, count: int, files: list[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    image = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    schema = pa.schema([("image", image), ("caption", pa.string()), ("label", pa.int64())])
    # A dictionary would store each recurring picture once.
    with pq.ParquetWriter(folder / "data.parquet", schema, use_dictionary=False) as writer:
        for first in range(0, count, 256):
            rows = [
                {
                    "image": {"bytes": files[i % len(files)]},
                    "caption": f"picture {i}",
                    "label": i % len(files),
                }
                for i in range(first, min(first + 256, count))
            ]
            writer.write_table(pa.Table.from_pylist(rows, schema))


def write_hdf5(folder: Path, count: int, files: list[bytes]) -> None:
    import h5py

    folder.mkdir()
    labels = [[f"{i // 1000:05}/img{i:08}.png", i % len(files)] for i in range(count)]
    with h5py.File(folder / "images.h5", "w") as file:
        for name, label in labels:
            file[name] = np.frombuffer(files[label], np.uint8)
        file["dataset.json"] = np.frombuffer(json.dumps({"labels": labels}).encode(), np.uint8)
    (folder / "images_h5.json").write_text(json.dumps([*(name for name, _ in labels), "dataset.json"]))


def noise_of(prompt: int, sample: int) -> np.ndarray:
    return noise(7919 * (prompt * NOISES + sample), NOISE_SHAPE)


def embedding_of(prompt: int) -> np.ndarray:
    return noise(104_729 * prompt, EMBEDDING_SHAPE)


def check_noise(latents: Any, text: Any, prompt: int, meta: dict[str, Any]) -> None:
    same = np.array_equal(latents, noise_of(prompt, meta["sample_idx"])) and np.array_equal(
        text, embedding_of(prompt)
    )
    require(same, f"A row of prompt {prompt} has the wrong noise or embedding.")


def noise_score_set(run: Run) -> tuple[Path, int]:
    """A converted SDXL set, and its number of prompts."""
    prompts = run.size(500, 10)

    def make(folder: Path) -> None:
        with run.temporary(needs=prompts * 6e6) as source:
            _write_noise_scores(source, prompts)
            wdsgen.convert(source, folder, model_type="sdxl")

    return run.kept(f"noise-scores-{prompts}", make), prompts


def _write_noise_scores(folder: Path, prompts: int) -> None:
    import torch

    (folder / "embeds").mkdir()
    (folder / "noise").mkdir()
    with (folder / "metadata.jsonl").open("w") as metadata:
        for prompt in range(prompts):
            embedding = torch.from_numpy(embedding_of(prompt)[None])
            torch.save({"prompt_embeds": embedding}, folder / f"embeds/p{prompt:04}.pt")
            for i in range(NOISES):
                torch.save(
                    torch.from_numpy(noise_of(prompt, i)[None]), folder / f"noise/p{prompt:04}_s{i:02}.pt"
                )
                row = {"prompt_id": prompt, "sample_idx": i, "seed": i, "prompt": f"picture {prompt}"}
                print(json.dumps(row | {"hpsv2": (prompt + i) % 17 / 50}), file=metadata)
