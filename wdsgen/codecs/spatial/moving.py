"""Giving a tensor or a picture file the crop of the picture that it covers."""

from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import View, crop_box
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

_Box = tuple[float, float, float, float]
_VALUE_MODES = ("1", "L", "P", "I", "I;16", "I;16B", "F")
"""A lossless file in one of these modes holds labels or measurements, and not colours."""


def require_sides(key: str, rank: int) -> None:
    if rank < 2:
        raise WdsgenError(f"{key} cannot lie over a picture, since it has no height and width")


def cropped_tensor(
    value: np.ndarray, axes: tuple[int, int], picture: Size, target: Size, view: View, stride: int
) -> np.ndarray:
    """The part that a crop to `target` keeps, at 1/`stride` of that size. It is not mirrored.

    Floating values are filtered bilinearly, which invents no extremes. Others take their nearest neighbour.
    """
    planes = np.moveaxis(value, axes, (-1, -2))
    height, width = planes.shape[-2:]
    size = max(round(target[0] / stride), 1), max(round(target[1] / stride), 1)
    left, top, right, bottom = box = _box((width, height), picture, target, view)
    is_slice = (right - left, bottom - top) == size and left.is_integer() and top.is_integer()
    if is_slice or not npy.is_floating(value.dtype):
        out = planes[..., _nearest(top, bottom, size[1]), :][..., _nearest(left, right, size[0])]
    else:
        wide = npy.widen(planes).astype(np.float32).reshape(-1, height, width)
        resized = [
            np.asarray(Image.fromarray(one).resize(size, Image.Resampling.BILINEAR, box)) for one in wide
        ]
        out = npy.cast(np.reshape(resized, (*planes.shape[:-2], *size[::-1])), npy.dtype_name(value.dtype))
    return np.moveaxis(out, (-1, -2), axes)


def open_map(key: str, value: Any, limits: Limits | None = None) -> Image.Image:
    """A picture file with its values as stored if it has one lossless channel, and otherwise in RGB."""
    with images.reading_image(key):
        image = images.open_image(value, limits)
        if image.mode in _VALUE_MODES and not images.is_jpeg(image):
            image.load()
            return images.upright(image, images.orientation(image))
        return images.normalised(image, images.orientation(image)).convert("RGB")


def cropped_map(image: Image.Image, picture: Size, target: Size, view: View) -> Image.Image:
    """The part of what `open_map` gave that a crop to `target` keeps. It is not mirrored."""
    resampling = Image.Resampling.BICUBIC if image.mode == "RGB" else Image.Resampling.NEAREST
    box = _box(image.size, picture, target, view)
    if image.size == picture:  # so that the filter does not reach beyond the crop, as with the picture
        return image.crop(box).resize(target, resampling)
    return image.resize(target, resampling, box)


def _box(size: Size, picture: Size, target: Size, view: View) -> _Box:
    """The picture's crop box in a map of `size`, which covers the whole picture whatever its proportions."""
    left, top, right, bottom = crop_box(picture, target, view)
    (width, height), (across, down) = size, picture
    return left * width / across, top * height / down, right * width / across, bottom * height / down


def _nearest(start: float, stop: float, count: int) -> np.ndarray:
    return (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(np.intp)
