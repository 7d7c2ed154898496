"""What a value that `add` is given becomes, a score or a field, and whether the set can take it."""

import json
import math
import numbers
from collections.abc import Collection, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.caption_lists import CAPTIONS, with_caption_replaced, with_captions
from wdsgen.codecs.fields import decode_value, parse_field_name
from wdsgen.codecs.image.codec import SUFFIXES
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import is_variant, split_tags
from wdsgen.format.producers import BY, HAND
from wdsgen.read.columns import INDEX_COLUMNS
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.trainers.subset import MOST_REPEATS
from wdsgen.write.sample import Sample

_WHOLE_NAMES = ("cls", "txt", "json", *SUFFIXES)
_USUAL_NAMES = {"caption": "caption.txt", "image": "jpg", "loss_mask": "loss_mask.png", "meta": "json"}
_SUFFIXES = ("npy", "pt", "pth", "id", "gz", *_WHOLE_NAMES)
_PAIRS = (("text", "mask"), ("latents", "latents_std"))
"""The two of a pair must agree in shape."""
REPEATS = "repeats"
LISTING = "\0metadata"
"""Among a sample's values: its metadata with its new list of captions."""


def as_sample(values: Mapping[str, Any], table: Table) -> Sample:
    """The fields and the columns that these values make. Each means what it would have meant in a source."""
    sample, stored = Sample({}), table.schema.member_names
    for name, value in values.items():
        if value is None:
            continue
        if name == LISTING:
            sample.fields[stored.get("meta", "json")] = value
        elif name == CAPTIONS:
            sample.columns[BY + CAPTIONS] = HAND
        elif name == REPEATS:
            sample.columns[REPEATS] = check_repeats(value)
        elif name == "cls":
            sample.fields[stored.get("cls", "cls")] = _class_number(value, table.manifest.classes)
        elif (score := as_score(name, value)) is not None:
            sample.columns[SCORE + name] = score
        else:
            sample.fields.update([as_field(name, value, stored)])
    return sample


def value_name(name: str) -> str:
    """The batch key or the score that a value of this name becomes."""
    return name if is_score_name(name) or name in _USUAL_NAMES else parse_field_name(name)[0]


def touches_captions(values: Mapping[str, Any], stored: Collection[str]) -> bool:
    names = {value_name(name) for name, value in values.items() if value is not None}
    return CAPTIONS in names or ("caption" in names and "meta" in stored)


def settle_captions(
    values: Mapping[str, Any], stored: Mapping[str, Any], names: Mapping[str, str]
) -> dict[str, Any]:
    """The values, with a caption and a list that agree. `stored` has the sample's caption and metadata."""
    old, meta = (
        decode_value(names[key], stored[names[key]]) if names.get(key) in stored else None
        for key in ("caption", "meta")
    )
    given = {value_name(name): value for name, value in values.items() if value is not None}
    if CAPTIONS not in given:
        is_text = isinstance(given["caption"], str)  # anything else is refused as it is stored
        return {**values, LISTING: with_caption_replaced(meta, old, given["caption"]) if is_text else None}
    listed = _caption_list(given[CAPTIONS])
    if "caption" in given:
        listed = list(dict.fromkeys([given["caption"], *listed]))
    others = {name: value for name, value in values.items() if value_name(name) not in ("caption", CAPTIONS)}
    return others | {"caption": listed[0], CAPTIONS: listed, LISTING: with_captions(meta, listed)}


def _caption_list(value: Any) -> list[str]:
    """A cell of a CSV file has its list as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value) if value.lstrip().startswith("[") else value
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(one, str) for one in listed):
        raise WdsgenError(f"captions must be a list of texts, not {value!r:.100}")
    return list(listed)


def check_repeats(value: Any) -> int:
    number = None if isinstance(value, bool) else as_score(REPEATS, value)
    if number is None or number % 1 or not 0 <= number <= MOST_REPEATS:
        raise WdsgenError(f"repeats must be a whole number from 0 to {MOST_REPEATS:,}, not {value!r:.100}")
    return int(number)


def _class_number(value: Any, classes: list[str] | None) -> Any:
    """A class is given by its number or by its name."""
    if not isinstance(value, str) or not classes:
        return value
    if value not in classes:
        raise WdsgenError(f"the set has no class {value!r}. It has {', '.join(classes[:20])}")
    return classes.index(value)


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
            split_tags(key)[0]: "it has variants, which would not follow"
            for key in stored
            if is_variant(key) and split_tags(key)[0] != "caption"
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
