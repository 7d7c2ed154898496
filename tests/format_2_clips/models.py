"""The VAE that the frozen set was made with."""

import torch


def vae(clips):
    if clips.ndim == 4:
        clips = clips[:, :, None]
    return torch.nn.functional.avg_pool3d(clips, (1, 8, 8))
