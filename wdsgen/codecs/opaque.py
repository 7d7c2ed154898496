"""Fields of no known kind, which are stored and delivered as the bytes that were given."""

from typing import Any

from wdsgen.codecs.base import Codec, Description, StoreOptions, wrong_type
from wdsgen.codecs.image import images
from wdsgen.codecs.text import utf8


class BytesCodec(Codec):
    kind = "bytes"

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return None  # it takes what no other codec does, under the field's whole name

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        if isinstance(value, bytes):
            return value
        if isinstance(value, str):
            return utf8(name, value)
        suffix = name.rpartition(".")[2]
        if suffix not in images.FORMATS:
            raise wrong_type(name, value)
        with images.reading_image(name):
            return images.encode_image(images.open_image(value), suffix)
