"""Cutting and scaling a stored image, and its loss mask, to the size of a batch."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image.images import normalised, open_image, orientation, original_size, reading_image
from wdsgen.codecs.image.jpeg import decode_plain
from wdsgen.codecs.image.pixels import pixels_of, planes_of, resized
from wdsgen.runtime.arguments import Size


class View(NamedTuple):
    """Which part of an image or a video is kept."""

    place: float | None = None
    """From 0 to 1 along the side that is cut. None is the centre."""
    flip: bool = False
    start: float | None = None
    """From 0 to 1 among the times at which a video's clip can start. None is its beginning."""


def crop_box(size: Size, target: Size, view: View) -> tuple[int, int, int, int]:
    """The largest box in `size` with the proportions of `target`."""
    width = max(min(size[0], round(size[1] * target[0] / target[1])), 1)
    height = max(min(size[1], round(size[0] * target[1] / target[0])), 1)
    left, top = (
        spare // 2 if view.place is None else int(view.place * (spare + 1))
        for spare in (size[0] - width, size[1] - height)
    )
    return left, top, left + width, top + height


class Fitted(NamedTuple):
    pixels: np.ndarray
    """uint8 [3,H,W]."""
    size: Size
    """The width and height of the upright picture that the pixels were cut from."""
    original: Size
    """The picture's width and height before `--max-side` shrank it."""


def fit_image(value: Any, target: Size | None, view: View, exact: bool) -> Fitted:
    """Crop and scale a picture to `target`. With `exact`, the pixels equal Pillow's bicubic resize."""
    with reading_image("the image"):
        if target and not exact and isinstance(value, bytes) and (jpeg := decode_plain(value, target)):
            size, original = jpeg.size, jpeg.original
            left, top, right, bottom = (edge / jpeg.scale for edge in crop_box(size, target, view))
            pixels = resized(jpeg.pixels, target, (left, top, right, bottom))
        else:
            image = open_image(value)
            turn, shrunk_from = orientation(image), original_size(image)
            image = normalised(image, turn)
            size, original, target = image.size, shrunk_from or image.size, target or image.size
            image = image.crop(crop_box(size, target, view))
            if exact:
                image = image.resize(target, Image.Resampling.BICUBIC)
            pixels = resized(pixels_of(image), target, (0, 0, *image.size))
    planes = planes_of(pixels)
    return Fitted(planes[:, :, ::-1] if view.flip else planes, size, original)


def fit_mask(value: Any, target: Size | None, view: View) -> np.ndarray:
    """Weights from 0 to 1, as float32 [H,W]."""
    with reading_image("the loss mask"):
        mask = open_image(value)
        mask.info.pop("icc_profile", None)  # its values are weights, not colours
        mask = normalised(mask, orientation(mask)).convert("L")
        target = target or mask.size
        mask = mask.crop(crop_box(mask.size, target, view))
        # Onto a latent grid, each cell takes the mean of the pixels that it stands for.
        is_grid = mask.width >= 4 * target[0]
        mask = mask.resize(target, Image.Resampling.BOX if is_grid else Image.Resampling.BICUBIC)
    weights = np.asarray(mask, np.float32) / 255
    return weights[:, ::-1] if view.flip else weights
