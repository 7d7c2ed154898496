"""Gathering a step's results from all processes, leaving out the rows of padding."""

from collections.abc import Sequence, Sized
from itertools import chain, compress
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from wdsgen.runtime.errors import warn


def gather_valid(accelerator: Any, data: Any, valid: list[bool], as_objects: bool) -> Any:
    """Replaces `Accelerator.gather_for_metrics`, which can only cut the end off an epoch's last step.

    `valid` has a flag for each sample of this process. Processes may have different numbers of samples.
    """
    tensors: list[torch.Tensor] = []
    try:
        recursively_apply(tensors.append, data, error_on_other_type=True)
    except TypeError:
        as_objects = True
    # All processes decide together whether a value has a row for each sample: one may match by chance.
    lengths = [_length(value) for value in ([data] if as_objects else tensors)]
    masks, all_lengths = zip(*gather_object([(valid, lengths)]), strict=True)
    kept = (_rows_to_keep(masks, of_value) for of_value in zip(*all_lengths, strict=True))
    if as_objects:
        keep = next(kept)[accelerator.process_index]
        if not all(keep):
            data = data[keep] if hasattr(data, "shape") else list(compress(data, keep))
        return gather_object(data)
    return recursively_apply(lambda tensor: _gathered(accelerator, tensor, next(kept)), data)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 else None


def _rows_to_keep(masks: Sequence[list[bool]], lengths: Sequence[int | None]) -> Sequence[list[bool]]:
    """For each process, a flag for each row of one value."""
    if list(lengths) == [len(mask) for mask in masks]:
        return masks
    if None not in lengths and not all(chain(*masks)):
        warn(
            "gather_for_metrics was given a value that does not have one row for each sample, so it cannot "
            'take out the padding. Leave that out by batch["valid"] yourself, and use accelerator.gather.'
        )
    return [[True] * (length or 0) for length in lengths]


def _gathered(accelerator: Any, tensor: torch.Tensor, keep: Sequence[list[bool]]) -> torch.Tensor:
    if not tensor.ndim:
        return accelerator.gather(tensor)
    longest = max(map(len, keep))
    if len(tensor) < longest:
        tensor = torch.cat([tensor, tensor.new_zeros(longest - len(tensor), *tensor.shape[1:])])
    flags: list[bool] = []
    for of_process in keep:
        flags += of_process + [False] * (longest - len(of_process))
    gathered = accelerator.gather(tensor)
    return gathered if all(flags) else gathered[flags]
