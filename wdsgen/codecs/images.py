"""Taking in images as people have them, and storing them upright in RGB or grey."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from wdsgen.codecs import npy
from wdsgen.codecs.limits import Limits
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError, cause_of

FORMATS = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP"}

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "PNG": {"compress_level": 3},
    "WEBP": {"quality": 95},
}
# Not everything that Pillow knows: it hands EPS, for one, to another program.
_READABLE = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_TAGS = (b"eXIf", b"Raw profile", b"XML:com.adobe.xmp", b"exif\0")
_raising_limit = threading.Lock()


@contextmanager
def reading_image(what: str) -> Iterator[None]:
    """Pillow's decoders raise a dozen kinds of exception on a bad file."""
    try:
        yield
    except (WdsgenError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise WdsgenError(f"{what} is empty, or is not an image in a known format") from None
    except Exception as error:
        raise WdsgenError(f"{what} is cut or damaged ({cause_of(error)})") from None


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _READABLE if name in Image.OPEN]


def open_image(value: Any, limits: Limits | None = None) -> Image.Image:
    """From encoded bytes (not yet decoded), a PIL image, or pixels as [H,W], [H,W,C] or [C,H,W]."""
    if isinstance(value, Image.Image):
        image = value
    elif isinstance(value, npy.Buffer):
        image = _open_bytes(bytes(value))
    elif isinstance(value, np.ndarray) or npy.is_tensor(value):
        image = _from_pixels(npy.to_array(value), npy.is_tensor(value))
    else:
        raise WdsgenError(f"an image must be bytes, a PIL image or an array, not {type(value).__name__}")
    if limits:
        limits.check_pixels(*image.size)
    return image


