"""Pictures for the tests of images and crops."""

import io

import numpy as np
from PIL import Image


def scene(width, height, seed=0):
    """Smooth colours with no symmetry, so that any wrong turn or shift shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format, orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def as_a_camera_stores(image, orientation):
    """The pixels that look like `image` once the EXIF orientation is applied."""
    pixels = np.asarray(image)
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    return Image.fromarray(np.ascontiguousarray(pixels.swapaxes(0, 1) if orientation >= 5 else pixels))


def psnr(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    assert a.shape == b.shape
    return 10 * np.log10(255**2 / max(np.mean((a - b) ** 2), 1e-10))
