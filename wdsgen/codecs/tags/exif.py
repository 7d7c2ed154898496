"""EXIF and XMP blocks, which every picture format embeds, and EXIF as text in a sample's JSON."""

import json
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from PIL.ExifTags import IFD, Base

PREFIX = b"Exif\0\0"
SHRUNK_FROM = re.compile(rb"wdsgen: shrunk from (\d{1,9})x(\d{1,9})")
"""The description of a picture that `--max-side` or `--short-side` shrank."""

_KEPT_NAMES = """
    Orientation ImageWidth ImageLength ExifImageWidth ExifImageHeight XResolution YResolution ResolutionUnit
    BitsPerSample SamplesPerPixel Compression CompressedBitsPerPixel PlanarConfiguration
    ColorSpace Gamma WhitePoint PrimaryChromaticities TransferFunction ReferenceBlackWhite InteropIndex
    PhotometricInterpretation ComponentsConfiguration YCbCrCoefficients YCbCrPositioning YCbCrSubSampling
    ExifOffset ExifInteroperabilityOffset ExifVersion FlashPixVersion Software FileSource SceneType
    DateTime DateTimeOriginal DateTimeDigitized SubsecTime SubsecTimeOriginal SubsecTimeDigitized
    Make Model LensMake LensModel LensSpecification FocalLength FocalLengthIn35mmFilm DigitalZoomRatio
    FocalPlaneXResolution FocalPlaneYResolution FocalPlaneResolutionUnit SensingMethod SceneCaptureType
    ExposureTime ExposureProgram ExposureMode ExposureBiasValue ShutterSpeedValue BrightnessValue
    FNumber ApertureValue MaxApertureValue ISOSpeedRatings SensitivityType RecommendedExposureIndex
    MeteringMode LightSource Flash WhiteBalance CustomRendered GainControl Contrast Saturation Sharpness
""".split()  # noqa: SIM905
_INTEROPERABILITY_VERSION = 2
_KEPT = {Base[name].value for name in _KEPT_NAMES} | {_INTEROPERABILITY_VERSION}
_KEPT_IN_TEXT = {
    name.lower()
    for name in (*_KEPT_NAMES, "ExifImageLength", "InteroperabilityOffset", "InteroperabilityIndex")
}
"""With the names that ExifRead has for three of them."""
_PERSONAL_WORDS = re.compile("gps|artist|author|copyright|owner|serial", re.IGNORECASE)

_SUBDIRECTORY = {0: IFD.Exif, IFD.Exif: IFD.Interop}
"""By the tag that points to a directory, the tag in it that points to the next one down."""
_VALUE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
"""In bytes, by TIFF's number for a type."""
_LONGEST_VALUE = 2048
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([2-8])')
_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:tiff="http://ns.adobe.com/tiff/1.0/" tiff:Orientation="%b"/>'
    b"</rdf:RDF></x:xmpmeta>"
)


class _Entry(NamedTuple):
    type: int
    values: int
    content: "bytes | dict[int, _Entry]"
    """Its values' bytes, or the directory that it points to."""


def strip_exif(block: bytes) -> bytes:
    """An EXIF block with only the kept tags: the same block if it has nothing else, and empty if it has none.

    Pillow's `Exif` is not used, since it cannot tell whether a block holds bytes that no tag points to.
    """
    tiff = block.removeprefix(PREFIX)
    order = {b"II": "<", b"MM": ">"}.get(tiff[:2])
    if order is None or len(tiff) < 8:
        return b""
    unused = bytearray(8) + tiff[8:]
    entries = _read_directory(tiff, order, struct.unpack_from(f"{order}I", tiff, 4)[0], 0, unused)
    if unused.count(0) == len(unused):
        return block
    if not entries:
        return b""
    header = block[: len(block) - len(tiff)] + tiff[:4] + struct.pack(f"{order}I", 8)
    return header + _directory_bytes(entries, order, 8)


def _read_directory(tiff: bytes, order: str, start: int, parent: int, unused: bytearray) -> dict[int, _Entry]:
    """The kept entries, by tag. Their bytes are zeroed in `unused`."""
    if start + 2 > len(tiff):
        return {}
    end = start + 2 + 12 * struct.unpack_from(f"{order}H", tiff, start)[0]
    unused[start : start + 2] = bytes(2)
    entries: dict[int, _Entry] = {}
    for at in range(start + 2, min(end, len(tiff) - 11), 12):
        tag, kind, values, offset = struct.unpack_from(f"{order}HHII", tiff, at)
        size = _VALUE_SIZES.get(kind, 0) * values
        place = offset if size > 4 else at + 8
        if not 0 < size <= _LONGEST_VALUE or place + size > len(tiff) or tag in entries:
            continue
        content = tiff[place : place + size]
        is_ours = tag == Base.ImageDescription and SHRUNK_FROM.fullmatch(content.rstrip(b"\0"))
        if tag == _SUBDIRECTORY.get(parent):
            entries[tag] = _Entry(4, 1, _read_directory(tiff, order, offset, tag, unused))
        elif is_ours or (tag in _KEPT and tag not in _SUBDIRECTORY.values()):
            entries[tag] = _Entry(kind, values, content)
            unused[place : place + size] = bytes(size)
        else:
            continue
        unused[at : at + 12] = bytes(12)
    return entries


def _directory_bytes(entries: Mapping[int, _Entry], order: str, start: int) -> bytes:
    """A directory that will lie at `start`, and after it the values that do not fit in its entries."""
    table, after = struct.pack(f"{order}H", len(entries)), b""
    table_end = start + 2 + 12 * len(entries) + 4
    for tag, (kind, values, content) in sorted(entries.items()):
        offset = table_end + len(after)
        if isinstance(content, dict):
            content = _directory_bytes(content, order, offset)
        if len(content) > 4:
            after += content + bytes(len(content) % 2)
            content = struct.pack(f"{order}I", offset)
        table += struct.pack(f"{order}HHI4s", tag, kind, values, content)
    return table + bytes(4) + after


def strip_xmp(packet: bytes) -> bytes:
    """An XMP packet with only this packet's orientation, or nothing if it does not turn the picture."""
    match = _XMP_ORIENTATION.search(packet)
    return _XMP % match[1] if match else b""


def strip_json(meta: Any) -> Any:
    """A sample's JSON with only the kept tags under "exif". The same object if it has no others.

    img2dataset stores there the text of a JSON object, with keys such as "GPS GPSLatitude" and "Image Make".
    """
    if not isinstance(meta, dict) or not meta.get("exif"):
        return meta
    tags = given = meta["exif"]
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            tags = json.loads(given)
    if not isinstance(tags, dict):
        return meta | {"exif": None} if _PERSONAL_WORDS.search(str(given)) else meta
    kept = {name: tags[name] for name in tags if str(name).rpartition(" ")[2].lower() in _KEPT_IN_TEXT}
    if len(kept) == len(tags):
        return meta
    return meta | {"exif": json.dumps(kept) if isinstance(given, str) else kept}
