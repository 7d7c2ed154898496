"""From a sample, as a dict of values, to a record: checked bytes, and the facts that the index keeps."""

import json
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.codecs import images, npy
from wdsgen.codecs.fields import (
    CAPTION,
    GROUP,
    LOSS_MASK,
    ROWS,
    Kind,
    decode_value,
    parse_field_name,
    scores_of,
)
from wdsgen.codecs.limits import LARGEST_RECORD, Limits
from wdsgen.format import tar
from wdsgen.format.stacked import stacked_values
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError, cause_of

_FIELD_NAME = re.compile(r"[a-z0-9_][a-z0-9_.+-]*")
_RESERVED_KEYS = ("valid", "dropped")
_SPECIAL_KEYS = {
    "image": Kind.IMAGE,
    "caption": Kind.TEXT,
    "group": Kind.INTEGER,
    "cls": Kind.INTEGER,
    "rows": Kind.JSON,
}


@dataclass(frozen=True)
class StoreOptions:
    """How values are stored."""

    dtype: str | None = None
    image_format: str | None = None
    """None keeps the format that the field's name gives."""
    max_side: int | None = None
    limits: Limits = field(default_factory=Limits)
    in_place: bool = False
    """The members already lie in someone's tar: they are checked and measured, and not changed."""


@dataclass(slots=True)
class Record:
    key: str
    origins: Sequence[str]
    """One for each row."""
    members: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[str, tuple[np.dtype, tuple[int, ...]]] = field(default_factory=dict)
    """The dtype and shape that each has in one sample."""
    image_size: Size | None = None
    latent_size: Size | None = None
    text_length: int | None = None
    cls: int | None = None
    group: int | None = None
    scores: Sequence[Mapping[str, float]] = ()
    stacked: str | None = None
    notes: list[str] = field(default_factory=list)
    """What a summary should count about it."""

    def packed(self) -> tuple[bytes, dict[str, int]]:
        """The record's part of a tar, and where each member's data starts in it."""
        pieces: list[bytes] = []
        starts, position = {}, 0
        for name in _member_order(tuple(self.members), self.stacked):
            data = self.members[name]
            path = f"{self.key}.{name}".encode()
            if len(path) > tar.LONGEST_NAME:
                raise WdsgenError(f"the name {path.decode()} is longer than a tar's {tar.LONGEST_NAME} bytes")
            pieces += (tar.header(path, len(data)), data, bytes(-len(data) % tar.BLOCK))
            starts[name] = position + tar.BLOCK
            position += tar.BLOCK + len(data) + len(pieces[-1])
        if position > LARGEST_RECORD:
            raise WdsgenError("the sample takes over 4 GiB, which is the format's limit")
        return b"".join(pieces), starts


@lru_cache(64)
def _member_order(names: tuple[str, ...], stacked: str | None) -> list[str]:
    # With the stacked tensor last, all that the rows share is one range.
    return sorted(names, key=lambda name: (name == stacked, parse_field_name(name)[1], name))


def group_id(value: Any) -> int:
    """Numbers stay as they are, and text is hashed. Negative ids are kept for padding."""
    if isinstance(value, str):
        return xxh3_64_intdigest(value.encode("utf-8", "backslashreplace")) >> 1
    return _integer("a group", value, least=0)


def make_record(sample: Mapping[str, Any], key: str, origin: str, encoding: StoreOptions) -> Record:
    """Raises a `WdsgenError` that gives the cause alone; the caller knows the place and the cure."""
    record = Record(key, [origin])
    values = {name: value for name, value in sample.items() if value is not None and name[:2] != "__"}
    if sample.get("__group__") is not None:
        values[GROUP] = group_id(sample["__group__"])
    if not values:
        raise WdsgenError("the sample has no fields")
    if ROWS in values:
        record.stacked, rows, metas = stacked_values(values)
        record.origins = sample.get("__origins__") or [f"{origin}, row {i}" for i in range(len(rows))]
        if len(record.origins) != len(rows):
            raise WdsgenError(f"__origins__ must have an item for each of the record's {len(rows)} rows")
        record.scores = [scores_of(meta) for meta in metas or ()]

    turn = 1
    for given, name, batch_key, kind in _layout(tuple(values), encoding.image_format, encoding.in_place):
        value = values[given]
        if isinstance(value, npy.Buffer):
            encoding.limits.check_size(name, len(value))
        decoded = decode_value(given, value, encoding.limits)
        if kind is Kind.TENSOR:
            data = _store_tensor(record, name, batch_key, decoded, encoding)
        elif kind is Kind.INTEGER:
            number = _integer(name, decoded, least=0 if batch_key == "group" else -(2**63))
            if batch_key in ("cls", "group"):
                setattr(record, batch_key, number)
            data = b"%d" % number
        elif kind is Kind.IMAGE:
            suffix = None if encoding.in_place else name
            data, record.image_size, turn = images.store_image(
                decoded, suffix, encoding.max_side, encoding.limits
            )
            if data is not decoded:
                record.notes.append("images encoded")
        elif kind is Kind.LOSS_MASK:
            data = images.store_mask(decoded, record.image_size, turn, encoding.limits)
        else:
            data = _store_plain(record, name, batch_key, kind, value, decoded)
        record.members[name] = value if encoding.in_place else data
    if len(record.tensors) > 1:
        _check_pairs(record)
    return record


