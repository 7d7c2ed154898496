"""Text embeddings in 8 bits a value.

They are stored as one `.npy` with a record for each token: its `values` as int8, and the `scales` of equal
runs of them, in the floating dtype that they are read in. A value stands for value / 127 × its run's scale.
A language model has a few channels that are hundreds of times larger than the rest, and one scale for a
whole token would round all others to zero.
"""

import math
from typing import Any

import numpy as np

from wdsgen.codecs.tensor import npy

_RUN = 32
_SHORTEST_RUN = 16
_HEADER = b"{'descr': [('scales'"


def packed(text: np.ndarray) -> np.ndarray:
    """From floats [L,D] to L records. Packing what was unpacked gives the same records again."""
    if npy.is_packed(text.dtype) or npy.non_finite(text):  # the writer names that fault
        return text
    width = math.prod(text.shape[1:])
    run = math.gcd(width, _RUN)
    runs = npy.widen(text).astype(np.float32).reshape(len(text), -1, run if run >= _SHORTEST_RUN else width)
    scales = np.abs(runs).max(axis=2)
    values = np.rint(runs / np.where(scales, scales, 1)[..., None] * 127).astype(np.int8)
    return _records(npy.cast(scales, npy.dtype_name(text.dtype)), values.reshape(text.shape))


def unpacked(records: np.ndarray) -> np.ndarray:
    scales, values = records["scales"], records["values"]
    runs = values.reshape(*scales.shape, -1) * (npy.widen(scales).astype(np.float32) / 127)[..., None]
    return npy.cast(runs.reshape(values.shape), npy.dtype_name(scales.dtype))


def still_packed(data: npy.Buffer) -> Any:
    """The records in a member's bytes, so that a copy of it stays as small. Other bytes are unchanged."""
    return npy.from_bytes(data) if data[10:30] == _HEADER else data


def cast(records: np.ndarray, name: str) -> np.ndarray:
    """Records that are read in the named dtype."""
    return _records(npy.cast(records["scales"], name), records["values"])


def _records(scales: np.ndarray, values: np.ndarray) -> np.ndarray:
    records = np.empty(
        len(values), [("scales", scales.dtype, scales.shape[1:]), ("values", np.int8, values.shape[1:])]
    )
    records["scales"], records["values"] = scales, values
    return records
