"""The size conditioning of SDXL and its heirs: where in its original a crop lies."""

import numpy as np

from wdsgen.codecs.crops import View, crop_box
from wdsgen.runtime.arguments import Size

SIZE_KEYS = ("original_size", "crop_top_left", "target_size")


def size_conditioning(original: Size, size: Size, target: Size, view: View) -> dict[str, np.ndarray]:
    """By batch key, int64 [2] with the height first, for a picture of `size` that was shrunk from `original`.

    As in diffusers' training scripts, the corner is measured after the picture has been resized to cover the
    target, and after any flip.
    """
    (width, height), (target_width, target_height) = size, target
    spare_width = max(width * target_height // height - target_width, 0)
    spare_height = max(height * target_width // width - target_height, 0)
    if view.place is None:
        top, left = round(spare_height / 2), round(spare_width / 2)
    else:
        scale = max(target_width / width, target_height / height)
        box = crop_box(size, target, view)
        top, left = min(round(box[1] * scale), spare_height), min(round(box[0] * scale), spare_width)
    values = (original[::-1], (top, spare_width - left if view.flip else left), target[::-1])
    return {key: np.array(value, np.int64) for key, value in zip(SIZE_KEYS, values, strict=True)}
