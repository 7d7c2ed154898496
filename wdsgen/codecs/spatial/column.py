"""The batch key of a field that lies over the picture."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.base import BatchOptions, Column, RowError
from wdsgen.codecs.fields import TENSOR
from wdsgen.codecs.spatial.moving import cropped_map, cropped_tensor, open_map
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError


class Overlay(NamedTuple):
    """How a field lies over the picture."""

    axes: tuple[int, int] = (-1, -2)
    """The axes of its width and height."""
    stride: int = 1
    """How many of the picture's pixels a side of one of its cells stands for."""
    is_file: bool = False
    is_stored_mirrored: bool = False
    """Whether a flipped sample comes with its mirrored variant."""
    follows_latents: bool = False
    """Whether it covers the whole picture, and the batch has the latents of a crop in place of that."""


class SpatialColumn(Column):
    """Moves the values last, when the pictures have been cropped."""

    def __init__(self, key: str, batch: BatchOptions, overlay: Overlay) -> None:
        super().__init__(key, batch)
        self._overlay = overlay

    def put(self, row: int, value: Any) -> None:
        super().put(row, value.copy() if isinstance(value, np.ndarray) else value)

    def finish(self, columns: Mapping[str, Column]) -> Any:
        crops, moved = self._crops(columns), TENSOR.column(self.key, self.batch)
        for row, value in enumerate(self.values):
            try:
                moved.put(row, self._moved(row, value, crops[row] if crops else None))
            except WdsgenError as error:
                raise RowError(row, error) from None
        return moved.finish(columns)

    def _crops(self, columns: Mapping[str, Column]) -> list[tuple[Size, Size]]:
        """For each row, the size of its picture and of the crop. Empty if nothing is cropped."""
        if self._overlay.follows_latents:
            sizes, targets = (
                columns[key].finish(columns).tolist() for key in ("original_size", "target_size")
            )
            return [((a[1], a[0]), (b[1], b[0])) for a, b in zip(sizes, targets, strict=True)]
        pictures = columns.get("image") or columns.get("video")
        if not (pictures and self.batch.size):
            return []
        pictures.finish(columns)
        return [(pictures.source_size(row), self.batch.size) for row in range(self.batch.samples)]

    def _moved(self, row: int, value: Any, crop: tuple[Size, Size] | None) -> np.ndarray:
        overlay, view = self._overlay, self.batch.view(row)
        if overlay.is_file:
            image = open_map(self.key, value)
            pixels = np.atleast_3d(np.asarray(cropped_map(image, *crop, view) if crop else image)).transpose(
                2, 0, 1
            )
            # torch can do little with 16-bit unsigned integers.
            value = pixels.astype(np.int32) if pixels.dtype.kind == "u" and pixels.itemsize == 2 else pixels
        else:
            if view.flip and overlay.is_stored_mirrored:
                value = np.flip(value, overlay.axes[0])
            if crop:
                value = cropped_tensor(value, overlay.axes, *crop, view, overlay.stride)
        return np.flip(value, overlay.axes[0]) if view.flip else value
