"""A sample's picture: stored upright as JPEG, PNG, WebP or PPM, and cropped to its batch's size when read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Codec, Column, Description, StoreOptions
from wdsgen.codecs.image import images, ppm
from wdsgen.codecs.image.crops import crop_box, fit_image
from wdsgen.codecs.image.size_keys import SIZE_KEYS, crop_corner, size_conditioning
from wdsgen.codecs.tags.strip import strip_picture
from wdsgen.codecs.tensor.npy import Buffer
from wdsgen.runtime.arguments import Size

SUFFIXES = ("jpg", "jpeg", "png", "webp", "ppm")
ENCODED = "images encoded"
"""What a summary counts."""
_UINT8 = np.dtype(np.uint8)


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
            value, suffix, options.max_side, options.limits, about.notes, options.short_side
        )
        about.image_size = size
        if max(size) == options.max_side or min(size) == options.short_side:
            about.given_size = images.measure_image(value)
        about.columns["width"], about.columns["height"] = size
        if data is not value:
            about.notes.append(ENCODED)
        elif options.strips_tags:
            data = strip_picture(data, about.notes)
        return data

    def column(self, key: str, batch: BatchOptions) -> Column:
        return PictureColumn(key, batch)


class CroppedColumn(ArrayColumn):
    """Pictures that get the batch's size, and each row's crop and flip."""

    cure = "Give decode a size, or bucket_batch an aspect"
    crops_in_place = True

    def put(self, row: int, value: Any) -> None:
        self.put_picture(row, value)

    def put_picture(self, row: int, value: Any) -> tuple[Size, Size]:
        """Set a row. Returns the picture's size before it was shrunk, and its stored size."""
        view = self.batch.view(row)
        if isinstance(value, Buffer):
            if header := ppm.read_header(value):
                width, height = target = self.batch.size or header.size
                left, top, right, bottom = crop_box(header.size, target, view)
                out = self.array((3, height, width), _UINT8)[row]
                if out.shape == (3, height, width) == (3, bottom - top, right - left):
                    ppm.copy_crop(value, header, left, top, view.flip, out)
                    return header.original or header.size, header.size
            value = bytes(value)
        pixels, size, original = fit_image(value, self.batch.size, view, self.batch.exact)
        super().put(row, pixels)
        return original, size


class PictureColumn(CroppedColumn):
    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self._sizes: dict[int, tuple[Size, Size]] = {}

    def put(self, row: int, value: Any) -> None:
        self._sizes[row] = self.put_picture(row, value)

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
        if not stored:
            return self._first_crops()
        rows = []
        for row, (original, size) in sorted(self._sizes.items()):
            earlier = {key: batch[key][row] for key in SIZE_KEYS if key in batch}
            rows.append(
                size_conditioning(original, size, self.batch.size or size, self.batch.view(row), earlier)
            )
        return {key: np.array([row[key] for row in rows]) for key in SIZE_KEYS}

    def _first_crops(self) -> dict[str, np.ndarray]:
        """The size conditioning where no earlier crop adds to it. That needs no arrays for single rows."""
        originals, corners, targets = [], [], []
        for row, (original, size) in sorted(self._sizes.items()):
            target = self.batch.size or size
            originals.append(original[::-1])
            corners.append(crop_corner(original, size, target, self.batch.view(row)))
            targets.append(target[::-1])
        columns = zip(SIZE_KEYS, (originals, corners, targets), strict=True)
        return {key: np.array(values, np.int64) for key, values in columns}
