"""Reading images of any common kind, and storing them upright in sRGB or grey."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.image import ppm, profiles
from wdsgen.codecs.image.alignment import can_be_aligned, same_proportions
from wdsgen.codecs.image.formats import ORIGINAL_SIZE, has_large_png_metadata, open_bytes
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tags.exif import SHRUNK_FROM
from wdsgen.codecs.tensor import npy
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError, cause_of

FORMATS = {"jpg": "JPEG", "png": "PNG", "webp": "WEBP", "ppm": "PPM"}
FRAMES_LEFT_OUT = "animations and multi-page images cut to one frame"

_DESCRIPTION = 0x010E
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "PNG": {"compress_level": 3},
    "WEBP": {"quality": 95},
}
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


@contextmanager
def reading_image(what: str) -> Iterator[None]:
    """Turn whatever Pillow raises on a bad file into a `WdsgenError` that starts with `what`."""
    try:
        yield
    except (WdsgenError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise WdsgenError(f"{what} is empty, or is not an image in a known format") from None
    except Exception as error:
        raise WdsgenError(f"{what} is cut or damaged ({cause_of(error)})") from None


def open_image(value: Any, limits: Limits | None = None) -> Image.Image:
    """Open a file's bytes (lazily), a PIL image, or pixels of shape [H,W], [H,W,C] or [C,H,W]."""
    if isinstance(value, Image.Image):
        image = value
    elif isinstance(value, npy.Buffer):
        image = open_bytes(bytes(value), limits)
    elif isinstance(value, np.ndarray) or npy.is_tensor(value):
        image = _from_pixels(npy.to_array(value), npy.is_tensor(value))
    else:
        raise WdsgenError(f"an image must be bytes, a PIL image or an array, not {type(value).__name__}")
    if limits:
        limits.check_pixels(*image.size)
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


def measure_image(value: Any, limits: Limits | None = None) -> Size:
    """The upright size, from the header alone where that is safe."""
    with reading_image("the image"):
        image = open_image(value, limits)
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
    """Upright, in 8-bit sRGB or grey, with any transparency composited on white."""
    return upright(_on_white(profiles.to_srgb(_in_8_bits(image))), turn)


def split_alpha(data: bytes, limits: Limits) -> tuple[Any, Image.Image | None]:
    """An image's colours, also those under its transparent parts, and its alpha channel; both upright.

    An image without transparency comes back as it is, with None.
    """
    with reading_image("the image"):
        image = open_image(data, limits)
        if not image.has_transparency_data:
            return data, None
        turn = orientation(image)
        rgba = upright(profiles.to_srgb(_in_8_bits(image)).convert("RGBA"), turn)
        rgba.info = {}  # or the orientation would be applied again
        return rgba.convert("RGB"), rgba.getchannel("A")


def upright(image: Image.Image, turn: int) -> Image.Image:
    return image.transpose(_TURNS[turn]) if turn != 1 else image


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's convert() clips 16-bit and 32-bit grey at 255 where it should scale it."""
    if not image.mode.startswith("I") and image.mode != "F":
        return image
    values = np.asarray(image).astype(np.float32)
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    full = 65535 if is_16_bit else next((top for top in (1, 255, 65535) if values.max() <= top), 0)
    if values.min() < 0 or not full:
        raise WdsgenError(f"the image has 32-bit values of no known range ({values.min()}..{values.max()})")
    values[values == image.info.get("transparency")] = full
    scaled = Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))
    scaled.info["icc_profile"] = image.info.get("icc_profile")
    return scaled


def _on_white(image: Image.Image) -> Image.Image:
    if is_plain(image):
        return image
    mode = "L" if profiles.colour_mode(image) == "L" else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def original_size(image: Image.Image) -> Size | None:
    """The size that a stored picture had before `--max-side` or `--short-side` shrank it, if one did."""
    match = SHRUNK_FROM.search(image.info.get("exif") or b"")
    return (int(match[1]), int(match[2])) if match else image.info.get(ORIGINAL_SIZE)


def encode_image(image: Image.Image, suffix: str, original: Size | None = None) -> bytes:
    """An image file with no tags, except for the `original` size in its EXIF description or PPM comment."""
    description = "wdsgen: shrunk from {}x{}".format(*original) if original else None
    try:
        if suffix == ppm.SUFFIX:
            return ppm.encode(image, description)
        return _compressed(image, FORMATS[suffix], description)
    except (OSError, ValueError) as error:
        raise WdsgenError(
            f"a {image.width}×{image.height} image cannot be stored as {suffix} ({cause_of(error)}); "
            "see --image-format and --max-side"
        ) from None


