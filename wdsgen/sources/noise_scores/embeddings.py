"""The text embedding and mask in the dict that a diffusers pipeline's `encode_prompt` was saved to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.sample import Sample

_KEY, _MASK_KEY = "prompt_embeds", "prompt_attention_mask"


class TextModel(NamedTuple):
    """None leaves a matter to the file."""

    key: str | None = None
    mask_key: str | None = None
    """Empty for a model that has no mask."""
    length: int | None = None
    width: int | None = None


MODELS = {
    "sdxl": TextModel(_KEY, "", 77, 2048),
    "dreamshaper": TextModel(_KEY, "", 77, 2048),
    "hunyuan_dit": TextModel(f"{_KEY}_2", f"{_MASK_KEY}_2", 256, 2048),
    "pixart_sigma": TextModel(_KEY, _MASK_KEY, 300, 4096),
    "sana_sprint": TextModel(_KEY, _MASK_KEY, 300, 2304),
}


def text_fields(values: Any, model: TextModel, limits: Limits) -> Sample:
    if not isinstance(values, Mapping):
        raise WdsgenError(f"it holds a {type(values).__name__}, not a dict of embeddings")
    # Of the known models, only Hunyuan-DiT has a second encoder's output, and that is the one to take.
    key = model.key or (f"{_KEY}_2" if values.get(f"{_KEY}_2") is not None else _KEY)
    mask_key = _MASK_KEY + ("_2" if key.endswith("_2") else "") if model.mask_key is None else model.mask_key
    if values.get(key) is None:
        present = ", ".join(str(name) for name, value in values.items() if value is not None) or "nothing"
        raise WdsgenError(f"it has no {key}, only {present}; see --model-type and --embedding-key")
    text, notes = finite_array(key, values[key], "LD", limits), []
    if model.width not in (None, text.shape[1]):
        raise WdsgenError(f"{key} is {text.shape[1]} wide, not {model.width}; check --model-type")
    if values.get(mask_key) is None:
        mask = np.ones(len(text), bool)
        if mask_key:
            notes.append("missing text masks taken as all true")
    else:
        mask = npy.widen(finite_array(mask_key, values[mask_key], "L", limits)) != 0
    if len(mask) != len(text):
        raise WdsgenError(f"{mask_key} has {len(mask)} tokens, and {key} has {len(text)}")

    length = model.length or len(text)
    if mask[length:].any():
        notes.append(f"texts cut to {length} tokens")
    return Sample({"text.npy": _fitted(text, length), "mask.npy": _fitted(mask, length)}, notes=notes)


def finite_array(name: str, value: Any, sides: str, limits: Limits) -> np.ndarray:
    """One sample's tensor, with a side for each letter. It may have been saved as a batch of one."""
    try:
        array = npy.to_array(value)
    except WdsgenError as error:
        raise WdsgenError(f"{name} cannot be used: {error}") from None
    if array.ndim == len(sides) + 1 and len(array) == 1:
        array = array[0]
    if array.ndim != len(sides) or not array.size:
        wanted = ",".join(sides)
        raise WdsgenError(f"{name} must have shape [{wanted}] or [1,{wanted}], not {list(array.shape)}")
    limits.check_size(name, array.nbytes)
    if fault := npy.non_finite(array):
        raise WdsgenError(f"{name} has {fault}")
    return array


def _fitted(array: np.ndarray, length: int) -> np.ndarray:
    fitted = np.zeros((length, *array.shape[1:]), array.dtype)
    fitted[: len(array)] = array[:length]
    return fitted
