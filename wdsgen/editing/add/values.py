"""What a value that `add` is given becomes, a score or a field, and whether the set can take it."""

import math
import numbers
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.image.codec import SUFFIXES
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import is_variant, split_tags
from wdsgen.read.columns import INDEX_COLUMNS
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError

_WHOLE_NAMES = ("cls", "txt", "json", *SUFFIXES)
_USUAL_NAMES = {"caption": "caption.txt", "image": "jpg", "loss_mask": "loss_mask.png", "meta": "json"}
_SUFFIXES = ("npy", "pt", "pth", "id", "gz", *_WHOLE_NAMES)
_PAIRS = (("text", "mask"), ("latents", "latents_std"))
"""The two of a pair must agree in shape."""


def is_score_name(name: str) -> bool:
    """Whether a number under this name is a score. A name such as depth.npy or cls is always a field's."""
    return name not in _USUAL_NAMES and name.rpartition(".")[2] not in (
        _SUFFIXES if "." in name else _WHOLE_NAMES
    )


def as_score(name: str, value: Any) -> float | None:
    """The value as a score, or None if it is a field's."""
    if isinstance(value, np.ndarray) and value.shape in ((), (1,)) and value.dtype.kind not in "OSU":
        value = npy.widen(value).item()
    if not (is_score_name(name) and isinstance(value, numbers.Real | np.bool_)):
        return None
    if not math.isfinite(value):
        raise WdsgenError(f"{name} is {value}, and a score must be finite (None gives a sample no value)")
    check_digits(name, value)
    return float(value)


def check_digits(name: str, value: Any) -> None:
    """Refuse a whole number that a score would round, since it would then equal its neighbours."""
    is_whole = isinstance(value, numbers.Integral | Decimal) and value == int(value)
    if is_whole and int(value) != float(value):
        raise WdsgenError(
            f"{name} is {value}, which has more digits than a score can hold. "
            f"To store ids exactly, give them as text under the name {name}.txt"
        )


def as_field(name: str, value: Any, stored: Mapping[str, str]) -> tuple[str, Any]:
    """A field's name in the tar, and its value. `stored` has the names of the set's own, by batch key."""
    if isinstance(value, list) and value and _is_numeric(value):
        value = np.array(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
    if "." not in name and name not in _WHOLE_NAMES:
        kinds = {str: ".txt", np.ndarray: ".npy", bytes: "", Image.Image: ".png"}
        suffix = next((suffix for kind, suffix in kinds.items() if isinstance(value, kind)), ".json")
        name = stored.get(name) or _USUAL_NAMES.get(name, name + suffix)
    return name, value


def _is_numeric(values: list[Any]) -> bool:
    try:
        return np.array(values).dtype.kind in "biuf"
    except ValueError:  # its rows differ in length
        return False


def check_names(table: Table, scores: Collection[str], keys: Collection[str]) -> None:
    """Refuse scores and fields, by batch key, that the split cannot take."""
    stored = table.schema.member_names
    for name in scores:
        if name in INDEX_COLUMNS or name in stored or name in keys or not (name and name.isprintable()):
            raise WdsgenError(
                f"A score cannot be named {name!r} in {table}. Rename it, or leave it out with --fields."
            )
    stacked = table.fragments[0].groups[0].layout.stacked
    fixed = {
        "meta": "a sample's json stays as it was written, so give each value a name of its own",
        "group": "a group's samples must be written together",
        "rows": "it marks stacked records",
        parse_field_name(stacked or "rows.json")[0]: "its samples are stacked in records",
        **{
            split_tags(key)[0]: "it has variants, which would not follow" for key in stored if is_variant(key)
        },
        **{
            name.removeprefix(SCORE): "a score has that name"
            for name in table.catalog.names
            if name.startswith(SCORE)
        },
        **({"image": "encode has cropped its pictures"} if "image_width" in table.catalog.names else {}),
    }
    for pair in _PAIRS:
        for key, other in (pair, pair[::-1]):
            if other in stored and other not in keys:
                fixed.setdefault(key, f"it must fit the sample's {other}, so give both")
    for key in keys:
        if cause := fixed.get(key) or (is_variant(key) and "only encode makes variants"):
            raise WdsgenError(f"add cannot write {key} to {table}: {cause}. The set is as it was.")
