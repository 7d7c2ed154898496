"""Runs of samples whose tensors have the same shapes. With them, a plan needs no column of every sample."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence

import numpy as np

from wdsgen.codecs.fields import TENSOR, Field
from wdsgen.codecs.tensor.codec import PADDED, dimension_column
from wdsgen.codecs.variants import split_tags

_SHORTEST = 32
"""Runs are kept only if they have this many rows on average, as the manifest must stay small."""


def varying_columns(fields: Iterable[Field]) -> list[str]:
    """The catalog's columns for those dimensions of the unpadded tensors that differ between samples."""
    names = []
    for field in fields:
        (key, tags), shape = split_tags(field.key), field.shape or ()
        if field.codec is TENSOR and key not in PADDED and (not tags or tags.endswith("px")):
            names += [
                dimension_column(key, i, len(shape)) + tags for i, size in enumerate(shape) if size is None
            ]
    return names


def find_runs(columns: Sequence[np.ndarray]) -> np.ndarray:
    """int32 [runs, 1 + columns]: each run's length, and then its values."""
    differs = np.any([column[1:] != column[:-1] for column in columns], axis=0)
    firsts = np.flatnonzero(np.concatenate([[True], differs]))
    lengths = np.diff(firsts, append=len(columns[0]))
    return np.stack([lengths, *(column[firsts] for column in columns)], axis=1).astype("<i4")


def encode_runs(parts: Iterable[Sequence[np.ndarray]], rows: int) -> str | None:
    """The runs of some columns, given a stretch of rows at a time. None if they are too short to keep."""
    found, room = [], rows // _SHORTEST
    for columns in parts:
        found.append(find_runs(columns))
        if (room := room - len(found[-1])) < 0:
            return None
    return b64encode(np.concatenate(found).tobytes()).decode()


def decode_runs(text: str, columns: int) -> np.ndarray:
    return np.frombuffer(b64decode(text), "<i4").reshape(-1, 1 + columns)
