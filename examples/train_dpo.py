"""Diffusion-DPO on a tiny model, from preference pairs such as Pick-a-Pic's.

python -m examples.train_dpo SET
"""

import copy
import sys

import torch
from torch import Tensor, nn

from examples.flow import Batch, errors, fit, signed, valid_mean
from wdsgen import recipes

BETA = 20


def train(url: str, epochs: int = 5) -> list[float]:
    loader = recipes.preference_pairs(url, 4, size=32)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1))
    reference = copy.deepcopy(model).requires_grad_(False)

    def loss_of(batch: Batch) -> Tensor:
        images = signed(batch["image"])
        pairs = len(images) // 2
        # A winner and its loser get the same noise, at the same time.
        noise, time = torch.randn_like(images[:pairs]).repeat(2, 1, 1, 1), torch.rand(pairs).repeat(2)
        winners, losers = (errors(model, images, noise, time) - errors(reference, images, noise, time)).chunk(
            2
        )
        return valid_mean(-nn.functional.logsigmoid(BETA * (losers - winners)), batch["valid"][:pairs])

    return fit(model, loader, loss_of, epochs)


if __name__ == "__main__":
    train(sys.argv[1])
