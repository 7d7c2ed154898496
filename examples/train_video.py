"""A tiny video model, on clips and pictures together.

python -m examples.train_video SET
"""

import sys

import torch
from torch import Tensor, nn

from examples.flow import Batch, errors, fit, signed, valid_mean
from wdsgen import recipes


def train(url: str, epochs: int = 5) -> list[float]:
    loader = recipes.video_clips(
        url, {1: 8, 5: 4, 9: 2}, frames=[1, 5, 9], fps=8, aspect=[(32, 24), (24, 32)]
    )
    model = nn.Sequential(nn.Conv3d(3, 8, 3, padding=1), nn.SiLU(), nn.Conv3d(8, 3, 1))

    def loss_of(batch: Batch) -> Tensor:
        video = signed(batch["video"])  # [B,3,T,H,W]
        losses = errors(model, video, torch.randn_like(video), torch.rand(len(video)))
        return valid_mean(losses, batch["valid"])

    return fit(model, loader, loss_of, epochs)


if __name__ == "__main__":
    train(sys.argv[1])
