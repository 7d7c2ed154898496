"""Opening encoded image files with Pillow, and with its plugins for HEIC and JPEG XL."""

import io
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import ModuleType

from PIL import Image, ImageFile, PngImagePlugin

from wdsgen.codecs.image import jpeg_xl, ppm
from wdsgen.codecs.limits import Limits
from wdsgen.runtime.errors import WdsgenError, cause_of

ORIGINAL_SIZE = "original_size"
"""The key in an image's `info` for the size in a PPM's comment, which Pillow skips."""

# Not every format that Pillow knows: it hands EPS, for example, to another program.
_READABLE = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "JPEG2000", "PPM")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_PNG_START = b"\x89PNG"
_PILLOWS_PNG_METADATA = 1 << 20
_raising_limit = threading.RLock()


def open_bytes(data: bytes, limits: Limits | None) -> Image.Image:
    """Open an image file by its content. The pixels are decoded later, where the format allows."""
    # A trainer may have told Pillow to paint over cut files. That must not hide them from us.
    if ImageFile.LOAD_TRUNCATED_IMAGES and (
        (data.startswith(b"\xff\xd8") and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"))
        or (data.startswith(_PNG_START) and b"IEND" not in data)
    ):
        raise OSError("its end is missing")
    if data.startswith(b"version https://git-lfs"):
        raise WdsgenError("the image is only a Git LFS pointer; `git lfs pull` fetches the data")
    if data[4:8] == b"ftyp":
        is_avif = b"avif" in data[8:40] or b"avis" in data[8:40]
        if is_avif and "AVIF" not in _formats():
            raise WdsgenError("the image is AVIF, which needs a decoder: pip install 'Pillow>=11.3'")
        if not is_avif and data[8:12] in _HEIF_BRANDS:
            return _open_heif(data)
    if data.startswith(jpeg_xl.STARTS):
        return _open_jpeg_xl(data, limits)
    if has_large_png_metadata(data):
        return _open_large_png(data, limits or Limits())
    image = _open(data, _formats())
    if image.format == "PPM":
        if ppm.is_cut(image, len(data)):
            raise OSError("its end is missing")
        if (header := ppm.read_header(data)) and header.original:
            image.info[ORIGINAL_SIZE] = header.original
    return image


def has_large_png_metadata(data: bytes) -> bool:
    """Whether this is a PNG whose compressed text or profile unpacks to more than stock Pillow accepts."""
    position = 8 if data.startswith(_PNG_START) else len(data)
    while position + 8 <= len(data):
        size, kind = struct.unpack_from(">I4s", data, position)
        if kind in (b"zTXt", b"iCCP", b"iTXt"):
            after_name = data[position + 8 : position + 8 + size].partition(b"\0")[2]
            # iTXt has two flags, a language and a translated name before its text. The others have one flag.
            packed = after_name[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else after_name[1:]
            with suppress(zlib.error):
                unpacked = zlib.decompressobj().decompress(packed, _PILLOWS_PNG_METADATA + 1)
                if len(unpacked) > _PILLOWS_PNG_METADATA:
                    return True
        position += size + 12
    return False


@cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _READABLE if name in Image.OPEN]


@contextmanager
def _with_limit(module: ModuleType, name: str, value: int | None) -> Iterator[None]:
    """Pillow's limits are global, so each is changed for the block alone."""
    with _raising_limit:
        usual = getattr(module, name)
        setattr(module, name, value)
        try:
            yield
        finally:
            setattr(module, name, usual)


def _open(data: bytes, formats: list[str]) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
    except Image.DecompressionBombError:
        with _with_limit(Image, "MAX_IMAGE_PIXELS", None):  # the caller checks --max-pixels
            image = Image.open(io.BytesIO(data), formats=formats)
    # In one call, the decoder gives up the interpreter lock once rather than every 64 KB.
    image.decodermaxblock = max(len(data), 1 << 16)
    return image


def _open_large_png(data: bytes, limits: Limits) -> Image.Image:
    with (
        _with_limit(PngImagePlugin, "MAX_TEXT_CHUNK", limits.max_line_size),
        _with_limit(PngImagePlugin, "MAX_TEXT_MEMORY", limits.max_line_size),
    ):
        try:
            image = _open(data, ["PNG"])
            limits.check_pixels(*image.size)
            image.load()  # metadata may also follow the pixels
        except ValueError as error:
            if "MAX_TEXT" not in str(error):
                raise
            raise WdsgenError(
                f"the PNG's metadata unpacks to over {limits.max_line_size:,} bytes (--max-line-size)"
            ) from None
    return image


def _open_heif(data: bytes) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise _needs_extra("HEIC", "heic") from None
    try:
        return HeifImageFile(io.BytesIO(data))
    except SyntaxError as error:
        raise OSError(f"as HEIC: {cause_of(error)}") from None


def _open_jpeg_xl(data: bytes, limits: Limits | None) -> Image.Image:
    try:
        from pillow_jxl.JpegXLImagePlugin import JXLImageFile
    except ImportError:
        raise _needs_extra("JPEG XL", "jxl") from None
    if limits:
        limits.check_pixels(*jpeg_xl.stated_size(data))
    try:
        image = JXLImageFile(io.BytesIO(data))
    except RuntimeError as error:
        raise OSError(f"as JPEG XL: {cause_of(error)}") from None
    if not image.jpeg:  # the decoder has turned the pixels upright, except those of a repacked JPEG
        image.info.pop("exif", None)
    return image


def _needs_extra(name: str, extra: str) -> WdsgenError:
    return WdsgenError(f"the image is {name}, which needs a decoder: pip install 'wdsgen[{extra}]'")
