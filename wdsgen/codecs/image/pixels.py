"""Scaling decoded pixels, and taking them apart into a batch's planes.

Pixels are uint8 [H,W,1] for grey, and otherwise [H,W,4] with an unused last channel, so that each is a word.
"""

import math
import threading
from importlib.util import find_spec

import numpy as np
from PIL import Image

from wdsgen.runtime.arguments import Size

_HAS_RESIZER = find_spec("cykooz_resizer") is not None
"""The fast resizer is a dependency only on platforms where it has a wheel."""
_thread = threading.local()


def pixels_of(image: Image.Image) -> np.ndarray:
    """The pixels of an image whose mode is RGB or L."""
    data = image.tobytes("raw", "L" if image.mode == "L" else "RGBX")
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


def resized(pixels: np.ndarray, target: Size, box: tuple[float, float, float, float]) -> np.ndarray:
    """Scale a box to `target`. Its edges may be fractions, since rounding them would shift the picture."""
    left, top, right, bottom = box
    x, y = int(left), int(top)
    pixels = pixels[y : math.ceil(bottom), x : math.ceil(right)]  # or the filter would reach beyond it
    pixels = np.ascontiguousarray(pixels)
    left, top, right, bottom = left - x, top - y, right - x, bottom - y
    height, width, channels = pixels.shape
    if (width, height) == target == (right - left, bottom - top):
        return pixels
    if not _HAS_RESIZER:
        image = Image.frombytes("L" if channels == 1 else "RGBX", (width, height), pixels.tobytes())
        return pixels_of(image.resize(target, Image.Resampling.BICUBIC, (left, top, right, bottom)))
    from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    if not hasattr(_thread, "resizer"):
        bicubic = ResizeAlg.convolution(FilterType.catmull_rom)  # Pillow's filter, at three times its speed
        _thread.resizer, _thread.options = Resizer(), ResizeOptions(bicubic, use_alpha=False)
    _thread.options.crop_box = CropBox(left, top, right - left, bottom - top)
    kind = PixelType.U8 if channels == 1 else PixelType.U8x4
    source, scaled = ImageData(width, height, kind, pixels.tobytes()), ImageData(*target, kind)
    _thread.resizer.resize(source, scaled, _thread.options)
    return np.frombuffer(scaled.get_buffer(), np.uint8).reshape(target[1], target[0], channels)


def planes_of(pixels: np.ndarray) -> np.ndarray:
    """uint8 [3,H,W], from contiguous pixels."""
    height, width, channels = pixels.shape
    if channels == 1:
        return np.broadcast_to(pixels[..., 0], (3, height, width))
    # numpy moves strided bytes one at a time, but narrows contiguous words with vector instructions. A plane
    # is the low bytes of the words that start at its channel. The last pixel's would reach past the end.
    planes = np.empty((3, height * width), np.uint8)
    planes[:, :-1] = np.ndarray((3, height * width - 1), "<u4", pixels, 0, (1, channels))
    planes[:, -1] = pixels[-1, -1, :3]
    return planes.reshape(3, height, width)
