"""Casting a batch's floating arrays to the dtype that `decode` was given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wdsgen.codecs.base import Allocate
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.packs import edges_key
from wdsgen.codecs.video.sound import AUDIO, HAS_AUDIO
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import is_floating_array


def cast_batch(batch: dict[str, Any], dtype: str, sample_keys: Sequence[str], allocate: Allocate) -> None:
    """Cast the batch's floating arrays. An overflow is an error that names the sample."""
    for key, value in batch.items():
        if key == AUDIO and HAS_AUDIO in batch:  # 16-bit floats would add audible noise
            continue
        if is_floating_array(value):
            row_keys = sample_keys
            if len(value) != len(sample_keys) and edges_key(key) in batch:  # a pack has a row for each token
                row_keys = np.repeat(sample_keys, np.diff(batch[edges_key(key)])).tolist()
            batch[key] = _cast(key, value, dtype, row_keys, allocate)
        elif isinstance(value, list) and is_floating_array(value[0]):
            batch[key] = [
                _cast(key, array[None], dtype, [sample_key], allocate)[0]
                for array, sample_key in zip(value, sample_keys, strict=True)
            ]


def _cast(key: str, array: np.ndarray, dtype: str, row_keys: Sequence[str], allocate: Allocate) -> np.ndarray:
    target = npy.BFLOAT16 if dtype == "bfloat16" else np.dtype(dtype)
    if array.dtype == target:
        return array
    out = allocate(array.shape, target)
    # torch converts 16-bit floats ten times as fast as numpy.
    npy.to_tensor(out).copy_(npy.to_tensor(array))
    can_overflow = dtype == "float16" or array.itemsize == 8
    if can_overflow and npy.non_finite(out):
        row = next(i for i, values in enumerate(out) if npy.non_finite(np.asarray(values)))
        raise WdsgenError(
            f"Sample {row_keys[row]!r}: {key} is not finite in {dtype}. Decode to a dtype with more range."
        )
    return out
