"""The size conditioning of SDXL and later models: where a crop lies in the original picture."""

from collections.abc import Mapping

import numpy as np

from wdsgen.codecs.image.crops import View, crop_box
from wdsgen.runtime.arguments import Size

SIZE_KEYS = ("original_size", "crop_top_left", "target_size")


def size_conditioning(
    original: Size, size: Size, target: Size, view: View, earlier: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """By batch key, int64 [2] with the height first, for a picture of `size` that was shrunk from `original`.

    As in diffusers' training scripts, the corner is measured after the picture has been resized to cover the
    target, and after any flip.

    Args:
        earlier: If the picture is itself a crop that `encode` made, that crop's values. The crops add up.
    """
    width, height = original
    corner = np.array(crop_corner(original, size, target, view))
    if "crop_top_left" in earlier:
        scale = max(np.divide(target[::-1], earlier.get("target_size", (height, width))))
        corner = corner + np.rint(earlier["crop_top_left"] * scale)
    values = (earlier.get("original_size", (height, width)), corner, target[::-1])
    return {key: np.array(value, np.int64) for key, value in zip(SIZE_KEYS, values, strict=True)}


def crop_corner(original: Size, size: Size, target: Size, view: View) -> tuple[int, int]:
    """The top and left of a crop, as `size_conditioning` measures them."""
    (width, height), (target_width, target_height) = original, target
    spare_width = max(width * target_height // height - target_width, 0)
    spare_height = max(height * target_width // width - target_height, 0)
    if view.place is None:
        top, left = round(spare_height / 2), round(spare_width / 2)
    else:
        scale = max(target_width / size[0], target_height / size[1])
        box = crop_box(size, target, view)
        top, left = min(round(box[1] * scale), spare_height), min(round(box[0] * scale), spare_width)
    return top, spare_width - left if view.flip else left
