"""Text, such as the caption, stored as UTF-8."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import BatchOptions, Codec, Column, Description, StoreOptions, wrong_type
from wdsgen.codecs.tensor import npy
from wdsgen.runtime.errors import WdsgenError, cause_of

CAPTION = "caption.txt"


class TextCodec(Codec):
    kind = "text"
    is_text = True
    names_are_interchangeable = True

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return (stem or "caption") if suffix in ("txt", "text") else None

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        return CAPTION if key == "caption" else name

    def decode(self, name: str, data: npy.Buffer) -> str:
        return str(data, "utf-8")

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        if not isinstance(value, str):
            raise wrong_type(name, value)
        if key == "caption":
            about.columns["caption"] = value
            if not value.strip():
                about.notes.append("empty captions")
        return utf8(name, value)

    def stand_in(self, key: str, about: Description) -> bytes | None:
        if key != "caption":
            return None
        about.notes.append("missing captions")
        about.columns["caption"] = ""
        return b""

    def column(self, key: str, batch: BatchOptions) -> Column:
        return CaptionColumn(key, batch) if key == "caption" else Column(key, batch)


class CaptionColumn(Column):
    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        for row in rows.tolist():
            self.put(row, "")
        return True


def utf8(name: str, text: str) -> bytes:
    try:
        return text.encode()
    except ValueError as error:  # a lone surrogate
        raise WdsgenError(f"{name} cannot be stored: {cause_of(error)}") from None
