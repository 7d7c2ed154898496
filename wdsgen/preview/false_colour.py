"""Showing latents, which have any number of channels, as RGB pictures."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

Colouring = Callable[[np.ndarray], Image.Image]
"""Makes a picture of latents [C,H,W]."""

_PIXELS_FOR_COLOURS = 2048
"""How many latent cells of each batch are used to find the channels' principal directions."""
_MOST_UNEXPLAINED = 0.5
"""A fit to pictures that leaves more of their variance than this would show little but grey."""
_KNOWN = {
    0.18215: [[8.2, 7.1, 6.8], [4.5, 5.3, 3.8], [-1.4, 2.8, 4.3], [-6, -8.1, -11.4], [122, 117, 104]],
    0.13025: [[6.3, 6.7, 7.2], [-2.6, -0.3, 0.8], [1.8, 1.4, 0.2], [-5.1, -4.5, -3.9], [140, 131, 115]],
}
"""By its scale, the weights for the VAE of Stable Diffusion 1 and 2, and for that of SDXL. They are a
least-squares fit of photographs to their latents from stabilityai/sd-vae-ft-mse and stabilityai/sdxl-vae."""


def with_frames(array: np.ndarray) -> np.ndarray:
    """One sample's tensor of any rank as [C,T,H,W]."""
    return array if array.ndim == 4 else array.reshape(-1, 1, *(1, 1, *array.shape)[-2:])


def colours_for(latents: Sequence[np.ndarray], pictures: Sequence[np.ndarray], scale: Any) -> Colouring:
    """The truest colours that can be had without a VAE.

    Args:
        latents: Of some samples, each [C,1,H,W] and as it is stored.
        pictures: The same samples' pictures as [3,H,W], or none.
        scale: The set's latent scale.
    """
    if pictures:
        cells, pixels = (
            np.concatenate([one.reshape(len(one), -1).T for one in group]) for group in (latents, pictures)
        )
        cells = np.column_stack([cells, np.ones(len(cells))])
        weights = np.linalg.lstsq(cells, pixels, rcond=None)[0]
        if np.square(cells @ weights - pixels).mean() < _MOST_UNEXPLAINED * pixels.var():
            return _linear(weights)
    if len(latents[0]) == 4 and isinstance(scale, float) and round(scale, 5) in _KNOWN:
        return _linear(np.array(_KNOWN[round(scale, 5)]))
    return fit_colours([one[None] for one in latents])


def _linear(weights: np.ndarray) -> Colouring:
    """`weights` has the red, green and blue of each channel, and last those of a cell of zeros."""

    def colour(planes: np.ndarray) -> Image.Image:
        pixels = np.moveaxis(planes, 0, -1) @ weights[:-1] + weights[-1]
        return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))

    return colour


def fit_colours(batches: Sequence[np.ndarray]) -> Colouring:
    """Choose colours for batches of latents, each [B,C,T,H,W].

    The channels' first principal direction becomes brightness, and the next two become hue. All batches
    share the colours, so that equal values look the same across a sheet.
    """
    generator, channels = np.random.default_rng(0), batches[0].shape[1]
    points = np.concatenate(
        [
            generator.choice(np.moveaxis(batch, 1, -1).reshape(-1, channels), _PIXELS_FOR_COLOURS)
            for batch in batches
        ]
    ).astype(np.float64)
    mean = points.mean(0)
    axes = np.linalg.svd(points - mean, full_matrices=False)[2][:3]
    axes[axes.sum(1) < 0] *= -1  # the SVD's signs are arbitrary
    axes = np.pad(axes, ((0, 3 - len(axes)), (0, 0)))  # for latents of fewer than three channels
    reach = np.percentile(np.abs((points - mean) @ axes.T), 99, axis=0)
    # A direction in which little varies must not be blown up to full colour.
    gains = np.array([120, 80, 80]) / np.maximum(reach, max(reach[0] / 4, 1e-30))

    def colour(planes: np.ndarray) -> Image.Image:
        values = (128 + (np.moveaxis(planes, 0, -1) - mean) @ axes.T * gains).clip(0, 255).astype(np.uint8)
        return Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes()).convert("RGB")

    return colour
