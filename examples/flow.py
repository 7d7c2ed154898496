"""What the four small examples share: the loss of flow matching, and a loop."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Any]


def signed(pixels: Tensor) -> Tensor:
    """From uint8 to -1..1."""
    return pixels / 127.5 - 1


def errors(predict: Callable[[Tensor], Tensor], clean: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """For each row, the mean squared error of the velocity that is predicted for its noisy form."""
    time = time.view(-1, *[1] * (clean.ndim - 1))
    return (predict(torch.lerp(clean, noise, time)) - (noise - clean)).square().flatten(1).mean(1)


def fit(
    model: nn.Module, loader: Iterable[Batch], loss_of: Callable[[Batch], Tensor], epochs: int
) -> list[float]:
    """Returns each epoch's mean loss."""
    optimizer, means = torch.optim.AdamW(model.parameters(), 1e-2), []
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
        print(f"epoch {epoch}: loss {means[-1]:.4f}")
    return means


def valid_mean(losses: Tensor, valid: Tensor) -> Tensor:
    """Padding is left out."""
    return (losses * valid).sum() / valid.sum().clamp(min=1)
