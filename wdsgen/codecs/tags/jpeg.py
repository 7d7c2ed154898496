"""A JPEG's tags: application segments, comments, and whatever follows the end of the picture."""

import re

import numpy as np

from wdsgen.codecs.tags import exif

START = b"\xff\xd8\xff"

_START_OF_SCAN, _END, _COMMENT = 0xDA, 0xD9, 0xFE
_APP0, _APP1, _APP15 = 0xE0, 0xE1, 0xEF
_LONGEST_PAYLOAD = 0xFFFF - 2
_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_KEPT_PAYLOADS = {
    _APP0: re.compile(rb"AVI1.{0,12}", re.DOTALL),
    0xE2: re.compile(rb"ICC_PROFILE\0.*", re.DOTALL),
    0xEC: re.compile(rb"Ducky\0\x01\0\x04.{4}\0\0", re.DOTALL),  # Photoshop's quality setting alone
    0xEE: re.compile(rb"Adobe.{7,9}", re.DOTALL),  # says how the colours are coded
    _COMMENT: re.compile(
        rb"(Lavc[\d.]*|CS=ITU601|Created with (The )?GIMP"
        rb"|CREATOR: gd-jpeg v1\.0 \(using IJG JPEG v\d+\), (default quality|quality = \d+))[\n\0]*"
    ),
}
_IS_MARKER = np.zeros(256, bool)
"""By the byte after 0xFF, whether the two start a segment or end the picture."""
_IS_MARKER[0xC0:0xD0] = _IS_MARKER[0xD9:0xFF] = True


def strip(data: bytes) -> bytes:
    """The file without its tags. The same object if it has none."""
    edits: list[tuple[int, int, bytes]] = []  # a start, a stop, and the bytes that replace that range
    position, is_in_scan = 2, False
    for start in _markers(data):
        if start < position:
            continue
        if start > position and not is_in_scan and _has_content(data[position:start]):
            edits.append((position, start, b""))
        marker = data[start + 1]
        if marker == _END:
            # Further pictures and a motion photo's video lie here.
            if _has_content(data[start + 2 :]):
                edits.append((start + 2, len(data), b""))
            break
        position = start + 2 + max(int.from_bytes(data[start + 2 : start + 4], "big"), 2)
        is_in_scan = marker == _START_OF_SCAN
        if _APP0 <= marker <= _APP15 or marker == _COMMENT:
            payload = data[start + 4 : position]
            kept = _kept_payload(marker, payload)
            if kept != payload:
                edits.append((start, position, _segment(marker, kept)))
    return _edited(data, edits) if edits else data


def _markers(data: bytes) -> list[int]:
    """Where a marker may start. The coded pixels state no length, so every byte is looked at."""
    values = np.frombuffer(data, np.uint8)
    starts = (values[:-1] == 0xFF).nonzero()[0]
    return starts[_IS_MARKER.take(values.take(starts + 1))].tolist()


def _has_content(gap: bytes) -> bool:
    return bool(gap.strip(b"\0\xff\r\n"))


def _kept_payload(marker: int, payload: bytes) -> bytes:
    if marker == _APP0 and payload.startswith(b"JFIF\0"):
        return payload[:12] + bytes(2) if any(payload[12:]) else payload  # without a thumbnail
    if marker == _APP1 and payload.startswith(exif.PREFIX):
        return exif.strip_exif(payload)
    if marker == _APP1 and payload.startswith(_XMP_PREFIX):
        packet = exif.strip_xmp(payload)
        return _XMP_PREFIX + packet if packet else b""
    return payload if marker in _KEPT_PAYLOADS and _KEPT_PAYLOADS[marker].fullmatch(payload) else b""


def _segment(marker: int, payload: bytes) -> bytes:
    if not 0 < len(payload) <= _LONGEST_PAYLOAD:
        return b""
    return bytes((0xFF, marker)) + (len(payload) + 2).to_bytes(2, "big") + payload


def _edited(data: bytes, edits: list[tuple[int, int, bytes]]) -> bytes:
    pieces, position = [], 0
    for start, stop, replacement in edits:
        pieces += [data[position:start], replacement]
        position = stop
    return b"".join([*pieces, data[position:]])
