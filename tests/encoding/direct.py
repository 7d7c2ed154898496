"""What the tests compare with: the set's samples by origin, and images prepared with Pillow alone."""

import numpy as np
import torch
from PIL import Image

import wdsgen


def by_origin(url, split="train"):
    dataset = wdsgen.Dataset(url, split)
    return {dataset.origin(i): dataset[i] for i in range(len(dataset))}


def cropped(path, width, height):
    """The centre of the picture, as [1,3,H,W] in 0..1."""
    image = Image.open(path).convert("RGB")
    scale = min(image.width / width, image.height / height)
    across, down = round(width * scale), round(height * scale)
    left, top = (image.width - across) // 2, (image.height - down) // 2
    image = image.crop((left, top, left + across, top + down)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    return torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 255


def assert_close(stored, expected):
    # A batch is summed in another order than a lone sample.
    torch.testing.assert_close(stored, expected, atol=2e-4, rtol=1e-3)


def shrink(images):
    """A stand-in for a VAE."""
    return torch.nn.functional.avg_pool2d(images, 8)


def spell(captions):
    """A stand-in for a text encoder: a token for each of the first 8 characters."""
    codes = torch.tensor([[ord(letter) for letter in caption[:8].ljust(8, "\0")] for caption in captions])
    return codes[..., None].float().expand(-1, -1, 2), codes > 0


def normalised_mean(case):
    """The first sample's latents as `sample_latents` scales them, without its noise."""
    dataset = wdsgen.Dataset(case.folder / "set")
    stage = wdsgen.sample_latents(scale=dataset.latent_scale, shift=dataset.latent_shift)
    [batch] = stage([{"__key__": ["0"], "latents": dataset[0]["latents"][None]}])
    return batch["latents"]
