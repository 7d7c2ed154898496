"""The null conditioning: what a sample's text becomes when it is dropped."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.format.manifest import Manifest
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

Null = dict[str, np.ndarray]
"""By batch key. With "text" there is always a "mask"."""

_ALIASES = {
    "text_embeddings": "text",
    "prompt_embeds": "text",
    "text_mask": "mask",
    "prompt_attention_mask": "mask",
    "pooled_prompt_embeds": "pooled",
}


def make_null(given: Any) -> Null:
    """From a tensor [L,D] or [1,L,D], or a dict of one sample's conditioning."""
    values = given if isinstance(given, Mapping) else {"text": given}
    null = {}
    for name, value in values.items():
        key = _ALIASES.get(name, str(name).removesuffix(".npy"))
        if value is None or isinstance(value, str) or not key.isidentifier():
            continue
        try:
            array = npy.to_array(value)
        except WdsgenError as error:
            raise WdsgenError(f"The null's {key} cannot be used: {error}.") from None
        if fault := npy.non_finite(array):
            raise WdsgenError(f"The null's {key} has {fault}. Encode the empty prompt again.")
        has_batch_dimension = array.ndim == {"text": 3, "mask": 2, "pooled": 2}.get(key) and len(array) == 1
        null[key] = (array[0] if has_batch_dimension else array).copy()
    if not null.keys() & {"text", "pooled", "cls", "label"}:
        raise WdsgenError(
            f"The null has none of text, text_embeddings, pooled and cls; it has {list(values)}."
        )
    if "text" in null:
        shape = null["text"].shape
        if len(shape) != 2 or not shape[0]:
            raise WdsgenError(f"The null's text must have shape [L, D] or [1, L, D], not {list(shape)}.")
        mask = null["mask"] = npy.widen(null.get("mask", np.ones(shape[0]))) != 0
        if mask.shape != shape[:1]:
            raise WdsgenError(
                f"The null's mask has shape {list(mask.shape)}, and its text has {shape[0]} tokens."
            )
        mask[0] |= not mask.any()  # attention over no token at all gives NaN
    return null


def check_null(null: Null, text_width: int | None) -> None:
    if "text" in null and text_width not in (None, null["text"].shape[1]):
        raise WdsgenError(
            f"The null's text is {null['text'].shape[1]} wide, and the samples' text is {text_width} wide. "
            "Encode the empty prompt with the same model."
        )


def same_null(a: Null, b: Null) -> bool:
    return a.keys() == b.keys() and all(npy.to_bytes(a[key]) == npy.to_bytes(b[key]) for key in a)


def write_null(root: Location, folder: str, null: Null) -> dict[str, SideFile]:
    return {key: write_side_bytes(root, folder, "null.npy", npy.to_bytes(null[key])) for key in sorted(null)}


def read_null(root: Location, manifest: Manifest, cache: Cache | None = None) -> Null:
    return {
        key: npy.to_array(SideFileReader(root, entry, cache).read()) for key, entry in manifest.null.items()
    }
