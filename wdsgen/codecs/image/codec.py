"""A sample's picture: stored upright as JPEG, PNG or WebP, and cropped to its batch's size as it is read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Codec, Column, Description, StoreOptions
from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import fit_image
from wdsgen.codecs.image.size_keys import SIZE_KEYS, size_conditioning
from wdsgen.codecs.tags.strip import strip_picture
from wdsgen.runtime.arguments import Size

SUFFIXES = ("jpg", "jpeg", "png", "webp")


class PictureCodec(Codec):
    kind = "image"
    names_are_interchangeable = True

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return "image" if suffix in SUFFIXES and stem in ("", "image") else None

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        return options.image_format or name.rpartition(".")[2].replace("jpeg", "jpg")

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        suffix = None if options.in_place else name
        data, size, about.image_turn = images.store_image(
            value, suffix, options.max_side, options.limits, about.notes
        )
        about.image_size = size
        if max(size) == options.max_side:
            about.given_size = images.measure_image(value)
        about.columns["width"], about.columns["height"] = size
        if data is not value:
            about.notes.append("images encoded")
        elif options.strips_tags:
            data = strip_picture(data, about.notes)
        return data

    def column(self, key: str, batch: BatchOptions) -> Column:
        return PictureColumn(key, batch)


class PictureColumn(ArrayColumn):
    cure = "Give decode a size, or bucket_batch an aspect"

    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self._sizes: dict[int, tuple[Size, Size]] = {}

    def put(self, row: int, value: Any) -> None:
        pixels, size, original = fit_image(value, self.batch.size, self.batch.view(row), self.batch.exact)
        super().put(row, pixels)
        self._sizes[row] = (original, size)

    def source_size(self, row: int) -> Size:
        return self._sizes[row][1]

    def further_keys(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The size conditioning of these crops. A batch with latents keeps the stored values."""
        stored = [batch[key] for key in SIZE_KEYS if key in batch]
        # `encode` stores these fields as int64 pairs. In any other form they are the user's, and stay.
        are_ours = all(getattr(rows, "dtype", None) == np.int64 and rows.shape[1:] == (2,) for rows in stored)
        is_cropped = self.batch.size or self.batch.views
        if "latents" in batch or not are_ours or (stored and not is_cropped):
            return {}
        rows = []
        for row, (original, size) in sorted(self._sizes.items()):
            earlier = {key: batch[key][row] for key in SIZE_KEYS if key in batch}
            rows.append(
                size_conditioning(original, size, self.batch.size or size, self.batch.view(row), earlier)
            )
        return {key: np.array([row[key] for row in rows]) for key in SIZE_KEYS}
