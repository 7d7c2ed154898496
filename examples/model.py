"""A denoiser small enough for a CPU, and its loss on a batch of latents and text."""

import torch
from torch import nn


class TinyDenoiser(nn.Module):
    """Predicts the flow from latents [B,C,H,W] to noise, on any grid, given a time and text [B,L,D]."""

    def __init__(self, channels=4, text_width=16, width=32):
        super().__init__()
        self.condition = nn.Linear(text_width + 1, width)
        self.down = nn.Conv2d(channels, width, 3, padding=1)
        self.up = nn.Sequential(nn.SiLU(), nn.Conv2d(width, channels, 3, padding=1))

    @classmethod
    def for_dataset(cls, dataset):
        return cls(dataset.fields["latents"].shape[0], dataset.fields["text"].shape[1])

    def forward(self, noisy, time, text, mask):
        # Padding is false in the mask. A dropped sample has the null's mask, which is never all false.
        pooled = (text * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        condition = self.condition(torch.cat([pooled, time[:, None]], 1))
        return self.up(self.down(noisy) + condition[..., None, None])


def loss(model, batch):
    """The flow-matching loss, as a mean over the valid samples."""
    device = next(model.parameters()).device
    latents, text = (batch[key].to(device, torch.float32) for key in ("latents", "text"))
    mask, valid = batch["mask"].to(device), batch["valid"].to(device)
    # Seeded by the position, so that a resumed run draws the noise that an unbroken one would.
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    generator = torch.Generator(device).manual_seed(hash((batch["__epoch__"], batch["__step__"], rank)))
    noise = torch.randn(latents.shape, generator=generator, device=device)
    time = torch.rand(len(latents), generator=generator, device=device)
    noisy = torch.lerp(latents, noise, time[:, None, None, None])
    errors = (model(noisy, time, text, mask) - (noise - latents)).square().mean((1, 2, 3))
    # Repeats that fill a bucket's last batch count for nothing. A rank with only those still takes its step.
    return (errors * valid).sum() / valid.sum().clamp(min=1)
