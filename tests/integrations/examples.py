"""A set for the example trainers, and what they should log on it."""

import pytest
import torch

import wdsgen
from examples.model import TinyDenoiser, loss
from tests.stages.helpers import randn, write

STEPS = 9
"""In an epoch: buckets of 21, 7 and 1 samples, at a global batch of 4."""
OPTIONS = ["--batch-size=2", "--save-every=4"]


def write_uneven(folder):
    grids = [(4, 4)] * 21 + [(2, 6)] * 7 + [(6, 2)]
    samples = [
        {"latents.npy": randn(i, 4, *grid), "text.npy": randn(i, 1 + i % 4, 8)}
        for i, grid in enumerate(grids)
    ]
    write(folder, samples, null=randn(0, 2, 8), shard_size="20KB")
    return folder


def unbroken(data, epochs, monkeypatch):
    """What two ranks would log, worked out in this process."""
    loaders = [wdsgen.recipes.latent_text_to_image(data, 2, rank=rank, world_size=2) for rank in range(2)]
    steps = [batches for _ in range(epochs) for batches in zip(*loaders, strict=True)]
    torch.manual_seed(0)
    model = TinyDenoiser(text_width=8)
    optimizer, lines = torch.optim.AdamW(model.parameters()), []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for number, batches in enumerate(steps):
        optimizer.zero_grad()
        for rank, batch in enumerate(batches):
            monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            value = loss(model, batch)
            (value / 2).backward()
            place = {"rank": rank, "epoch": number // STEPS, "step": number % STEPS}
            lines.append(place | {"loss": pytest.approx(value.item(), rel=1e-3), "keys": batch["__key__"]})
        optimizer.step()
    return lines
