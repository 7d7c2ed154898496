"""Sets that tiny pipelines have encoded."""

import numpy as np
import torch
from PIL import Image

import wdsgen
from examples import tiny_pipelines

SIZES = [(64, 32), (32, 64)]
PICTURES = 9


def encoded(folder, family, masks=False, **options):
    """Five wide pictures and four tall ones, each drawn twice in an epoch."""
    pictures, random = folder / "pictures" / "2_cat", np.random.default_rng(0)
    pictures.mkdir(parents=True)
    for i in range(PICTURES):
        pixels = random.integers(1, 256, (4, 4, 4 if masks else 3), np.uint8)
        width, height = SIZES[i % 2]
        Image.fromarray(pixels).resize((2 * width, 2 * height)).save(pictures / f"{i}.png")
        (pictures / f"{i}.txt").write_text(f"cat {i}")
    torch.manual_seed(0)
    pipeline = getattr(tiny_pipelines, family)()
    if family != "wan":  # with next to no variance, a sampled latent is its mean
        pipeline.vae.quant_conv.weight.data[4:], pipeline.vae.quant_conv.bias.data[4:] = 0, -30
    pipeline.save_pretrained(folder / "model")
    options |= {"aspect_buckets": SIZES, "dtype": "float32", "workers": 1} | (
        {"alpha_mask": True} if masks else {}
    )
    wdsgen.encode(pictures.parent, folder / "set", model=folder / "model", kind="kohya", **options)
    return str(folder / "set")
