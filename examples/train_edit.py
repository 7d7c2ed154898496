"""A tiny editing model, on a set that was converted with `--images source=...`.

python -m examples.train_edit SET
"""

import sys

import torch
from torch import Tensor, nn

from examples.flow import Batch, errors, fit, signed, valid_mean
from wdsgen import recipes


def train(url: str, epochs: int = 5) -> list[float]:
    loader = recipes.edit_pairs(url, 4, aspect=[(32, 32), (40, 24), (24, 40)], image_dropout=0.1)
    model = nn.Sequential(nn.Conv2d(6, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1))

    def loss_of(batch: Batch) -> Tensor:
        target, source = signed(batch["image"]), signed(batch["source"])
        noise, time = torch.randn_like(target), torch.rand(len(target))
        losses = errors(lambda noisy: model(torch.cat([noisy, source], dim=1)), target, noise, time)
        return valid_mean(losses, batch["valid"])

    return fit(model, loader, loss_of, epochs)


if __name__ == "__main__":
    train(sys.argv[1])
