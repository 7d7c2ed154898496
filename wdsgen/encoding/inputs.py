"""Getting one sample ready for the models: its crop, its loss mask and its caption."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs import images
from wdsgen.codecs.crops import View, fit_image, fit_mask
from wdsgen.codecs.fields import CAPTION, LOSS_MASK, decode_value, parse_field_name
from wdsgen.codecs.limits import Limits
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import LazySample, Sample
from wdsgen.stages.rewrite_captions import rewrite_captions
from wdsgen.write.records import latent_size


@dataclass
class Input:
    """One sample, ready for the models."""

    origin: str
    position: int
    carried: Sample
    """What is stored beside the models' output."""
    pixels: np.ndarray | None = None
    """uint8 [3,H,W]"""
    caption: str = ""
    grid: Size | None = None
    """The width and height of the latents that the sample has already, if it keeps them."""

    @property
    def bucket(self) -> Any:
        """Samples can share a batch if this is equal."""
        return None if self.pixels is None else (self.pixels.shape, self.grid)


class Preparer:
    """Loads a sample, crops its picture and loss mask, and rewrites its caption.

    For an unusable sample it raises a `WdsgenError` that gives the cause alone. The caller adds the origin.
    """

    def __init__(
        self, options: EncodeOptions, stale: set[str], limits: Limits, may_lack_caption: bool
    ) -> None:
        self._size, self._buckets = options.size, options.aspect_buckets
        self._needs_pixels = options.runs_vae or options.teacher is not None
        self._needs_caption = options.runs_text and not may_lack_caption
        self._dropped = stale if options.keep_images else {*stale, "image"}
        self._limits = limits
        self._rewriter = rewrite_captions(lower=options.lower, replace=options.replacements)

    def __call__(self, lazy: LazySample) -> Input:
        sample = lazy.load()
        names = {parse_field_name(name)[0]: name for name, value in sample.items() if value is not None}
        carried = {name: sample[name] for key, name in names.items() if key not in self._dropped}
        carried["__notes__"] = list(sample.get("__notes__", ()))
        item = Input(lazy.origin, lazy.position, carried)

        def value_of(key: str) -> Any:
            return decode_value(names[key], sample[names[key]], self._limits) if key in names else None

        if "caption" in names:
            if not isinstance(caption := value_of("caption"), str):
                raise WdsgenError(f"its caption is a {type(caption).__name__}, not text")
            del carried[names["caption"]]
            item.caption = carried[CAPTION] = self._rewriter.rewrite(caption)
        elif self._needs_caption:
            raise WdsgenError("it has no caption for the text encoder")

        if "image" in names and (self._size or self._buckets):
            pixels, mask, sizes = self._crop(value_of("image"), value_of("loss_mask"), carried["__notes__"])
            columns = sample.get("__columns__") or {}
            # Latents that are kept were made from an earlier crop, which their columns must go on describing.
            keeps_latents = names.get("latents") in carried
            carried["__columns__"] = sizes | columns if keeps_latents else columns | sizes
            if mask is not None:
                del carried[names["loss_mask"]]
                carried[LOSS_MASK] = mask
            if "image" not in self._dropped:
                carried[names["image"]] = Image.fromarray(pixels.transpose(1, 2, 0))
            if self._needs_pixels:
                item.pixels = np.ascontiguousarray(pixels)
        elif self._needs_pixels:
            raise WdsgenError("it has no image to encode")
        if self._needs_pixels and names.get("latents") in carried:
            item.grid = latent_size(value_of("latents").shape)
        return item

    def _crop(
        self, value: Any, mask: Any, notes: list[str]
    ) -> tuple[np.ndarray, np.ndarray | None, dict[str, int]]:
        """The cropped pixels, the cropped loss mask, and the index columns that describe the crop."""
        with images.reading_image("the image"):
            image = images.open_image(value, self._limits)
            turn = images.orientation(image)
        size = images.upright_size(image.size, turn)
        target = self._size or self._bucket(size, notes)
        if size[0] < target[0] or size[1] < target[1]:
            notes.append("images enlarged")
        if mask is not None:
            weights = fit_mask(images.store_mask(mask, size, turn, self._limits), target, View())
            mask = np.rint(weights * 255).astype(np.uint8)
        # These pixels are paid for once and trained on for good, so no shortcut is taken in decoding them.
        return fit_image(image, target, View(), exact=True), mask, _size_columns(size, target)

    def _bucket(self, size: Size, notes: list[str]) -> Size:
        [number], [is_outlier] = self._buckets.assign(np.array(size[:1]), np.array(size[1:]))
        if is_outlier and self._buckets.drops_outliers:
            raise WdsgenError(f"the image is {size[0]}×{size[1]}, far from the ratio of every aspect bucket")
        if is_outlier:
            notes.append("images far from every aspect bucket")
        return self._buckets[number]


def _size_columns(size: Size, target: Size) -> dict[str, int]:
    """SDXL's size conditioning for a centre crop.

    As in diffusers' training scripts, the corner is measured in the picture resized to cover the target.
    """
    (width, height), (target_width, target_height) = size, target
    spare_width = max(width * target_height // height - target_width, 0)
    spare_height = max(height * target_width // width - target_height, 0)
    return {
        "width": width,
        "height": height,
        "crop_top": round(spare_height / 2),
        "crop_left": round(spare_width / 2),
        "target_width": target_width,
        "target_height": target_height,
    }
