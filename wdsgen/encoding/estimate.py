"""For a dry run: how many bytes `encode` will write for a sample, going by some of the real samples."""

import math
from collections.abc import Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.image import ppm
from wdsgen.codecs.image.images import shrunk_size
from wdsgen.codecs.tensor import int8, npy
from wdsgen.encoding.batches import Models
from wdsgen.encoding.models.hollow import WithoutProducts
from wdsgen.encoding.models.outputs import Arrays
from wdsgen.encoding.models.text.base import TextModel
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.fields import Input
from wdsgen.format.tar import BLOCK

_PROBES = 7
"""So many captions, from the shortest to the longest, go through the text model. The rest lie between."""
_NPY_HEADER = 128


class Estimate:
    """Collects samples that are ready for the models. No weights are read.

    Args:
        stored: The dtype that all floats are stored in, and the format and size of kept pictures.
    """

    def __init__(self, models: Models, options: EncodeOptions, stored: StoreOptions) -> None:
        self._models, self._options, self._dtype = models, options, stored.dtype
        self._store_options = stored
        self._items: list[Input] = []
        self._sizes: list[int] = []

    def add(self, item: Input, counted: Mapping[str, Any]) -> None:
        """`counted` has the fields whose bytes the caller counts by the source's size."""
        size = sum(
            _member(self._kept_size(value)) for value in item.carried.fields.values() if value is not None
        )
        size -= sum(map(_size, counted.values()))
        for model, values, arrays in self._models.picture_values(item):
            size += values * self._width(model.output_dtype.itemsize) + arrays * _member(_NPY_HEADER)
        item.drop_pixels()
        self._items.append(item)
        self._sizes.append(size)

    def _kept_size(self, value: Any) -> int:
        if not isinstance(value, Image.Image):
            return _size(value)
        options = self._store_options
        area = math.prod(shrunk_size(value.size, options.max_side, options.short_side))
        return 3 * area if options.image_format == ppm.SUFFIX else area // 2  # as a JPEG of high quality

    def sample_bytes(self, captions: Sequence[Sequence[str]]) -> int | None:
        """The mean size of a sample, or None if none was usable. `captions` may be of more samples."""
        if not self._items:
            return None
        text = self._models.text
        return round(np.mean(self._sizes) + (self._text_bytes(text, captions) if text else 0))

    def _text_bytes(self, model: TextModel, captions: Sequence[Sequence[str]]) -> float:
        texts = sorted((text for own in captions for text in own), key=_length)
        if model.config:  # a user's function may do anything, so it is not called
            with suppress(Exception):  # if the fault is not from the missing weights, the run reports it
                return self._measured(model, texts, len(captions))
        width = 1 if self._options.text_dtype else self._width(model.output_dtype.itemsize)
        return model.values() * width * len(texts) / len(captions)

    def _measured(self, model: TextModel, texts: Sequence[str], samples: int) -> float:
        """The pipeline's own tokenizers, templates and padding decide how many tokens a caption takes."""
        hollow = self._models.with_hollow_text()
        # Evenly by rank and by length, so that neither the usual captions nor the few long ones are missed.
        lengths = [_length(text) for text in texts]
        wanted = [
            *np.quantile(lengths, [0.25, 0.5, 0.75]),
            *np.linspace(lengths[0], lengths[-1], _PROBES - 3),
        ]
        places = np.unique(np.searchsorted(lengths, wanted)).tolist()
        sizes, nulls = [], []
        for number, place in enumerate(places):
            item, row = replace(self._items[number % len(self._items)], captions=[texts[place]]), Arrays()
            with WithoutProducts() if model.files else nullcontext():
                hollow.add_text([item], [row], remembers=False)
            stored = {key: self._stored(array) for key, array in row.items()}
            nulls.append(sum(size for key, size in stored.items() if key.startswith("null_")))
            sizes.append(sum(stored.values()) - nulls[-1])
        total = np.interp(lengths, [lengths[place] for place in places], sizes).sum()
        return float(total / samples + np.mean(nulls))

    def _stored(self, array: np.ndarray) -> int:
        if self._dtype and (npy.is_packed(array.dtype) or npy.is_floating(array.dtype)):
            array = (int8.cast if npy.is_packed(array.dtype) else npy.cast)(array, self._dtype)
        return _member(_NPY_HEADER + array.nbytes)

    def _width(self, own: int) -> int:
        return {None: own, "float16": 2, "bfloat16": 2}.get(self._dtype, 4)


def _length(text: str) -> int:
    return len(text.encode(errors="replace"))


def _member(size: int) -> int:
    """What a field takes in a tar."""
    return BLOCK + math.ceil(size / BLOCK) * BLOCK


def _size(value: Any) -> int:
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    return len(value) if isinstance(value, Sized) else 1
