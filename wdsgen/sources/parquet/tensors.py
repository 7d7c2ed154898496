"""FastVideo's columns, in which a tensor X is X_bytes, X_shape and X_dtype."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.stable import stable_form
from wdsgen.write.sample import Sample

_PARTS = ("_bytes", "_shape", "_dtype")
_KEYS = {"vae_latent": "latents", "text_embedding": "text", "text_attention_mask": "mask"}
_DETAILS = ("id", "file_name", "media_type", "width", "height", "num_frames", "duration_sec", "fps")
_FLOATING = ("float16", "bfloat16", "float32", "float64")
_DTYPES = (*_FLOATING, "bool", "uint8", "int8", "int16", "int32", "int64")


@stable_form("TensorColumns", "tensors details")
class TensorColumns(NamedTuple):
    tensors: tuple[str, ...]
    details: tuple[str, ...]
    """The columns that describe the video. They go to `json`."""

    @property
    def names(self) -> list[str]:
        return [*(tensor + part for tensor in self.tensors for part in _PARTS), *self.details]

    def __str__(self) -> str:
        return ", ".join(f"{name} as {_KEYS[name]}" if name in _KEYS else name for name in self.tensors)

    def sample(self, cell: Callable[[str], Any]) -> Sample:
        notes: list[str] = []
        arrays = {}
        for name in self.tensors:
            data, shape, dtype = (cell(name + part) for part in _PARTS)
            if data:  # empty bytes stand for a tensor that the set does not have
                arrays[_KEYS.get(name, name.lower())] = _tensor(name, data, shape, dtype, notes)
        if "vae_latent" in self.tensors and "latents" not in arrays and "trajectory_latents" not in arrays:
            raise WdsgenError("its vae_latent_bytes is empty")
        details = {name: value for name in self.details if (value := cell(name)) is not None}
        fields = {f"{key}.npy": array for key, array in _in_our_shapes(arrays).items()}
        return Sample(
            fields | {"json": details},
            details.get("id"),
            notes=notes,
            hash_order="* __key__ json caption.txt",
        )


def tensor_columns(names: Collection[str]) -> TensorColumns | None:
    """FastVideo's columns among these names, or None for a table of another layout."""
    stems = (name.removesuffix("_bytes") for name in names if name.endswith("_bytes"))
    tensors = tuple(stem for stem in stems if all(stem + part in names for part in _PARTS))
    details = tuple(name for name in _DETAILS if name in names)
    return TensorColumns(tensors, details) if _KEYS.keys() & set(tensors) else None


def _tensor(name: str, data: Any, shape: Any, dtype: Any, notes: list[str]) -> np.ndarray:
    dtype = str(dtype).removeprefix("torch.")
    if not isinstance(data, bytes):
        raise WdsgenError(f"its {name}_bytes holds {type(data).__name__}, not bytes")
    if dtype not in _DTYPES:
        raise WdsgenError(f"its {name}_dtype is {dtype[:80]!r}, and must be one of {', '.join(_DTYPES)}")
    if not isinstance(shape, list) or len(shape) > 8 or not all(type(n) is int and n > 0 for n in shape):
        raise WdsgenError(f"its {name}_shape is {repr(shape)[:80]}, which is no shape")
    values = math.prod(shape)
    needed = values * npy.item_size(dtype)
    # FastVideo's own loader reads float32 whatever the column says, so such files are in use.
    if len(data) != needed and len(data) == 4 * values and dtype in _FLOATING:
        notes.append(f"values of {name} read as the float32 that they are, and not as {dtype}")
        dtype = "float32"
    elif len(data) != needed:
        raise WdsgenError(f"its {name} has {len(data):,} bytes, and {dtype} {shape} takes {needed:,}")
    return np.frombuffer(data, npy.BFLOAT16 if dtype == "bfloat16" else dtype).reshape(shape)


def _in_our_shapes(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays without a batch dimension of 1, and with a picture as a clip of one frame."""
    for key, rank in {"latents": 4, "text": 2, "mask": 1}.items():
        if key in arrays and arrays[key].shape[:-rank] == (1,):
            arrays[key] = arrays[key][0]
    if (latents := arrays.get("latents")) is not None:
        if latents.ndim not in (3, 4):
            raise WdsgenError(f"its vae_latent must have shape [C, T, H, W], not {list(latents.shape)}")
        arrays["latents"] = latents[:, None] if latents.ndim == 3 else latents
    return arrays
