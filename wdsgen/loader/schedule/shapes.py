"""What makes a set's buckets: the columns of the index in which a batch's samples must agree."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.fields import REFERENCE, TENSOR, Field
from wdsgen.codecs.image.further import is_further_reference, reference_size
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.codecs.video.facts import clip_lengths
from wdsgen.format import format_1
from wdsgen.read.collate import DecodeOptions
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import BucketKey, is_latents, shaping_keys
from wdsgen.stages.batching.pack_batch import pack_batch

CHUNK = 1 << 19
"""Columns are worked through in parts, since a set may have a hundred million rows."""

OUTLIER, TOO_SHORT, UNASKED = "outlier", "too short", "unasked"
"""Why samples are left out: they fit no aspect bucket, fill no clip, or are videos among wanted pictures."""


class Varying(NamedTuple):
    """A tensor whose shape makes buckets, beyond the latent grid."""

    field: Field
    axes: list[int]


class Wanted(NamedTuple):
    """What the stages ask for, as far as it affects the buckets."""

    tensors: list[Varying]
    references: list[str]
    decoding: DecodeOptions
    has_clips: bool
    has_pictures: bool
    has_latents: bool


def wanted_shapes(
    tables: Sequence[Table], batching: Batching, decoding: DecodeOptions | None, keys: Collection[str]
) -> Wanted:
    """Find what must agree within a batch. `keys` are the batch keys that `decoding` gives."""
    fields = {key: field for table in reversed(tables) for key, field in table.schema.fields.items()}
    references = sorted(key for key, field in fields.items() if field.codec is REFERENCE and key in keys)
    tensors = shaping_keys([key for key, field in fields.items() if field.codec is TENSOR])
    tensors = [key for key in tensors if key in (keys if decoding else ["latents"])]
    if decoding:
        is_cropped = bool(decoding.size or batching.aspect) and ("image" in keys or "video" in keys)
        tensors = [key for key in tensors if not decoding.refits(key, is_cropped)]
        if "text" in keys and decoding.repeats_padding and not decoding.text_length:
            tensors.append("text")
    if isinstance(batching, pack_batch):
        tensors, references = list(filter(is_latents, tensors)), []
    elif all(format_1.buckets_by_grid_alone(table.manifest.format_version) for table in tables):
        tensors = []
    varying = []
    for key in tensors:
        stored = [table.schema.fields[key] for table in tables if key in table.schema.fields]
        is_numbered = is_further_reference(key, TENSOR, fields)
        if (len(stored) < len(tables) and not is_numbered) or any(map(stored[0].mismatch, stored)):
            continue
        field = reduce(Field.merged, stored)
        shape = (field.shape or ())[: -2 if key == "latents" else None]
        axes = [axis for axis, size in enumerate(shape) if size is None or (is_numbered and not axis)]
        axes = [axis for axis in axes if all(table.index.knows_dimension(key, axis) for table in tables)]
        if axes or batching.patch:
            varying.append(Varying(field, axes))
    options = decoding or DecodeOptions()
    is_plain = not (references or options.frames or batching.patch)
    clips = bool(options.frames) and "video" in keys
    return Wanted(
        varying,
        references,
        DecodeOptions() if is_plain else options,
        clips,
        "image" in keys,
        "latents" in keys,
    )


class Shapes:
    """One set's columns, and the bucket that each combination of their values stands for."""

    def __init__(self, table: Table, batching: Batching, wanted: Wanted) -> None:
        self._table, self._aspect, self._wanted = table, batching.aspect, wanted
        self._has_grid = "latents" in table.schema.fields and (
            wanted.has_latents or table.index.all_have("latents")
        )
        self._dimensions = [("latents", -1), ("latents", -2)] if self._has_grid else []
        self._dimensions += [(field.key, axis) for field, axes in wanted.tensors for axis in axes]
        self._has_text = (
            isinstance(batching, pack_batch) and batching.counts_text and "text" in table.schema.fields
        )
        self._videos = sorted(VIDEO_KEYS.intersection(table.schema.fields))
        self._skips_videos = bool(wanted.has_pictures and self._videos and not table.index.all_have("image"))
        self.is_outlier: np.ndarray | None = None
        """After `columns`, whether each sample is far from every aspect bucket, even if it is kept."""

    def runs(self) -> np.ndarray | None:
        """The columns in runs, as `Index.dimension_runs` gives them. None unless all are tensor sizes."""
        wanted = self._wanted
        others = (self._aspect, wanted.references, wanted.has_clips, self._skips_videos, self._has_text)
        is_absent = any(key not in self._table.schema.fields for key, _ in self._dimensions)
        return None if any(others) or is_absent else self._table.index.dimension_runs(self._dimensions)

    def columns(self) -> Iterator[np.ndarray]:
        """The int32 columns, each with a value for every selected sample. They are read one at a time."""
        table, wanted = self._table, self._wanted
        for key, axis in self._dimensions:
            yield (
                table.index.dimension(key, axis)
                if key in table.schema.fields
                else np.zeros(len(table), np.int32)
            )
        if self._has_text:
            yield self._longest_texts()
        if wanted.has_clips:
            yield self._clip_lengths()
        elif self._skips_videos:
            yield table.index.has("image").astype(np.int32)
        area = wanted.decoding.size and math.prod(wanted.decoding.size)
        if self._aspect:
            crops = self._crops(self._aspect)
            if wanted.references:
                area = np.array([*map(math.prod, self._aspect), 1])[crops]
            yield crops
        for key in wanted.references:
            yield from self._reference_sides(key, area)

    def key_of(self, values: Sequence[int]) -> BucketKey | str:
        """The bucket of samples with these values, or why they are left out."""
        rest, wanted = iter(values), self._wanted
        grid = (next(rest), next(rest)) if self._has_grid else None
        if grid == (0, 0):  # decode refuses any other sample without latents
            return TOO_SHORT
        shapes = []
        for field, axes in wanted.tensors:
            shape = [next(rest) if axis in axes else size for axis, size in enumerate(field.shape or ())]
            if grid and field.key == "latents":
                shape[-2:] = reversed(grid)
            if shape[:1] != [0] or not is_further_reference(field.key, TENSOR, self._table.schema.fields):
                shapes.append((field.key, tuple(shape)))
        if self._has_text:
            shapes.append(("text", (next(rest),)))
        clip = next(rest) if wanted.has_clips else None
        if clip == 0:
            return TOO_SHORT
        if self._skips_videos and not wanted.has_clips and not next(rest):
            return UNASKED
        crop = next(rest) if self._aspect else 0
        if self._aspect and crop == len(self._aspect):
            return OUTLIER
        sides = {key: (next(rest), next(rest)) for key in wanted.references}
        shapes += [(key, (height, width)) for key, (width, height) in sides.items() if width]
        return BucketKey(self._aspect[crop] if self._aspect else None, grid, tuple(shapes), clip)

    def _longest_texts(self) -> np.ndarray:
        table, cut = self._table, self._wanted.decoding.text_length
        names = [name for name in table.catalog.names if split_tags(name)[0] == "text_length"]
        longest = reduce(np.fmax, (table.selected(table.catalog.column(name)) for name in names))
        return np.minimum(np.nan_to_num(longest), cut or 2**31 - 1).astype(np.int32)

    def _clip_lengths(self) -> np.ndarray:
        table, lengths, fps = self._table, self._wanted.decoding.frames, self._wanted.decoding.fps
        frames, durations = (table.index.column(name) for name in ("frames", "duration"))
        found = np.ones(len(table), np.int32)
        is_unknown = np.ones(len(table), bool)
        if self._videos and frames is not None and durations is not None:
            is_unknown = np.isnan(frames)
            found[~is_unknown] = clip_lengths(frames[~is_unknown], durations[~is_unknown], lengths, fps)
        if is_unknown.any() and (is_unchecked := is_unknown & self._has_video()).any():
            if len(set(lengths) - {1}) > 1 or self._aspect:
                raise WdsgenError(
                    f"The index of {table} does not describe all of its videos, so it cannot sort them into "
                    "buckets. Run `wdsgen compact` or convert it again, with PyAV installed."
                )
            found[is_unchecked] = lengths[-1]  # a video that is too short fails when it is read
        return found

    def _has_video(self) -> np.ndarray:
        return reduce(
            np.logical_or, map(self._table.index.has, self._videos), np.zeros(len(self._table), bool)
        )

    def _crops(self, aspect: aspect_buckets) -> np.ndarray:
        """Each sample's aspect bucket. Samples that are left out get `len(aspect)`."""
        sizes = self._table.index.image_sizes()
        if sizes is None:
            raise WdsgenError(
                f"{self._table} has no images, and aspect buckets need them. "
                "Leave out aspect=: latents are bucketed by their shape."
            )
        crops, self.is_outlier = np.empty(len(self._table), np.int32), np.empty(len(self._table), bool)
        for start in range(0, len(crops), CHUNK):
            part = slice(start, start + CHUNK)
            found, self.is_outlier[part] = aspect.assign(*(np.nan_to_num(one[part], nan=1) for one in sizes))
            crops[part] = np.where(self.is_outlier[part] & aspect.drops_outliers, len(aspect), found)
        return crops

    def _reference_sides(self, key: str, area: object) -> list[np.ndarray]:
        """The width and height that a reference image is decoded at, or 0 for a sample without it."""
        stored = (self._table.index.column(f"{side}:{key}") for side in ("width", "height"))
        sides = [np.zeros(len(self._table)) if one is None else np.nan_to_num(one) for one in stored]
        if area is not None:
            sides = [side * (sides[0] > 0) for side in reference_size(np.maximum(sides, 1), area)]
        return [side.astype(np.int32) for side in sides]