@lru_cache(64)
def _layout(
    names: tuple[str, ...], image_format: str | None, in_place: bool
) -> list[tuple[str, str, str, Kind]]:
    """For each field: the name given, the name to store, the batch key and the kind. Images precede masks."""
    layout: dict[str, tuple[str, str, str, Kind]] = {}
    for given in names:
        batch_key, kind = parse_field_name(given)
        if batch_key in layout:
            raise WdsgenError(f"{layout[batch_key][0]} and {given} would both be {batch_key!r} in a batch")
        if batch_key in _RESERVED_KEYS or _SPECIAL_KEYS.get(batch_key, kind) is not kind:
            raise WdsgenError(
                f"the field {given!r} clashes with the batch key {batch_key!r}; "
                "images are named jpg, png or webp, captions caption.txt, and groups __group__"
            )
        name = given if in_place else _stored_name(given, batch_key, kind, image_format)
        layout[batch_key] = (given, name, batch_key, kind)
    return sorted(layout.values(), key=lambda entry: entry[3])


def _stored_name(given: str, batch_key: str, kind: Kind, image_format: str | None) -> str:
    if not _FIELD_NAME.fullmatch(given):
        raise WdsgenError(f"the field name {given!r} may have only lower-case ASCII letters, digits and _.+-")
    name = given if kind is Kind.BYTES else given.removesuffix(".gz")
    if kind is Kind.IMAGE:
        return image_format or name.rpartition(".")[2].replace("jpeg", "jpg")
    if kind is Kind.TENSOR and not name.endswith("npy"):
        return f"{batch_key}.npy"
    return {
        "caption": CAPTION,
        "group": GROUP,
        "loss_mask": LOSS_MASK if kind is Kind.LOSS_MASK else name,
    }.get(batch_key, name)


def _store_tensor(
    record: Record, name: str, batch_key: str, array: np.ndarray, encoding: StoreOptions
) -> bytes:
    encoding.limits.check_size(batch_key, array.nbytes)
    if fault := npy.non_finite(array):
        raise WdsgenError(f"{batch_key} has {fault}")
    shape = array.shape[1:] if name == record.stacked else array.shape
    if batch_key == "mask" and len(shape) == 1:
        array = array if encoding.in_place else npy.widen(array) != 0
    elif encoding.dtype and npy.is_floating(array.dtype):
        array = npy.cast(array, encoding.dtype)
        if fault := npy.non_finite(array):
            raise WdsgenError(
                f"{batch_key} has {fault} in {encoding.dtype}; choose a --dtype with more range"
            )
    record.tensors[name] = (array.dtype, shape)
    if batch_key == "latents":
        record.latent_size = latent_size(shape)
    elif batch_key == "text":
        if len(shape) != 2 or not shape[0]:
            raise WdsgenError(f"text must have shape [tokens, width], not {list(shape)}")
        record.text_length = shape[0]
    return npy.to_bytes(array)


def latent_size(shape: tuple[int, ...]) -> Size:
    height, width = (1, 1, *shape)[-2:]
    return width, height


def _check_pairs(record: Record) -> None:
    shapes = {parse_field_name(name)[0]: list(shape) for name, (_, shape) in record.tensors.items()}
    if "text" in shapes and shapes.get("mask", shapes["text"][:1]) != shapes["text"][:1]:
        raise WdsgenError(f"mask has shape {shapes['mask']}, and text has {shapes['text'][0]} tokens")
    if "latents" in shapes and shapes.get("latents_std", shapes["latents"]) != shapes["latents"]:
        raise WdsgenError(f"latents_std has shape {shapes['latents_std']}, and latents {shapes['latents']}")


def _store_plain(record: Record, name: str, batch_key: str, kind: Kind, value: Any, decoded: Any) -> bytes:
    if batch_key == "meta" and not record.stacked:
        record.scores = [scores_of(decoded)]
    if batch_key == "caption" and isinstance(decoded, str) and not decoded.strip():
        record.notes.append("empty captions")
    try:
        if kind is Kind.JSON:
            return json.dumps(decoded, separators=(",", ":"), default=_json_value).encode()
        if isinstance(decoded, str):
            return decoded.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise WdsgenError(f"{name} cannot be stored: {cause_of(error)}") from None
    if kind is Kind.BYTES and isinstance(decoded, bytes):
        return decoded
    suffix = name.rpartition(".")[2]
    if kind is Kind.BYTES and suffix in images.FORMATS:
        with images.reading_image(name):
            return images.encode_image(images.open_image(value), suffix)
    raise WdsgenError(
        f"{name} cannot hold a {type(value).__name__}; "
        "a field's suffix gives its type: .npy, .txt, .json, .cls"
    )


def _json_value(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return value.tolist()


def _integer(name: str, value: Any, least: int) -> int:
    if type(value) is not int and (isinstance(value, np.ndarray) or npy.is_tensor(value)):
        value = value.item() if value.reshape(-1).shape[0] == 1 else value
    if not isinstance(value, int | numbers.Integral) or not least <= int(value) < 2**63:
        raise WdsgenError(
            f"{name} must be a whole number{' of 0 or more' if least == 0 else ''}, not {value!r}"
        )
    return int(value)
