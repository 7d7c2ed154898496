"""Tensors of any rank, stored as `.npy`."""

import io
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from wdsgen.codecs.base import (
    ArrayColumn,
    BatchOptions,
    Codec,
    Column,
    Description,
    FieldType,
    StoreOptions,
    Target,
)
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import int8, npy
from wdsgen.codecs.tensor.packs import PackedColumn, RaggedColumn
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.sound import AUDIO_LATENTS
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

MASKS = {"text": "mask", "null_text": "null_mask"}
PADDED = (*MASKS, *MASKS.values())
"""In a set with text, these are padded to the batch's longest, so their shapes make no buckets."""
T5_KEYS = ("text_t5_ids", "text_t5_mask")
"""Anima's second reading of a caption, which is decoded and dropped along with `text`."""


def latent_size(shape: tuple[int, ...]) -> Size:
    height, width = (1, 1, *shape)[-2:]
    return width, height


def dimension_column(key: str, axis: int, rank: int) -> str:
    """The name of the catalog's column that has this dimension of a tensor."""
    named = {("latents", rank - 1): "latent_width", ("latents", rank - 2): "latent_height"}
    return (named | {("text", 0): "text_length"}).get((key, axis), f"shape:{key}:{axis}")


class TensorCodec(Codec):
    kind = "tensor"

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return (stem or suffix) if suffix in ("npy", "pth", "pt") else None

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        return name if name.endswith("npy") else f"{key}.npy"

    def check_packed(self, name: str, data: npy.Buffer, limits: Limits) -> None:
        if data[:2] == b"PK":  # torch's files are zips, whose members may be compressed
            with (
                suppress(zipfile.BadZipFile, NotImplementedError),
                zipfile.ZipFile(io.BytesIO(data)) as archive,
            ):
                limits.check_size("its content", sum(member.file_size for member in archive.infolist()))

    def decode(self, name: str, data: npy.Buffer) -> np.ndarray:
        array = npy.to_array(data if name.endswith("npy") else _load_tensor(data))
        return int8.unpacked(array) if npy.is_packed(array.dtype) else array

    def for_copying(self, data: npy.Buffer) -> Any:
        return int8.still_packed(data)

    accept = staticmethod(npy.to_array)

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        options.limits.check_size(key, value.nbytes)
        if fault := npy.non_finite(value):
            raise WdsgenError(f"{key} has {fault}")
        shape = value.shape[1:] if name == about.stacked else value.shape
        is_packed = value.dtype.names is not None and npy.is_packed(value.dtype)
        if is_packed and (value.ndim != 1 or name == about.stacked):
            raise WdsgenError(f"{key} is in 8 bits, and has not one record for each token")
        if len(shape) == 1 and split_tags(key)[0] == "mask":
            value = value if options.in_place else npy.widen(value) != 0
        elif options.dtype and (is_packed or npy.is_floating(value.dtype)):
            value = (int8.cast if is_packed else npy.cast)(value, options.dtype)
            if fault := npy.non_finite(value):
                raise WdsgenError(f"{key} has {fault} in {options.dtype}; choose a --dtype with more range")
        # The index describes what is read.
        dtype, shape = (value["scales"].dtype, value["values"].shape) if is_packed else (value.dtype, shape)
        about.tensors[name] = (dtype, shape)
        about.columns |= _dimensions(key, shape)
        return npy.to_bytes(value)

    def mismatch(self, expected: FieldType, found: FieldType) -> str | None:
        if expected.dtype != found.dtype:
            return (
                f"{found.key} is {found.dtype} where other samples have {expected.dtype} "
                "(--dtype stores them alike)"
            )
        shape, other = expected.shape or (), found.shape or ()
        # Any dimension may vary, except those in which a change means that another model made the tensor.
        channels = slice(1) if len(shape) == 3 else slice(0)
        widths = slice(1, None)
        fixed = {"latents": channels, "latents_std": channels, "text": widths, "teacher": widths}
        part = fixed.get(split_tags(found.key)[0], slice(0))
        if len(shape) == len(other) and shape[part] == other[part]:
            return None
        return f"{found} does not match {expected} in other samples"

    def stored_fault(self, value: Callable[[], Any]) -> str | None:
        return npy.non_finite(value())

    def column(self, key: str, batch: BatchOptions) -> Column:
        if key in PADDED and batch.text_length:
            return (TextColumn if key in MASKS else MaskColumn)(key, batch)
        if batch.patch and key.removesuffix("_std").rpartition("_")[2] == "latents" and key != AUDIO_LATENTS:
            return PackedColumn(key, batch)
        is_ragged = batch.patch and key.partition("_")[0] not in ("text", "pooled", "mask")
        return (RaggedColumn if is_ragged else TensorColumn)(key, batch)


