"""The list of codecs, and the codec that each field has."""

import gzip
import io
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from wdsgen.codecs.base import Codec, Description
from wdsgen.codecs.image.codec import PictureCodec
from wdsgen.codecs.image.further import AlignedCodec, ReferenceCodec
from wdsgen.codecs.image.loss_mask import LOSS_MASK, LossMaskCodec
from wdsgen.codecs.integer import GROUP, IntegerCodec
from wdsgen.codecs.limits import ANY_STORED, Limits
from wdsgen.codecs.metadata import KNOWN_SCORES, JsonCodec, scores_of
from wdsgen.codecs.opaque import BytesCodec
from wdsgen.codecs.tensor.codec import TensorCodec
from wdsgen.codecs.tensor.npy import Buffer
from wdsgen.codecs.text import CAPTION, TextCodec
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.codec import VideoCodec
from wdsgen.codecs.video.controls import ControlCodec
from wdsgen.runtime.errors import WdsgenError, cause_of

__all__ = ["CAPTION", "GROUP", "KNOWN_SCORES", "LOSS_MASK", "scores_of"]

ROWS = "rows.json"
"""Marks a record that stacks several samples."""
UNUSABLE = (WdsgenError, ValueError, RecursionError, zlib.error)
"""What a codec raises for a value that it cannot decode or accept."""
_GZIP_STEP = 1 << 20
_KEPT_WHILE_MEASURING = 1 << 25

TENSOR = TensorCodec()
INTEGER = IntegerCodec()
IMAGE = PictureCodec()
VIDEO = VideoCodec()
ALIGNED = AlignedCodec()
CONTROL = ControlCodec()
REFERENCE = ReferenceCodec()
TEXT = TextCodec()
JSON = JsonCodec()
BYTES = BytesCodec()

CODECS = (TENSOR, INTEGER, IMAGE, VIDEO, ALIGNED, CONTROL, REFERENCE, LossMaskCodec(), TEXT, JSON, BYTES)
"""In the order of a record's members. Tensors come first, so that their offsets are equal within a bucket."""


@lru_cache(1024)
def parse_field_name(name: str) -> tuple[str, Codec]:
    """The batch key and the codec that a member's name implies. A variant's key has its tags."""
    stem, _, suffix = name.removesuffix(".gz").rpartition(".")
    stem, tags = split_tags(stem)
    for codec in CODECS:
        # A gzipped video is plain bytes, since it cannot be read in parts.
        if (key := codec.batch_key(stem, suffix)) and (codec not in (VIDEO, CONTROL) or key == name):
            return key + tags, codec
    return name, BYTES


@dataclass(frozen=True)
class Field:
    """One field of a split. `shape` has None for the dimensions that differ between samples."""

    name: str
    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Field":
        shape = values["shape"]
        field = cls(values["name"], values["dtype"], None if shape is None else tuple(shape))
        # Earlier releases stored these as plain bytes.
        was_bytes = field.codec in (VIDEO, CONTROL) or _is_ppm(field.name)
        kinds = (field.kind, BYTES.kind) if was_bytes else (field.kind,)
        if values.get("kind", field.kind) not in kinds:
            raise WdsgenError(
                f"The field {field.name} is of the kind {values['kind']!r}, "
                "which this wdsgen cannot read under that name. Upgrade wdsgen."
            )
        return field

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind, "dtype": self.dtype, "shape": self.shape}

    @property
    def key(self) -> str:
        """The field's name in a batch."""
        return parse_field_name(self.name)[0]

    @property
    def codec(self) -> Codec:
        return parse_field_name(self.name)[1]

    @property
    def kind(self) -> str:
        return self.codec.kind

    @property
    def has_stand_in(self) -> bool:
        """Whether a default is stored for a sample that lacks the field, as for a caption or a loss mask."""
        return self.codec.stand_in(self.key, Description()) is not None

    def __str__(self) -> str:
        sizes = ", ".join("*" if size is None else str(size) for size in self.shape or ())
        return f"{self.name} {self.dtype} [{sizes}]" if self.dtype else self.name

    def mismatch(self, found: "Field") -> str | None:
        """Why `found` cannot have this field's batch key in the same split or mixture, if it cannot."""
        return (TENSOR if found.codec is TENSOR else self.codec).mismatch(self, found)

    def merged(self, other: "Field") -> "Field":
        if self.shape is None or other.shape is None:
            return self
        shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True))
        return Field(self.name, self.dtype, shape)


def stored_fields(listed: Iterable[Mapping[str, Any]]) -> list[Field]:
    """The fields that a manifest lists.

    Earlier releases took a PPM as plain bytes, so it could lie beside a JPEG that now has the same batch key.
    It then stays bytes, under a name that ends in ".bytes".
    """
    fields = list(map(Field.from_json, listed))
    taken = {field.key for field in fields if not _is_ppm(field.name)}
    return [Field(f"{one.name}.bytes") if _is_ppm(one.name) and one.key in taken else one for one in fields]


def _is_ppm(name: str) -> bool:
    return name.removesuffix(".gz").rpartition(".")[2] == "ppm"


def in_member_order(fields: Iterable[Field]) -> list[Field]:
    return sorted(fields, key=lambda field: (CODECS.index(field.codec), field.key))


def merge_fields(fields: Iterable[Field]) -> list[Field]:
    """One field for each batch key, with a shape that covers every given field of that key."""
    merged: dict[str, Field] = {}
    for field in dict.fromkeys(fields):
        known = merged.setdefault(field.key, field)
        cause = known.mismatch(field)
        if not cause and field.codec is TENSOR and field.name != known.name:
            cause = f"{field} does not match {known} in other samples"
        if cause:
            raise WdsgenError(cause)
        merged[field.key] = known.merged(field)
    return in_member_order(merged.values())


def decode_value(name: str, value: Any, limits: Limits = ANY_STORED) -> Any:
    """A member's bytes as an array, number, text or JSON value. A decoded value is passed through."""
    codec = parse_field_name(name)[1]
    try:
        if not isinstance(value, Buffer):
            return codec.accept(value)
        if name.endswith(".gz") and codec is not BYTES:
            name, value = name.removesuffix(".gz"), _gunzip(value, limits, codec.is_text)
        if limits is not ANY_STORED:
            codec.check_packed(name, value, limits)
        return codec.decode(name, value)
    except UNUSABLE as error:
        raise unusable(name, error) from None


def unusable(name: str, error: Exception) -> WdsgenError:
    return WdsgenError(f"{name} cannot be used: {cause_of(error)}")


def _gunzip(data: Buffer, limits: Limits, is_text: bool) -> bytes:
    """Large content is only measured at first, so that refusing it takes little memory."""

    def check(size: int) -> None:
        if is_text and size > limits.max_line_size:
            raise WdsgenError(limits.too_long("its content"))
        limits.check_size("its content", size)

    if not len(data):
        raise WdsgenError("its gzip data is cut or damaged (it is empty)")
    pieces, size = [], 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while piece := file.read(_GZIP_STEP):
                pieces.append(piece)
                size += len(piece)
                check(size)
                if size > _KEPT_WHILE_MEASURING:
                    pieces.clear()
                    check(int.from_bytes(data[-4:], "little"))  # the size that the last stream states
            if size > _KEPT_WHILE_MEASURING:
                file.rewind()
                return file.read(size)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise WdsgenError(f"its gzip data is cut or damaged ({cause_of(error)})") from None
    return b"".join(pieces)
