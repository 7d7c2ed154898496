"""Decoding a JPEG for a crop, at a reduced scale where that loses no detail that the crop keeps."""

import math
from typing import NamedTuple

import numpy as np
import simplejpeg

from wdsgen.codecs.image import profiles
from wdsgen.codecs.image.images import open_image, orientation, original_size
from wdsgen.runtime.arguments import Size

_MARGIN = 1.3
"""libjpeg's reduction aliases. With this much left for the bicubic filter, fine detail stays above 40 dB."""
_SHORTEST_REDUCED = 8
"""Below this many pixels, several of libjpeg's scales give the same size."""
_MODES = {"YCbCr": "RGBX", "Gray": "GRAY"}
_START, _START_OF_SCAN = b"\xff\xd8", 0xDA
_TAGS = (0xE1, 0xE2)
"""The markers of EXIF and XMP, and of a colour profile."""


class Decoded(NamedTuple):
    pixels: np.ndarray
    """uint8 [H,W,4] with an unused last channel, or [H,W,1] for grey."""
    scale: int
    """How many of the picture's pixels lie along the side of one of these."""
    size: Size
    """The picture's width and height at full scale."""
    original: Size
    """The picture's width and height before `--max-side` or `--short-side` shrank it."""


def decode_plain(data: bytes, target: Size) -> Decoded | None:
    """Decode a sound JPEG that is upright, and in sRGB or grey. None for any other file.

    This gives Pillow's pixels in a fifth less time, since no Python reads the file's tables.
    """
    if not data.startswith(_START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours not in _MODES:
            return None
        size = original = (width, height)
        if _has_tags(data):
            image = open_image(data)
            if orientation(image) != 1 or profiles.needs_conversion(image):
                return None
            original = original_size(image) or size
        scale = _scale_for(size, target)
        least = {"min_width": math.ceil(width / scale), "min_height": math.ceil(height / scale)}
        pixels = simplejpeg.decode_jpeg(data, _MODES[colours], **least if scale > 1 else {})
    except (ValueError, KeyError):  # Pillow reads past small faults, and names the others
        return None
    return Decoded(pixels, scale, size, original)


def _has_tags(data: bytes) -> bool:
    """True also if the segments before the pixels are laid out in an unusual way."""
    place = len(_START)
    while data[place : place + 1] == b"\xff" and (marker := data[place + 1]) not in (*_TAGS, 0xFF):
        if marker == _START_OF_SCAN:
            return False
        place += 2 + int.from_bytes(data[place + 2 : place + 4])
    return True


def _scale_for(size: Size, target: Size) -> int:
    """1, 2, 4 or 8: the most reduction after which a crop still covers `target`."""
    room = min(size[0] / target[0] / _MARGIN, size[1] / target[1] / _MARGIN, max(size) / _SHORTEST_REDUCED)
    return 2 ** min(int(math.log2(room)), 3) if room >= 2 else 1
