"""Fields of no known kind, which are stored and delivered as bytes. Pictures and videos lose their tags."""

from typing import Any

from wdsgen.codecs.base import Codec, Description, StoreOptions, wrong_type
from wdsgen.codecs.image import images
from wdsgen.codecs.tags.strip import strip_picture, strip_video
from wdsgen.codecs.text import utf8

_PICTURE_SUFFIXES = ("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp")
_VIDEO_SUFFIXES = ("mp4", "m4v", "m4a", "mov", "3gp", "mkv", "webm")


class BytesCodec(Codec):
    kind = "bytes"

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return None  # it takes what no other codec does, under the field's whole name

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        suffix = name.rpartition(".")[2]
        if isinstance(value, bytes):
            if options.strips_tags and suffix in _PICTURE_SUFFIXES:
                return strip_picture(value, about.notes)
            if options.strips_tags and suffix in _VIDEO_SUFFIXES:
                return bytes(strip_video(value, about.notes) or value)
            return value
        if isinstance(value, str):
            return utf8(name, value)
        if suffix not in images.FORMATS:
            raise wrong_type(name, value)
        with images.reading_image(name):
            return images.encode_image(images.open_image(value), suffix)
