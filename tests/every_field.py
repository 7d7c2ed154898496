"""A small set that has every kind of field."""

import io

import numpy as np
import torch
from PIL import Image

from wdsgen import Writer


def picture(number, size=(16, 8)):
    Image.new("RGB", size, (number, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_every_field(url):
    """Splits of 8, 2 and 2 samples. Each sample's tensors, picture and score hold its number."""
    about = {"null": torch.full((1, 4), 9.0), "classes": ["a", "b"], "latent_scale": 2, "latent_shift": 1}
    limits = {"max_pixels": 1000, "max_array_size": "1MB", "shard_size": "20KB", "storage_options": None}
    for split, numbers in (("train", range(8)), ("val", range(8, 10)), ("test", range(10, 12))):
        writer = Writer(url, split=split, dtype="float32", overwrite=False, **about, **limits)
        for i in numbers:
            tensors = {
                "latents.npy": torch.full((2, 2, 4), i, dtype=torch.float64),
                "latents_std.npy": torch.zeros(2, 2, 4),
                "text.npy": torch.full((2, 4), float(i)),
                "mask.npy": torch.tensor([True, False]),
                "pooled.npy": torch.full((4,), float(i)),
                "teacher.npy": torch.full((8, 3), float(i)),
                "depth.npy": np.full(3, i),
            }
            others = {"png": picture(i), "loss_mask.png": None, "caption.txt": "A cat", "cls": i % 2}
            meta = {"scores": {"hpsv2": i}, "captions": ["a dog"]}
            opaque = {"mp4": b"clip", "source.jpg": b"bytes", "note.txt": "n"}
            writer.write({"__key__": f"k{i}", "__group__": i // 2, "json": meta} | tensors | others | opaque)
        writer.close()
        assert sum(writer.counts.values()) == len(numbers)
    return url
