"""Classifier-free guidance dropout as a function on tensors, for use in the training step."""

from typing import TYPE_CHECKING

from wdsgen.runtime.arguments import check_probability
from wdsgen.runtime.errors import WdsgenError

if TYPE_CHECKING:
    from torch import Generator, Tensor


def apply_cfg_dropout(
    values: "Tensor",
    p: "float | Tensor",
    *,
    null: "Tensor | float",
    mask: "Tensor | None" = None,
    null_mask: "Tensor | None" = None,
    generator: "Generator | None" = None,
) -> "tuple[Tensor, Tensor | None, Tensor]":
    """CFG dropout for conditioning that is computed in the training step, on any device.

    Args:
        values: Text [B,L,D], pooled embeddings [B,D] or classes [B]. They are not changed in place.
        p: A probability, or a bool [B] of the samples to drop, such as an earlier call returned.
        null: One null for all samples, or one for each. Text may be shorter or longer than `values`.
        mask, null_mask: For text: [B,L], and [L] or [B,L]. By default all true.
        generator: Gives the draws. By default, torch's global generator does.

    Returns:
        The new values, the new mask (for text, else None), and which samples were dropped.
    """
    import torch
    from torch.nn.functional import pad

    count, device = len(values), values.device
    if isinstance(p, torch.Tensor):
        if p.dtype != torch.bool or p.shape != (count,):
            raise WdsgenError(
                f"p must be a probability, or a bool tensor with an item for each of {count} samples."
            )
        dropped = p.to(device)
    else:
        draws = torch.rand(count, generator=generator, device=generator.device if generator else device)
        dropped = draws.to(device) < check_probability("p", p)
    null = torch.as_tensor(null).to(device, values.dtype)
    if null.ndim == 0:
        null = null.expand(1, *values.shape[1:])
    elif null.ndim < values.ndim:
        null = null[None]
    fixed = 2 if values.ndim == 3 else 1  # the first axis that must match: text may differ in its tokens
    if null.ndim != values.ndim or len(null) not in (1, count) or null.shape[fixed:] != values.shape[fixed:]:
        raise WdsgenError(
            f"A null of shape {list(null.shape)} does not fit values of shape {list(values.shape)}."
        )
    if values.ndim != 3:
        return torch.where(dropped.view(-1, *[1] * (values.ndim - 1)), null, values), None, dropped

    length = max(values.shape[1], null.shape[1])

    def padded(text: "Tensor", given: "Tensor | None", name: str) -> "tuple[Tensor, Tensor]":
        tokens = torch.ones(text.shape[1], device=device) if given is None else given.to(device)
        if tokens.shape not in (text.shape[1:2], (1, text.shape[1]), (count, text.shape[1])):
            raise WdsgenError(
                f"{name} has shape {list(tokens.shape)}, and its text has {text.shape[1]} tokens."
            )
        extra = length - text.shape[1]
        return pad(text, (0, 0, 0, extra)), pad(torch.atleast_2d(tokens) != 0, (0, extra))

    values, kept = padded(values, mask, "mask")
    null, swapped = padded(null, null_mask, "null_mask")
    swapped[:, 0] |= ~swapped.any(dim=1)  # attention over no token at all gives NaN
    new_mask = torch.where(dropped[:, None], swapped, kept)
    return torch.where(dropped[:, None, None], null, values), new_mask, dropped
