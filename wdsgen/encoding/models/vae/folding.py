"""Folding patches of latent cells into channels, and back."""

import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle


def fold(latents: torch.Tensor, patch: int, channels_last: bool) -> torch.Tensor:
    """From [B,C,H,W] to [B,C·patch²,H/patch,W/patch].

    Args:
        channels_last: The channels of each cell stay together. By default the cells of each channel do.
    """
    folded = pixel_unshuffle(latents, patch)
    return _regrouped(folded, latents.shape[1]) if channels_last else folded


def unfold(latents: torch.Tensor, patch: int, channels_last: bool) -> torch.Tensor:
    """The inverse of `fold`."""
    return pixel_shuffle(_regrouped(latents, patch**2) if channels_last else latents, patch)


def _regrouped(latents: torch.Tensor, groups: int) -> torch.Tensor:
    return latents.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
