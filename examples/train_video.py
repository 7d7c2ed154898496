"""A tiny video model, on clips and pictures together, or on the latents that `wdsgen encode` made of them.

python -m examples.train_video SET
"""

import sys

import torch
from torch import Tensor, nn

from examples.flow import Batch, errors, fit, signed, valid_mean
from wdsgen import Dataset, recipes


def train(url: str, epochs: int = 5) -> list[float]:
    dataset = Dataset(url)
    if latents := dataset.fields.get("latents"):
        loader, channels = recipes.video_clips(dataset, 2), latents.shape[0]
    else:
        sizes, aspect = {1: 8, 5: 4, 9: 2}, [(32, 24), (24, 32)]
        loader, channels = recipes.video_clips(dataset, sizes, frames=[1, 5, 9], fps=8, aspect=aspect), 3
    model = nn.Sequential(nn.Conv3d(channels, 8, 3, padding=1), nn.SiLU(), nn.Conv3d(8, channels, 1))

    def loss_of(batch: Batch) -> Tensor:
        video = batch["latents"].float() if latents else signed(batch["video"])  # [B,C,T,H,W]
        losses = errors(model, video, torch.randn_like(video), torch.rand(len(video)))
        return valid_mean(losses, batch["valid"])

    return fit(model, loader, loss_of, epochs)


if __name__ == "__main__":
    train(sys.argv[1])
