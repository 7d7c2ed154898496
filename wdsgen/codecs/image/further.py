"""A sample's further pictures: pictures aligned with its target, and free references."""

import math
import re
from collections.abc import Container
from typing import Any

import numpy as np

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Codec, Column, Description, StoreOptions
from wdsgen.codecs.image import images
from wdsgen.codecs.image.alignment import can_be_aligned, same_proportions
from wdsgen.codecs.image.codec import SUFFIXES, CroppedColumn
from wdsgen.codecs.image.crops import View, fit_image
from wdsgen.codecs.tags.strip import strip_picture
from wdsgen.codecs.variants import split_tags
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

STRETCHED = "further images stretched to their targets, from which they differ by rounding"

_NAME = re.compile(r"[a-z][a-z0-9_]*")
_NUMBERED = re.compile(r"(.+)_(?:[2-9]|[1-9]\d+)(|_latents|_latents_std)")
_TAKEN = (
    *("image", "video", "caption", "latents", "text", "mask", "pooled", "teacher", "loss_mask", "meta"),
    *("label", "cls", "group", "valid", "dropped", "dataset"),
)


def check_image_name(name: Any) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise WdsgenError(
            f"A further image's name may have only lower-case ASCII letters, digits and _, not {name!r}."
        )
    if name in _TAKEN:
        raise WdsgenError(
            f"{name!r} is the batch key of something else. Give the further image another name."
        )
    return name


def aligned_name(name: str, suffix: str = "jpg") -> str:
    return f"{name}@aligned.{suffix}"


def reference_name(name: str, number: int = 1, suffix: str = "jpg") -> str:
    """The member name of a sample's nth reference, counted from 1."""
    return f"{name}{f'_{number}' if number > 1 else ''}@reference.{suffix}"


def first_of(key: str) -> str | None:
    """The batch key without its number: "style_latents" for "style_2_latents". None if it has no number."""
    key, tags = split_tags(key)
    match = _NUMBERED.fullmatch(key)
    return match[1] + match[2] + tags if match else None


def is_further_reference(key: str, codec: Codec, present: Container[str]) -> bool:
    """Whether this is a second or later reference, or its latents. Samples differ in how many they have."""
    first = first_of(key)
    is_latents = split_tags(key)[0].removesuffix("_std").endswith("_latents")
    return first is not None and first in present and (is_latents or isinstance(codec, ReferenceCodec))


def reference_size(size: Any, area: Any, step: int | None = None) -> Any:
    """A width and height with about the proportions of `size`, and about this area. It takes arrays too."""
    width, height = size
    step_of = step or np.where(np.asarray(area) >= 256 * 256, 32, 8)
    ideal = np.sqrt(np.multiply(area, np.divide(width, height)))
    sides = (np.maximum(np.rint(side / step_of), 1) * step_of for side in (ideal, np.divide(area, ideal)))
    return tuple(side.astype(np.int32) if side.ndim else int(side) for side in sides)


def check_aligned(what: str, size: Size, target: Size) -> None:
    """Refuse a further image whose proportions differ from its target's by more than rounding."""
    if not can_be_aligned(size, target):
        raise WdsgenError(
            f"{what} is {size[0]}×{size[1]}, and cannot be aligned with its target of "
            f"{target[0]}×{target[1]}. Fix the pair or, if these are free references, give them as "
            '--references (in a Writer, as "reference")'
        )


class AlignedCodec(Codec):
    """A control map or the source of an edit. It has the target's proportions, crop and flip."""

    kind = "aligned"
    names_are_interchangeable = True

    def batch_key(self, stem: str, suffix: str) -> str | None:
        name, _, kind = stem.rpartition("@")
        return name if suffix in SUFFIXES and kind == self.kind else None

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        return re.sub(r"\.jpeg$", ".jpg", name)

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        suffix = None if options.in_place else name.rpartition(".")[2]
        try:
            data, size, _ = images.store_image(
                value, suffix, options.max_side, options.limits, about.notes, options.short_side
            )
        except WdsgenError as error:
            raise WdsgenError(f"{key}: {error}") from None
        if self.kind == "reference":
            about.columns[f"width:{key}"], about.columns[f"height:{key}"] = size
        elif about.image_size and not split_tags(key)[1] and not same_proportions(size, about.image_size):
            check_aligned(key, images.measure_image(value), about.given_size or about.image_size)
            if suffix is None:
                raise WdsgenError(f"{key} must be stretched to fit its target; `wdsgen convert` does that")
            # With its target's proportions, it gets the same crop from any reader.
            about.notes.append(STRETCHED)
            size = images.shrunk_size(about.image_size, options.max_side, options.short_side)
            return images.encode_image(images.stretched(value, size, options.limits), suffix)
        return strip_picture(data, about.notes) if data is value and options.strips_tags else data

    def column(self, key: str, batch: BatchOptions) -> Column:
        return CroppedColumn(key, batch)


class ReferenceCodec(AlignedCodec):
    """A picture of a subject or a style. It keeps its own aspect, so its size makes buckets."""

    kind = "reference"

    def column(self, key: str, batch: BatchOptions) -> Column:
        return ReferenceColumn(key, batch)


class ReferenceColumn(ArrayColumn):
    cure = "References of different shapes need bucket_batch right before decode"

    def put(self, row: int, value: Any) -> None:
        batch = self.batch
        size = batch.size and reference_size(images.measure_image(value), math.prod(batch.size))
        super().put(row, fit_image(value, size, View(flip=batch.view(row).flip), batch.exact).pixels)