@lru_cache(4096)
def _dimensions(key: str, shape: tuple[int, ...]) -> dict[str, int]:
    key, tags = split_tags(key)
    if key == "text" and (len(shape) != 2 or not shape[0]):
        raise WdsgenError(f"text must have shape [tokens, width], not {list(shape)}")
    grid = {"latent_width": 1, "latent_height": 1} if key == "latents" else {}
    columns = grid | {dimension_column(key, axis, len(shape)): size for axis, size in enumerate(shape)}
    # Each resolution has separate buckets. Other variants are drawn within a bucket.
    # A pack must have room for the longest of a sample's texts.
    is_kept = not tags or tags.endswith("px")
    return {name + tags: size for name, size in columns.items() if is_kept or name == "text_length"}


@lru_cache(4096)
def check_pairs(tensors: tuple[tuple[str, tuple[np.dtype, tuple[int, ...]]], ...]) -> None:
    """Check the tensors of one sample that must agree in shape, given as `Description.tensors.items()`."""
    shapes = {name.removesuffix(".gz").rpartition(".")[0]: list(shape) for name, (_, shape) in tensors}
    if "text" in shapes and shapes.get("mask", shapes["text"][:1]) != shapes["text"][:1]:
        raise WdsgenError(f"mask has shape {shapes['mask']}, and text has {shapes['text'][0]} tokens")
    if "latents" in shapes and shapes.get("latents_std", shapes["latents"]) != shapes["latents"]:
        raise WdsgenError(f"latents_std has shape {shapes['latents_std']}, and latents {shapes['latents']}")
    if "text" in shapes and shapes.get("null_text", [0])[:1] > shapes["text"][:1]:
        raise WdsgenError("null_text has more tokens than text, which it is padded like")


def _load_tensor(data: npy.Buffer) -> Any:
    import torch

    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        raise WdsgenError("it is not a plain tensor, and nothing else is unpickled") from None


class TensorColumn(ArrayColumn):
    cure = (
        "Samples of different shapes need bucket_batch, or decode(fields=...). "
        "A set of format 1 is bucketed by its latents alone, until `wdsgen compact` rewrites it"
    )

    def put_encoded(self, rows: np.ndarray, members: np.ndarray) -> bool:
        self.target = target = self.target or self._find_target(members[0].data)
        if not target or target.size != members.shape[1]:
            return False
        if members[:, : len(target.header)].tobytes() != target.header * len(members):
            return False
        target.rows[rows] = members[:, len(target.header) :]
        return True

    def _takes_as_it_is(self, header: npy.Header) -> bool:
        return not header.fortran and header.dtype.isnative and not npy.is_packed(header.dtype)

    def _find_target(self, member: memoryview) -> Target | None:
        if not self._takes_as_it_is(header := npy.read_header(member)):
            return None
        out = self.array(header.shape, header.dtype)
        if out.shape[1:] != header.shape or out.dtype != header.dtype or not out.size:
            return None
        return Target(bytes(member[: header.length]), out.reshape(len(out), -1).view(np.uint8), header.total)


class TextColumn(TensorColumn):
    """Pads with zeros, or cuts, to the batch's number of tokens."""

    cure = "A set must come from one text encoder"

    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self.lengths = np.full(batch.samples, batch.text_length)
        """Each row's number of tokens before padding."""

    def put(self, row: int, value: np.ndarray) -> None:
        if not value.ndim:
            raise WdsgenError(f"{self.key} must have a dimension for its tokens")
        value = value[: self.batch.text_length]
        out = self.array((self.batch.text_length, *value.shape[1:]), value.dtype)[row]
        self.check_fit(value, out[: len(value)])
        out[: len(value)] = value
        out[len(value) :] = 0
        self.lengths[row] = len(value)

    def _takes_as_it_is(self, header: npy.Header) -> bool:
        return super()._takes_as_it_is(header) and header.shape[:1] == (self.batch.text_length,)


class MaskColumn(TextColumn):
    """A sample without a mask attends to all of its tokens."""

    def put(self, row: int, value: np.ndarray) -> None:
        super().put(row, np.asarray(npy.widen(value) != 0))

    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        text, length = columns.get(self.key.replace("mask", "text")), self.batch.text_length
        if not isinstance(text, TextColumn) or self.array((length,), np.dtype(bool)).ndim != 2:
            return False
        self.values[rows] = np.arange(length) < text.lengths[rows, None]
        return True

    def _takes_as_it_is(self, header: npy.Header) -> bool:
        return super()._takes_as_it_is(header) and header.dtype == bool


def repeat_padding(text: np.ndarray, mask: np.ndarray) -> None:
    """Pad each text of a batch with its own last row, in place, for a denoiser that takes no mask."""
    for tokens, length in zip(text, mask.sum(axis=1).tolist(), strict=True):
        tokens[length:] = tokens[length - 1]


def embedding_keys(keys: Iterable[str]) -> list[str]:
    """The batch keys of text embeddings: text and pooled, also with a suffix as in text_2."""
    found = []
    for key in keys:
        words = key.split("_")
        if words[0] in ("text", "pooled") and "mask" not in words and "ids" not in words:
            found.append(key)
    return found
