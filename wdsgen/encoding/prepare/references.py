"""The rules by which editing pipelines resize the pictures that they are given.

Each takes an upright RGB picture, and gives the very pixels that the pipeline hands its VAE.
"""

import math
from collections.abc import Callable

from PIL import Image

from wdsgen.encoding.models.pretrained import library
from wdsgen.runtime.errors import WdsgenError

Resizing = Callable[[Image.Image], Image.Image]

SIDE = 1024
"""The side of the square whose area all these pipelines aim at."""


def kontext(image: Image.Image) -> Image.Image:
    """Stretched to the nearest of the sizes that the model was trained on."""
    sizes = library("diffusers.pipelines.flux.pipeline_flux_kontext").PREFERRED_KONTEXT_RESOLUTIONS
    size = min(sizes, key=lambda size: (abs(image.width / image.height - size[0] / size[1]), size))
    return image.resize(size, Image.Resampling.LANCZOS)


def flux2(image: Image.Image) -> Image.Image:
    """Shrunk if it is too large, never enlarged, and cut at its centre to multiples of 16."""
    _check_shape(image, shortest=64, ratio=8)
    if image.width * image.height > SIDE**2:
        scale = math.sqrt(SIDE**2 / (image.width * image.height))
        image = image.resize((int(image.width * scale), int(image.height * scale)), Image.Resampling.LANCZOS)
    width, height = (side // 16 * 16 for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def qwen(image: Image.Image, side: int = SIDE) -> Image.Image:
    """Stretched to multiples of 32 with about the area of this square. The text encoder's are made so too."""
    _check_shape(image, shortest=1, ratio=100)  # the language model's processor refuses twice that
    ratio = image.width / image.height
    ideal = math.sqrt(side**2 * ratio)
    width, height = (max(round(length / 32), 1) * 32 for length in (ideal, ideal / ratio))
    return image.resize((width, height), Image.Resampling.LANCZOS)


def _check_shape(image: Image.Image, shortest: int, ratio: int) -> None:
    size = f"it is {image.width}×{image.height}"
    if min(image.size) < shortest:
        raise WdsgenError(f"{size}, and this model's pipeline takes no side under {shortest}")
    if max(image.size) > ratio * min(image.size):
        raise WdsgenError(f"{size}, and this model takes no picture longer than {ratio}:1")
