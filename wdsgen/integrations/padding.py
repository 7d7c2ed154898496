"""Keeping a batch's padding from a model that cannot be told which rows are valid."""

from collections.abc import Mapping
from itertools import accumulate, compress
from typing import Any

import torch
from accelerate.utils import recursively_apply


def can_cut(batch: Any, valid: list[bool]) -> bool:
    """Whether the batch has both samples and padding, in rows. A flat pack's rows are tokens."""
    return any(valid) and not all(valid) and isinstance(batch, Mapping) and "cu_seqlens" not in batch


def without_padding(value: Any, valid: list[bool]) -> Any:
    """A batch, or one of its values, with only the valid rows of all that has a row for each sample."""
    if isinstance(value, Mapping):
        return {key: without_padding(one, valid) for key, one in value.items()}
    if isinstance(value, list) and len(value) == len(valid):
        return list(compress(value, valid))
    if getattr(value, "ndim", 0) and len(value) == len(valid):
        return value[valid]
    return value


def with_padding(outputs: Any, valid: list[bool]) -> Any:
    """The outputs for a batch that was cut, with a row again in each place that had padding."""
    rows = [max(count - 1, 0) for count in accumulate(map(int, valid))]

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[rows] if tensor.ndim and len(tensor) == sum(valid) else tensor

    return recursively_apply(padded, outputs)
