"""A tiny transformer on packs of latents, in which each sample attends to its own tokens alone.

python -m examples.train_packed SET
"""

import sys

import torch
from torch import Tensor, nn

from examples.flow import Batch, errors, fit, valid_mean
from wdsgen import Dataset, recipes

WIDTH = 32


class Transformer(nn.Module):
    def __init__(self, token_size: int) -> None:
        super().__init__()
        self.embed, self.place = nn.Linear(token_size, WIDTH), nn.Linear(3, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0, norm_first=True)
        self.out = nn.Linear(WIDTH, token_size)

    def forward(self, tokens: Tensor, positions: Tensor, owners: Tensor) -> Tensor:
        # On a GPU, give `cu_seqlens` to an attention kernel for varying lengths in place of this mask.
        is_other_sample = owners[:, None] != owners
        return self.out(self.block(self.embed(tokens) + self.place(positions / 16), is_other_sample))


def train(url: str, epochs: int = 5, tokens: int = 256) -> list[float]:
    loader = recipes.packed_latents(url, tokens)
    model = Transformer(Dataset(url).fields["latents"].shape[0] * 2 * 2)

    def loss_of(batch: Batch) -> Tensor:
        latents, lengths = batch["latents"].float(), batch["cu_seqlens"].diff()
        owners = torch.repeat_interleave(lengths)  # each token's sample
        noise, time = torch.randn_like(latents), torch.rand(len(lengths))[owners]
        losses = errors(lambda noisy: model(noisy, batch["positions"], owners), latents, noise, time)
        return valid_mean(losses, batch["valid"][owners])

    return fit(model, loader, loss_of, epochs)


if __name__ == "__main__":
    train(sys.argv[1])
