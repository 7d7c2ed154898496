"""Cutting and scaling a stored image, and its loss mask, to the size of a batch."""

import math
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image.images import (
    is_jpeg,
    normalised,
    open_image,
    orientation,
    original_size,
    reading_image,
    upright_size,
)
from wdsgen.runtime.arguments import Size

_HAS_RESIZER = find_spec("cykooz_resizer") is not None
"""The fast resizer is a dependency only on platforms where it has a wheel."""
_DRAFT_MARGIN = 1.3
"""libjpeg's reduction aliases. With this much left for the bicubic filter, fine detail stays above 40 dB."""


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
        image = open_image(value)
        turn, scale, full = orientation(image), 1, image.size
        size = upright_size(full, turn)
        original = original_size(image) or size
        if target and not exact and turn == 1 and is_jpeg(image) and isinstance(value, bytes):
            scale = _draft(image, target)
        image = normalised(image, turn)
        target = target or image.size
        box = crop_box(full if scale > 1 else image.size, target, view)
        if exact:
            image = image.crop(box).resize(target, Image.Resampling.BICUBIC)
        else:
            left, top, right, bottom = (edge / scale for edge in box)
            image = _resized(image, target, left, top, right, bottom)
        pixels = _planes(image)
    pixels = np.broadcast_to(pixels, (3, target[1], target[0]))
    return Fitted(pixels[:, :, ::-1] if view.flip else pixels, size, original)


def _draft(image: Image.Image, target: Size) -> int:
    """Have libjpeg decode at a half, a quarter or an eighth, as far as the crop still covers `target`."""
    room = min(image.width / target[0], image.height / target[1]) / _DRAFT_MARGIN
    scale = 2 ** min(int(math.log2(room)), 3) if room >= 2 else 1
    width = image.width
    drafted = image.draft(None, (image.width // scale, image.height // scale)) if scale > 1 else None
    return round(width / drafted[1][2]) if drafted else 1


def _planes(image: Image.Image) -> np.ndarray:
    # Band by band, since numpy is slower at taking pixels apart.
    data = bytearray().join(image.tobytes("raw", band) for band in image.getbands())
    return np.frombuffer(data, np.uint8).reshape(-1, image.height, image.width)


def _resized(
    image: Image.Image, target: Size, left: float, top: float, right: float, bottom: float
) -> Image.Image:
    """Scale a box to `target`. Its edges may be fractions, since rounding them would shift the picture."""
    x, y = int(left), int(top)
    image = image.crop((x, y, math.ceil(right), math.ceil(bottom)))  # or the filter would reach beyond it
    left, top, right, bottom = left - x, top - y, right - x, bottom - y
    if image.size == target == (right - left, bottom - top):
        return image
    if not _HAS_RESIZER:
        return image.resize(target, Image.Resampling.BICUBIC, (left, top, right, bottom))
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer

    # Pillow's bicubic filter, at three times its speed.
    options = ResizeOptions(
        ResizeAlg.convolution(FilterType.catmull_rom), crop_box=CropBox(left, top, right - left, bottom - top)
    )
    Resizer().resize_pil(image, resized := Image.new(image.mode, target, None), options)
    return resized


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
