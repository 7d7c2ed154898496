"""Small sets whose every value is known, and ways to look at them."""

import io
import tarfile

import numpy as np
import torch

import wdsgen
from tests.pictures import scene


def write(root, samples, **options):
    with wdsgen.Writer(root, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return root


def numbered(count, start=0):
    return [{"latents.npy": np.full((2, 2, 2), i, np.float32), "cls": i} for i in range(start, start + count)]


def varied(count):
    """Every kind of field, in two latent shapes and several text lengths."""
    rng = np.random.default_rng(0)
    return [
        {
            "latents.npy": rng.normal(size=(2, 4, 4 + 2 * (i % 2))).astype(np.float16),
            "text.npy": rng.normal(size=(1 + i % 3, 8)).astype(np.float32),
            "png": scene(12, 8, seed=i),
            "caption.txt": f"cat № {i}",
            "cls": i % 5,
            "json": {"hpsv2": i / 4, "tags": ["a", "b"]},
        }
        for i in range(count)
    ]


def stacked(groups, rows=3):
    """Prompt groups of one record each."""
    rng = np.random.default_rng(0)
    return [
        {
            "__group__": 10 + i,
            "rows.json": {"count": rows, "tensor": "latents.npy"},
            "latents.npy": rng.normal(size=(rows, 2, 4, 4)).astype(np.float16),
            "text.npy": rng.normal(size=(3, 8)).astype(np.float32),
            "json": [{"hpsv2": i + row / 4} for row in range(rows)],
        }
        for i in range(groups)
    ]


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def visible(root):
    """The files that other readers take for data."""
    return {name: data for name, data in files(root).items() if not name.startswith(".wdsgen/")}


def stored(root):
    """The content of every file of a set but those that tell its history."""
    return sorted(data for name, data in files(root).items() if not name.endswith((".json", ".partial")))


def side_file(root, suffix, split="train"):
    """The one file that ends so in the folder of a freshly written split. Of the null's, the text."""
    paths = (root / ".wdsgen").glob(
        f"data/{split}.*/*.{suffix}" if suffix != "wids.json" else f"{split}.{suffix}"
    )
    [path] = [path for path in paths if suffix != "null.npy" or np.load(path).ndim == 2]
    return path


def members(path):
    """What `tarfile` finds in a tar."""
    with tarfile.open(path) as archive:
        return {info.name: archive.extractfile(info).read() for info in archive}


def load(data):
    return np.load(io.BytesIO(data), allow_pickle=False)


def plain(value):
    """A sample or batch in a form that `==` compares exactly."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value
