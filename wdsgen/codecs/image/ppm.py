"""Uncompressed pixels as a binary PPM file: writing one, and copying a crop out of it without a decoder."""

import re
from typing import NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.tags.exif import SHRUNK_FROM
from wdsgen.codecs.tensor.npy import Buffer
from wdsgen.runtime.arguments import Size

SUFFIX = "ppm"

_HEADER = re.compile(rb"P([56])\s(?:# %b\n)?([1-9]\d{0,8})\s([1-9]\d{0,8})\s255\s" % SHRUNK_FROM.pattern)
_BYTES_PER_PIXEL = {"L": 1, "I": 2, "RGB": 3}
_WORD = np.dtype("<u4")


class Header(NamedTuple):
    size: Size
    channels: int
    start: int
    """Where the pixels begin."""
    original: Size | None
    """The picture's width and height before it was shrunk. None if it was not shrunk."""


def read_header(data: Buffer) -> Header | None:
    """The header of a whole 8-bit file that has nothing but its pixels and our comment. Otherwise None."""
    match = _HEADER.match(data)
    if not match:
        return None
    kind, first_width, first_height, width, height = match.groups()
    size, channels = (int(width), int(height)), 3 if kind == b"6" else 1
    if len(data) != match.end() + size[0] * size[1] * channels:
        return None
    return Header(size, channels, match.end(), (int(first_width), int(first_height)) if first_width else None)


def encode(image: Image.Image, comment: str | None) -> bytes:
    """P6 for RGB and P5 for grey. Pillow's writer has no comments, and drops an alpha channel silently."""
    if image.mode not in ("RGB", "L"):
        raise ValueError(f"its mode is {image.mode}, and not RGB or L")
    lines = ["P6" if image.mode == "RGB" else "P5"]
    if comment:
        lines.append(f"# {comment}")
    lines.append(f"{image.width} {image.height}\n255\n")
    return "\n".join(lines).encode() + image.tobytes()


def is_cut(image: Image.Image, file_size: int) -> bool:
    """Whether an opened binary file ends before its last pixel."""
    decoder, _, start, _ = image.tile[0]  # type: ignore[attr-defined]
    pixel_bytes = image.width * image.height * _BYTES_PER_PIXEL.get(image.mode, 0)
    return bool(decoder == "raw" and file_size < start + pixel_bytes)


def copy_crop(data: Buffer, header: Header, left: int, top: int, flip: bool, out: np.ndarray) -> None:
    """Fill `out`, which is uint8 [3,H,W], with the pixels from this corner on."""
    shape, step = out.shape[1:], header.channels
    row = header.size[0] * step
    start = header.start + top * row + left * step
    if flip:
        start += (shape[1] - 1) * step
    strides = (row, -step if flip else step)
    if header.channels == 1:
        out[0] = np.ndarray(shape, np.uint8, data, start, strides)
        out[1:] = out[0]
        return
    # numpy moves strided values one at a time, but narrows contiguous ones with vector instructions. So each
    # pixel is moved once, as a word, and each plane is the low bytes of the words at some offset. A word
    # starts one byte before its pixel, since no byte follows the last pixel.
    words = np.empty((shape[0] * shape[1] + 1) * _WORD.itemsize, np.uint8)
    np.ndarray(shape, _WORD, words)[...] = np.ndarray(shape, _WORD, data, start - 1, strides)
    out[...] = np.ndarray(out.shape, _WORD, words, 1, (1, shape[1] * _WORD.itemsize, _WORD.itemsize))
