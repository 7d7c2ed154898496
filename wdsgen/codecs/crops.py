"""Cutting and scaling a stored image, and its loss mask, to the size of a batch."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.images import (
    is_jpeg,
    normalised,
    open_image,
    orientation,
    original_size,
    reading_image,
    upright_size,
)
from wdsgen.runtime.arguments import Size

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
    """Of the upright picture that they were cut from."""
    original: Size
    """Likewise, before `--max-side` shrank it."""


def fit_image(value: Any, target: Size | None, view: View, exact: bool) -> Fitted:
    """With `exact`, the pixels are those of Pillow's crop and bicubic resize."""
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
            pixels = _planes(image.crop(box).resize(target, Image.Resampling.BICUBIC))
        elif any(edge % scale for edge in box):
            # torch cuts at whole pixels only, and half a pixel's shift costs more than the reduced decode.
            left, top, right, bottom = (edge / scale for edge in box)
            pixels = _planes(image.resize(target, Image.Resampling.BICUBIC, (left, top, right, bottom)))
        else:
            left, top, right, bottom = (edge // scale for edge in box)
            pixels = _resized(image.crop((left, top, right, bottom)), target)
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
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _resized(image: Image.Image, target: Size) -> np.ndarray:
    if image.size == target:
        return _planes(image)
    import torch

    # torch's vectorised kernel is Pillow's filter at several times the speed. Like Pillow, it keeps four
    # bytes to a pixel, so handing it those spares a repacking on each side.
    raw = bytearray(image.tobytes("raw", "RGBX") if image.mode == "RGB" else image.tobytes())
    planes = (
        torch.frombuffer(raw, dtype=torch.uint8).view(1, image.height, image.width, -1).permute(0, 3, 1, 2)
    )
    resized = torch.nn.functional.interpolate(planes, (target[1], target[0]), mode="bicubic", antialias=True)
    return resized.numpy()[0, :3]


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
