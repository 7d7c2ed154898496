"""What a member's name means: its batch key, its kind, and how its bytes become a value."""

import io
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from wdsgen.codecs import npy
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.npy import Buffer
from wdsgen.runtime.errors import WdsgenError, cause_of

CAPTION = "caption.txt"
LOSS_MASK = "loss_mask.png"
GROUP = "group.id"
ROWS = "rows.json"
"""Marks a record that stacks several samples."""

KNOWN_SCORES = ("hpsv2", "hpsv3", "image_reward", "pick_score", "clip_score")
_IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp")


class Kind(IntEnum):
    """In the order of a record's members. Tensors lead, so that they lie alike throughout a bucket."""

    TENSOR = 0
    INTEGER = 1
    IMAGE = 2
    LOSS_MASK = 3
    TEXT = 4
    JSON = 5
    BYTES = 6


@lru_cache(1024)
def parse_field_name(name: str) -> tuple[str, Kind]:
    """A member's batch key and kind."""
    stem, _, suffix = name.removesuffix(".gz").rpartition(".")
    if suffix in ("npy", "pth", "pt"):
        return stem or suffix, Kind.TENSOR
    if suffix in _IMAGE_SUFFIXES and stem in ("", "image"):
        return "image", Kind.IMAGE
    if suffix in _IMAGE_SUFFIXES and stem == "loss_mask":
        return stem, Kind.LOSS_MASK
    if suffix in ("txt", "text"):
        return stem or "caption", Kind.TEXT
    if suffix == "json":
        return stem or "meta", Kind.JSON
    if suffix in ("cls", "id"):
        return stem or suffix, Kind.INTEGER
    return name, Kind.BYTES


@dataclass(frozen=True)
class Field:
    """One field of a split. `shape` has None on the sides that differ between samples."""

    name: str
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Field":
        return cls(
            values["name"], values["dtype"], None if values["shape"] is None else tuple(values["shape"])
        )

    @property
    def key(self) -> str:
        """Its name in a batch."""
        return parse_field_name(self.name)[0]

    def __str__(self) -> str:
        sides = ", ".join("*" if side is None else str(side) for side in self.shape or ())
        return f"{self.name} {self.dtype} [{sides}]" if self.dtype else self.name

    def merged(self, other: "Field") -> "Field":
        if self.shape is None or other.shape is None:
            return self
        shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True))
        return Field(self.name, self.dtype, shape)


def decode_value(name: str, value: Any, limits: Limits = Limits()) -> Any:  # noqa: B008 (frozen)
    """A member's bytes as an array, number, text or JSON value. Images stay encoded.

    A value that an earlier stage has decoded passes through.
    """
    kind = parse_field_name(name)[1]
    try:
        if not isinstance(value, Buffer):
            return npy.to_array(value) if kind is Kind.TENSOR else value
        if name.endswith(".gz") and kind is not Kind.BYTES:
            name, value = name.removesuffix(".gz"), _gunzip(value, limits)
        if kind is Kind.TENSOR:
            return npy.to_array(value if name.endswith("npy") else _load_tensor(value))
        if kind is Kind.TEXT:
            return str(value, "utf-8")
        if kind is Kind.JSON:
            return json.loads(bytes(value))
        return int(bytes(value)) if kind is Kind.INTEGER else bytes(value)
    except (WdsgenError, ValueError, RecursionError, zlib.error) as error:
        raise WdsgenError(f"{name} cannot be used: {cause_of(error)}") from None


def _gunzip(data: Buffer, limits: Limits) -> bytes:
    inflater = zlib.decompressobj(wbits=31)
    plain = inflater.decompress(data, limits.max_array_size + 1)
    limits.check_size("its content", len(plain))
    if not inflater.eof:
        raise WdsgenError("its gzip data is cut")
    return plain


def _load_tensor(data: Buffer) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        raise WdsgenError("it is not a plain tensor, and nothing else is unpickled") from None


def scores_of(meta: Any) -> dict[str, float]:
    """A sample's scores: the numbers in its JSON's "scores", and the well-known ones beside that."""
    if not isinstance(meta, Mapping):
        return {}
    nested = meta["scores"] if isinstance(meta.get("scores"), Mapping) else {}
    found = [*((name, meta[name]) for name in KNOWN_SCORES if name in meta), *nested.items()]
    return {str(name): float(value) for name, value in found if _is_number(value)}


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    return is_real and abs(value) < 1e300 and math.isfinite(value)