def _open_bytes(data: bytes) -> Image.Image:
    # A trainer may have told Pillow to paint over cut files. That must not hide them from us.
    if ImageFile.LOAD_TRUNCATED_IMAGES and (
        (data.startswith(b"\xff\xd8") and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"))
        or (data.startswith(b"\x89PNG") and b"IEND" not in data)
    ):
        raise OSError("its end is missing")
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
    except Image.DecompressionBombError:
        with _raising_limit:  # our own limit, which the user can set, is checked next
            usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            try:
                image = Image.open(io.BytesIO(data), formats=_formats())
            finally:
                Image.MAX_IMAGE_PIXELS = usual
    # In one call, the decoder gives up the interpreter lock once rather than every 64 KB.
    image.decodermaxblock = max(len(data), 1 << 16)
    return image


def _from_pixels(pixels: np.ndarray, channels_first: bool) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and (channels_first or pixels.shape[2] > 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (3, 4)):
        raise WdsgenError(f"an array of shape {pixels.shape} is not an image")
    if pixels.dtype != np.uint8:
        values = npy.widen(pixels) / (65535 if pixels.dtype == np.uint16 else 1)
        if not (values.min() >= 0 and values.max() <= 1):
            raise WdsgenError(
                f"pixels must be uint8, or lie in 0..1; these reach {values.min()}..{values.max()}"
            )
        pixels = np.rint(values * 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(pixels))


def orientation(image: Image.Image) -> int:
    """The EXIF orientation still to be applied: 1 where it is absent or invalid."""
    if not is_jpeg(image):
        image.load()  # a PNG may keep the tag after its pixels, and Pillow turns a TIFF as it loads it
    elif "exif" not in image.info and "xmp" not in image.info:
        return 1
    with suppress(Exception):  # a broken EXIF block does not spoil the picture
        value = image.getexif().get(_ORIENTATION)
        if value in _TURNS:
            return int(value)
    return 1


def measure_image(value: Any) -> Size:
    """The upright size, from the header alone where that is safe."""
    with reading_image("the image"):
        image = open_image(value)
        is_untagged = (
            image.format == "PNG" and isinstance(value, bytes) and not any(tag in value for tag in _PNG_TAGS)
        )
        turn = 1 if is_untagged else orientation(image)
        return upright_size(image.size, turn)


def is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def upright_size(size: Size, turn: int) -> Size:
    return (size[1], size[0]) if turn >= 5 else size


def is_plain(image: Image.Image) -> bool:
    return image.mode in ("RGB", "L") and "transparency" not in image.info


def normalised(image: Image.Image, turn: int) -> Image.Image:
    """Upright, in RGB or grey, on white."""
    if not is_plain(image):
        image = _flattened(image)
    return image.transpose(_TURNS[turn]) if turn != 1 else image


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's convert() clips these at 255 where it should scale them.
        values = np.asarray(image).astype(np.float32)
        is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
        full = 65535 if is_16_bit else next((top for top in (1, 255, 65535) if values.max() <= top), 0)
        if values.min() < 0 or not full:
            raise WdsgenError(
                f"the image has 32-bit values of no known range ({values.min()}..{values.max()})"
            )
        values[values == image.info.get("transparency")] = full
        return Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(Exception):  # without a usable profile, the plain formula below is the best there is
            from PIL import ImageCms

            target = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(image, io.BytesIO(profile), target, outputMode="RGB")
            return converted or image
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def encode_image(image: Image.Image, suffix: str) -> bytes:
    if image.info:  # or Pillow would write a stale orientation or profile back
        image = image.copy()
        image.info = {}
    buffer = io.BytesIO()
    try:
        image.save(buffer, FORMATS[suffix], **_SAVE_OPTIONS[FORMATS[suffix]])
    except (OSError, ValueError) as error:
        raise WdsgenError(
            f"a {image.width}×{image.height} image cannot be stored as {suffix} ({cause_of(error)}); "
            "see --image-format and --max-side"
        ) from None
    return buffer.getvalue()


def shrunk_size(size: Size, max_side: int | None) -> Size:
    scale = min((max_side or max(size)) / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def store_image(
    value: Any, suffix: str | None, max_side: int | None, limits: Limits
) -> tuple[Any, Size, int]:
    """Check an image, and give its bytes for the tar, its upright size and the orientation it came with.

    A file that needs no correction comes back as the same object. So does any, if `suffix` is None.
    """
    with reading_image("the image"):
        image = open_image(value, limits)
        turn = orientation(image)
        upright = upright_size(image.size, turn)
        size = shrunk_size(upright, max_side)
        has_format = suffix and ("JPEG" if is_jpeg(image) else image.format) == FORMATS[suffix]
        is_ready = has_format and turn == 1 and size == upright and is_plain(image)
        if isinstance(value, npy.Buffer) and (is_ready or suffix is None):
            image.draft("L", (1, 1))  # every block of a JPEG is still read, in half the time
            image.load()
            return value, upright, turn
        image = normalised(image, turn)
        if size != upright:
            image = image.resize(size, Image.Resampling.LANCZOS)
        return encode_image(image, suffix or "png"), size, turn


def store_mask(value: Any, image_size: Size | None, image_turn: int, limits: Limits) -> bytes:
    """A loss mask as a grey PNG, upright like its image."""
    with reading_image("the loss mask"):
        mask = open_image(value, limits)
        turn = orientation(mask)
        # A mask with no tag of its own is taken as upright, unless only its image's turn makes it fit.
        if image_size and turn == 1 and not _same_shape(mask.size, image_size):
            turn = image_turn
        mask = normalised(mask, turn).convert("L")
        if image_size and not _same_shape(mask.size, image_size):
            raise WdsgenError(
                f"the loss mask is {mask.width}×{mask.height} and does not fit "
                f"its image of {image_size[0]}×{image_size[1]}"
            )
        if image_size and mask.size != image_size:
            mask = mask.resize(image_size, Image.Resampling.BILINEAR)
        return encode_image(mask, "png")


def _same_shape(a: Size, b: Size) -> bool:
    """Whether one is the other scaled, give or take a pixel of rounding in each."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a, *b) * 1.5


@lru_cache(64)
def white_mask(size: Size) -> bytes:
    return encode_image(Image.new("L", size, 255), "png")
