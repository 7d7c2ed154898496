"""A loss mask: stored as a grey PNG, and read as weights in the shape of the latents or the image."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import ArrayColumn, BatchOptions, Codec, Column, Description, RowError, StoreOptions
from wdsgen.codecs.image import images
from wdsgen.codecs.image.alignment import same_proportions
from wdsgen.codecs.image.codec import SUFFIXES
from wdsgen.codecs.image.crops import fit_mask
from wdsgen.codecs.tensor.packs import pack_tokens
from wdsgen.runtime.errors import WdsgenError

LOSS_MASK = "loss_mask.png"


class LossMaskCodec(Codec):
    kind = "loss_mask"

    def batch_key(self, stem: str, suffix: str) -> str | None:
        return stem if suffix in SUFFIXES and stem == "loss_mask" else None

    def stored_name(self, name: str, key: str, options: StoreOptions) -> str:
        return f"{key}.png"

    def encode(self, name: str, key: str, value: Any, about: Description, options: StoreOptions) -> bytes:
        what = "video" if "frames" in about.columns else "image"
        data = images.store_mask(
            value, about.image_size, about.image_turn, options.limits, about.given_size, what
        )
        if options.in_place and about.image_size:
            size = images.measure_image(value)
            turned = images.upright_size(size, about.image_turn)
            if not (same_proportions(size, about.image_size) or same_proportions(turned, about.image_size)):
                raise WdsgenError(
                    "the loss mask must be stretched to fit its target; `wdsgen convert` does that"
                )
        return data

    def stand_in(self, key: str, about: Description) -> bytes:
        if key == "loss_mask":
            about.notes.append("missing loss masks")
        return images.white_mask(about.image_size or (1, 1))

    def column(self, key: str, batch: BatchOptions) -> Column:
        return LossMaskColumn(key, batch)


class LossMaskColumn(ArrayColumn):
    """Decodes the masks last, since they take the shape of the batch's latents or images."""

    cure = "Give decode a size"

    def __init__(self, key: str, batch: BatchOptions) -> None:
        super().__init__(key, batch)
        self._waiting: dict[int, Any] = {}

    def put(self, row: int, value: Any) -> None:
        self._waiting[row] = value

    def fill(self, rows: np.ndarray, columns: Mapping[str, Column]) -> bool:
        return True

    def finish(self, columns: Mapping[str, Column]) -> np.ndarray:
        latents, image = (getattr(columns.get(key), "values", None) for key in ("latents", "image"))
        size, channels = self.batch.size, 1
        if self.batch.patch and latents:
            return self._packed([array.shape for array in latents], self.batch.patch)
        if isinstance(latents, np.ndarray) and latents.ndim == 4:
            size, channels = (latents.shape[-1], latents.shape[-2]), latents.shape[1]
        elif image is not None:
            size = (image.shape[-1], image.shape[-2])
        for row, value in self._waiting.items():
            try:
                weights = fit_mask(value, size, self.batch.view(row))
                super().put(row, np.broadcast_to(weights, (channels, *weights.shape)))
            except WdsgenError as error:
                raise RowError(row, error) from None
        width, height = size or (1, 1)
        out = self.array((channels, height, width), np.dtype(np.float32))
        out[[row for row in range(len(out)) if row not in self._waiting]] = 1
        return out

    def _packed(self, shapes: list[tuple[int, ...]], patch: int) -> np.ndarray:
        """A weight for each value of the packed latents, which have these shapes."""
        weights = [np.ones((1, 1), np.float32)] * len(shapes)
        for row, value in self._waiting.items():
            try:
                weights[row] = fit_mask(value, (shapes[row][-1], shapes[row][-2]), self.batch.view(row))
            except WdsgenError as error:
                raise RowError(row, error) from None
        return pack_tokens(list(map(np.broadcast_to, weights, shapes)), patch, self.batch.allocate)
