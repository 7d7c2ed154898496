"""About how much memory a step's batch takes, known from its bucket before anything is read."""

import math
from collections.abc import Sequence

import numpy as np

from wdsgen.codecs.fields import ALIGNED, BYTES, REFERENCE, TENSOR
from wdsgen.codecs.image import ppm
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.controls import control_of
from wdsgen.codecs.video.sound import CHANNELS, sample_count
from wdsgen.loader.program import Program
from wdsgen.loader.schedule.base import Schedule, Step
from wdsgen.loader.schedule.items import Items
from wdsgen.read.table import Table
from wdsgen.stages.batching.buckets import BucketKey

_CLIP_BYTES = 2 << 20
"""Of a longer video, only the pages of the clip are read."""
_PIXELS_PER_BYTE = 3
_SMALL_FIELDS = 1 << 10
"""A key, a caption and a little JSON."""


class Footprint:
    """Call it with a step for the estimated size of that step's batch. All sizes are in bytes.

    Attributes:
        has_pixels: Whether pictures or videos are decoded.
        stored: The mean stored size of a sample.
        largest_batch: The size of the largest batch of any bucket.
    """

    def __init__(self, sets: Sequence[Items], program: Program, schedule: Schedule) -> None:
        self._sets, self._program = sets, program
        fields = {key: field for items in sets for key, field in items.table.schema.fields.items()}
        codecs = [fields[key].codec for key in program.keys if key in fields]
        pictures = codecs.count(ALIGNED) + codecs.count(REFERENCE)
        if "image" in program.keys:
            pictures += 1
        self._clips = 1 + len(set(map(control_of, fields)).intersection(program.keys))
        self._planes = 3 * pictures  # bytes for each pixel
        if "loss_mask" in program.keys:
            self._planes += 4
        self.has_pixels = bool(program.decoder and (self._planes or program.wanted.has_clips))
        self.stored = max(items.sample_bytes for items in sets)
        self._has_raw_pixels = "image" in program.keys and any(_has_raw_pixels(one.table) for one in sets)
        self._unshaped = max(_mean_unshaped(items, self.has_pixels) for items in sets)
        if program.wanted.has_clips:
            self._unshaped = min(self._unshaped, self._clips * _CLIP_BYTES)
        self._frame: float | None = None
        sizes = schedule.batch_sizes()
        self._per_sample = {key: self._sample(key) for key in sizes}
        self.largest_batch = max(self._per_sample[key] * size for key, size in sizes.items())

    def __call__(self, step: Step) -> float:
        if self._program.batching.patch:  # packs are about equally large, however many samples they have
            return self.largest_batch
        if (
            step.bucket_key not in self._per_sample
        ):  # the rest of an epoch can have one that no whole epoch has
            self._per_sample[step.bucket_key] = self._sample(step.bucket_key)
        return len(step.rows) * self._per_sample[step.bucket_key]

    def _sample(self, key: BucketKey) -> float:
        decoder = self._program.decoder
        if self._program.batching.patch:
            stored = self.stored
        else:
            shaped = max(_shaped(items.table, key) for items in self._sets if key in items.buckets)
            stored = shaped + max(self._unshaped, 0)
        added = self._program.added_bytes
        if not (decoder and self.has_pixels):
            return stored + added
        size = key.crop or decoder.options.size
        if key.clip:
            if decoder.options.audio and decoder.options.fps:
                stored += 4 * CHANNELS * sample_count(key.clip, decoder.options.fps, decoder.options.audio)
            planes = self._planes + 3 * key.clip * self._clips
            return stored + added + (math.prod(size) if size else self._mean_frame()) * planes
        if self._has_raw_pixels and not size:
            return stored + added + self._mean_frame() * self._planes
        return stored + added + (math.prod(size) if size else _PIXELS_PER_BYTE * stored) * self._planes

    def _mean_frame(self) -> float:
        if self._frame is None:
            known = filter(None, (items.table.index.image_sizes() for items in self._sets))
            areas = (np.nan_to_num(widths * heights.astype(float)).mean() for widths, heights in known)
            self._frame = float(max(areas, default=1920 * 1080))
        return self._frame


def _shaped(table: Table, key: BucketKey) -> int:
    """The bytes of one sample's tensors, counting only the tensors whose shapes the bucket fixes."""
    shapes, fields = dict(key.shapes), table.schema.fields
    if key.grid and "latents" not in shapes:
        shapes["latents"] = (*(fields["latents"].shape or ())[:-2], *key.grid)
    shapes |= {f"{name}_std": shape for name, shape in shapes.items() if f"{name}_std" in fields}
    return sum(
        math.prod(size or 1 for size in shape) * npy.item_size(str(fields[name].dtype))
        for name, shape in shapes.items()
        if name in fields and fields[name].codec is TENSOR
    )


def _has_raw_pixels(table: Table) -> bool:
    image = table.schema.fields.get("image")
    return image is not None and image.name.endswith(ppm.SUFFIX)


def _mean_unshaped(items: Items, decodes_pixels: bool) -> float:
    """The bytes that a sample takes in a batch, besides its decoded pixels and the tensors of `_shaped`."""
    has_arrays = any(field.codec in (TENSOR, BYTES) for field in items.table.schema.fields.values())
    if decodes_pixels and _has_raw_pixels(items.table) and not has_arrays:
        return _SMALL_FIELDS  # the rest is pixels, which go from the read buffer into the batch
    return items.sample_bytes - _mean_shaped(items)


def _mean_shaped(items: Items) -> float:
    return sum(_shaped(items.table, key) * len(own) for key, own in items.buckets.items()) / items.count
