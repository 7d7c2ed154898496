"""Whole numbers, such as a class or a group, stored as decimal digits."""

import numbers
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Codec, Column, Description, StoreOptions
from wdsgen.codecs.tensor import npy
from wdsgen.runtime.errors import WdsgenError

GROUP = "group.id"


def group_id(value: Any) -> int:
    """Numbers stay as they are, and text is hashed. Negative ids are kept for padding."""
    if isinstance(value, str):
        return xxh3_64_intdigest(value.encode("utf-8", "backslashreplace")) >> 1
    return _checked("a group", value, least=0)


class IntegerCodec(Codec):
    kind = "integer"
    is_text = True

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return (stem or suffix) if suffix in ("cls", "id") else None

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        return GROUP if key == "group" else name

    def decode(self, name: str, data: npy.Buffer) -> int:
        return int(bytes(data))

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        number = _checked(name, value, least=0 if key == "group" else -(2**63))
        if key in ("cls", "group"):
            about.columns[key] = number
        return b"%d" % number

    def column(self, key: str, batch: BatchOptions) -> Column:
        return IntegerColumn(key, batch)


class IntegerColumn(ArrayColumn):
    def put(self, row: int, value: Any) -> None:
        if not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**63:
            raise WdsgenError(f"{self.key} must be a whole number, not {value!r}")
        self.array((), np.dtype(np.int64))[row] = value


def _checked(name: str, value: Any, least: int) -> int:
    if type(value) is int and least <= value < 2**63:
        return value
    if isinstance(value, np.ndarray) or npy.is_tensor(value):
        value = value.item() if value.reshape(-1).shape[0] == 1 else value
    if not isinstance(value, int | numbers.Integral) or not least <= int(value) < 2**63:
        wanted = "a whole number of 0 or more" if least == 0 else "a whole number"
        raise WdsgenError(f"{name} must be {wanted}, not {value!r}")
    return int(value)
