"""Converting an image's pixels from its embedded ICC profile to sRGB."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

_TOLERANCE = 2
"""In 8-bit levels. The many profiles that are called sRGB differ from each other by this much."""
_LEVELS = (0, 8, 32, 96, 160, 224, 255)


def colour_mode(image: Image.Image) -> str:
    """The mode of the image's colours, without its alpha or palette: "L", "RGB" or "CMYK"."""
    if image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"):
        return "L"
    return "CMYK" if image.mode == "CMYK" else "RGB"


def needs_conversion(image: Image.Image) -> bool:
    """Whether the image has a usable profile that is not sRGB."""
    return _transform_of(image) is not None


def has_unusable_profile(image: Image.Image) -> bool:
    """Whether the image names a colour space that cannot be converted, so that it is taken as sRGB."""
    if profile := image.info.get("icc_profile"):
        return _transform(bytes(profile), colour_mode(image)) is None
    # HEIF may name its primaries by a number in place of a profile: 1 is sRGB's, and 2 is "unspecified".
    return image.info.get("nclx_profile", {}).get("color_primaries", 1) not in (1, 2)


def to_srgb(image: Image.Image) -> Image.Image:
    """An 8-bit image in sRGB, with its transparency. The same object if it needs no conversion."""
    transform, mode = _transform_of(image), colour_mode(image)
    if transform is None:
        return image
    colours = image.convert("RGBA") if image.has_transparency_data else image
    converted = transform.apply(colours.convert(mode))
    converted = converted.convert("L") if mode == "L" else converted
    converted.info = {}
    if image.has_transparency_data:
        converted.putalpha(colours.getchannel("A"))
    return converted


def _transform_of(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile, mode = image.info.get("icc_profile"), colour_mode(image)
    return _transform(bytes(profile), mode) if profile and _changes_colours(bytes(profile), mode) else None


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is damaged, or describes another mode than the image's."""
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


@lru_cache(16)
def _changes_colours(profile: bytes, mode: str) -> bool:
    """Judged by converting a grid of colours, since a profile's name may be anything."""
    transform = _transform(profile, mode)
    if transform is None or mode == "CMYK":
        return transform is not None
    grid = Image.fromarray(np.array([list(product(_LEVELS, repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(grid), int) - np.asarray(grid.convert("RGB"), int)
    return bool(np.abs(change).max() > _TOLERANCE)
