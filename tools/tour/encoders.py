"""Fixed transforms that stand in for a VAE and a text encoder, so that the demo downloads no model."""

import zlib

import torch
from torch.nn.functional import avg_pool2d
from torch.nn.utils.rnn import pad_sequence

TEXT_WIDTH = 32


def to_latents(images):
    """For each 8×8 cell: its mean colour, and how much its brightness varies."""
    brightness = images.mean(1, keepdim=True)
    variance = avg_pool2d(brightness.square(), 8) - avg_pool2d(brightness, 8).square()
    return torch.cat([avg_pool2d(images, 8), variance.clamp(min=0).sqrt()], 1)


def to_text(captions):
    """A random vector for each word, always the same, and one for the end."""
    rows = [torch.stack([_vector(word) for word in [*caption.split(), "<end>"]]) for caption in captions]
    masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)


def _vector(word):
    return torch.randn(TEXT_WIDTH, generator=torch.Generator().manual_seed(zlib.crc32(word.encode())))