def _compressed(image: Image.Image, image_format: str, description: str | None) -> bytes:
    options = dict(_SAVE_OPTIONS[image_format])
    if description:
        exif = Image.Exif()
        exif[_DESCRIPTION] = description
        options["exif"] = exif.tobytes()
    if image.info:  # or Pillow would write a stale orientation or profile back
        image = image.copy()
        image.info = {}
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def shrunk_size(size: Size, max_side: int | None, short_side: int | None = None) -> Size:
    """The size within both limits, for the longer and for the shorter side. It never enlarges."""
    scale = min((max_side or max(size)) / max(size), (short_side or min(size)) / min(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def store_image(
    value: Any,
    suffix: str | None,
    max_side: int | None,
    limits: Limits,
    notes: list[str] | None = None,
    short_side: int | None = None,
) -> tuple[Any, Size, int]:
    """Check an image, and give its bytes for the tar, its upright size and the orientation it came with.

    A file that needs no correction comes back as the same object. If `suffix` is None, every file does.
    What a summary should count about the image, such as frames that are left out, is appended to `notes`.
    """
    with reading_image("the image"):
        image = open_image(value, limits)
        if notes is not None:
            notes += _notes_on(image)
        turn = orientation(image)
        upright = upright_size(image.size, turn)
        size = shrunk_size(upright, max_side, short_side)
        if isinstance(value, npy.Buffer) and (
            suffix is None or (turn == 1 and size == upright and _is_ready(image, bytes(value), suffix))
        ):
            if is_jpeg(image):
                image.draft("L", (1, 1))  # every block is still read, in half the time
            image.load()
            return value, upright, turn
        original = original_size(image) or (upright if size != upright else None)
        image = normalised(image, turn)
        if size != upright:
            image = image.resize(size, Image.Resampling.LANCZOS)
        return encode_image(image, suffix or "png", original), size, turn


def _is_ready(image: Image.Image, data: bytes, suffix: str) -> bool:
    """Whether the file has the wanted format, and gives the right pixels without its metadata."""
    if ("JPEG" if is_jpeg(image) else image.format) != FORMATS[suffix] or not is_plain(image):
        return False
    if suffix == ppm.SUFFIX:
        return ppm.read_header(data) is not None
    return not (profiles.needs_conversion(image) or has_frames(image) or has_large_png_metadata(data))


def has_frames(image: Image.Image) -> bool:
    """Whether it is an animation, or has several pages."""
    # The further pictures in a phone's JPEG are previews and depth maps.
    return not is_jpeg(image) and getattr(image, "is_animated", False)


def _notes_on(image: Image.Image) -> list[str]:
    found = {
        FRAMES_LEFT_OUT: has_frames(image),
        "images converted to sRGB": profiles.needs_conversion(image),
        "unusable colour profiles taken as sRGB": profiles.has_unusable_profile(image),
    }
    return [note for note, applies in found.items() if applies]


def stretched(value: Any, size: Size, limits: Limits) -> Image.Image:
    """The whole picture, upright, resized to `size` whatever its aspect ratio."""
    with reading_image("the image"):
        image = open_image(value, limits)
        image = normalised(image, orientation(image)).resize(size, Image.Resampling.LANCZOS)
    image.info = {}  # or the orientation would be applied again
    return image


def store_mask(
    value: Any,
    image_size: Size | None,
    image_turn: int,
    limits: Limits,
    given_size: Size | None = None,
    what: str = "image",
) -> bytes:
    """A loss mask as a grey PNG, upright like its image and of the same size.

    `given_size` is the image's size before it was shrunk to `image_size`. `what` is what an error
    calls the image, such as "video".
    """
    with reading_image("the loss mask"):
        mask = open_image(value, limits)
        turn = orientation(mask)
        if (
            image_size
            and turn == 1
            and _is_turned_like_its_image(mask.size, given_size or image_size, image_turn)
        ):
            turn = image_turn
        # Its values are weights, so no colour profile applies to them.
        mask = upright(_on_white(_in_8_bits(mask)), turn).convert("L")
        if image_size and mask.size != image_size:
            width, height = given_size or image_size
            if not (same_proportions(mask.size, image_size) or can_be_aligned(mask.size, (width, height))):
                raise WdsgenError(
                    f"the loss mask is {mask.width}×{mask.height} and does not fit "
                    f"its {what} of {width}×{height}"
                )
            mask = mask.resize(image_size, Image.Resampling.BILINEAR)
        return encode_image(mask, "png")


def _is_turned_like_its_image(mask: Size, image: Size, image_turn: int) -> bool:
    """A mask without an orientation is taken as upright, unless it fits better when it is turned."""
    if same_proportions(mask, image):
        return False
    return same_proportions(upright_size(mask, image_turn), image) or not can_be_aligned(mask, image)


@lru_cache(64)
def white_mask(size: Size) -> bytes:
    return encode_image(Image.new("L", size, 255), "png")
