"""JSON values. The numbers in a sample's `json` are also columns of the index."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import BatchOptions, Codec, Column, Description, StoreOptions
from wdsgen.codecs.tags.exif import strip_json
from wdsgen.codecs.tensor import npy
from wdsgen.runtime.errors import WdsgenError, cause_of

KNOWN_SCORES = ("hpsv2", "hpsv3", "image_reward", "pick_score", "clip_score")
SCORE = "score:"
"""The prefix of a score's column."""
META = "meta:"
"""The prefix of the column of any other number at the top of the metadata."""
ROUNDED_FROM = 2**53
"""The index holds numbers as float64, in which neighbouring whole numbers from this one up are equal."""

_SCORE_NAMES = {*KNOWN_SCORES, "scores"}
_MAPPINGS = (dict, Mapping)
"""`dict` is listed because `isinstance` finds it faster than `Mapping`."""
_REALS = (float, np.integer, np.floating)
_LARGEST = 1e300
_NUMERAL = re.compile(r"[-+]?(\d{1,18}\.?\d*|\.\d+)([eE][-+]?\d\d?)?", re.ASCII)
_WHOLE_NUMERAL = re.compile(r"[-+]?\d{1,300}(\.0*)?", re.ASCII)


class JsonCodec(Codec):
    kind = "json"
    is_text = True

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return (stem or "meta") if suffix == "json" else None

    def decode(self, name: str, data: npy.Buffer) -> Any:
        return json.loads(bytes(data))

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        if key == "meta" and options.strips_tags and (stripped := strip_json(value)) is not value:
            value = stripped
            about.notes.append("EXIF texts stripped of tags")
        if name == "json" and about.stacked:
            about.row_columns = [columns_of(meta) for meta in value]
        elif key == "meta":
            about.columns.update(columns_of(value))
        try:
            return _ENCODER.encode(value).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise WdsgenError(f"{name} cannot be stored: {cause_of(error)}") from None

    def column(self, key: str, batch: BatchOptions) -> Column:
        return JsonColumn(key, batch)


class JsonColumn(Column):
    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        for row in rows.tolist():
            self.put(row, None)
        return True


def scores_of(meta: Any) -> dict[str, float]:
    """A sample's scores: the numbers in its JSON's "scores", and any of `KNOWN_SCORES` at its top."""
    if not isinstance(meta, Mapping):
        return {}
    scores = {name: float(meta[name]) for name in KNOWN_SCORES if name in meta and _is_number(meta[name])}
    if (nested := meta.get("scores")) and isinstance(nested, Mapping):
        scores |= {str(name): float(value) for name, value in nested.items() if _is_number(value)}
    return scores


def columns_of(meta: Any) -> dict[str, float]:
    """The catalog's values for a sample's JSON: its scores, and its other numbers."""
    if not isinstance(meta, _MAPPINGS):
        return {}
    has_scores = not _SCORE_NAMES.isdisjoint(meta)
    columns = {SCORE + name: value for name, value in scores_of(meta).items()} if has_scores else {}
    for name, value in meta.items():
        # A CSV file's numbers arrive as text.
        is_numeric = _NUMERAL.fullmatch(value) if isinstance(value, str) else _is_number(value)
        if is_numeric and f"{SCORE}{name}" not in columns and str(name).isprintable():
            columns[f"{META}{name}"] = float(value)
    return columns


def whole_number_of(meta: Any, name: str, rounded: float) -> int | float:
    """All the digits of the score or number `name`, which the catalog holds as `rounded`.

    Returns `rounded` if the sample's JSON has no whole number of that name which rounds to it.
    """
    if not isinstance(meta, Mapping):
        return rounded
    scores = meta.get("scores")
    for value in (scores.get(name) if isinstance(scores, Mapping) else None, meta.get(name)):
        if isinstance(value, str) and _WHOLE_NUMERAL.fullmatch(value):
            value = int(value.partition(".")[0])
        if isinstance(value, int) and _is_number(value) and float(value) == rounded:
            return value
    return rounded


def _is_number(value: Any) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool) and abs(value) < _LARGEST
    return isinstance(value, _REALS) and abs(float(value)) < _LARGEST  # false for NaN


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return value.tolist()


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_as_list)
