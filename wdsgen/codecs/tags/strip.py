"""Choosing a file's format by its content, and removing its tags."""

import struct

from wdsgen.codecs.tags import jpeg, matroska, mp4, png, webp
from wdsgen.storage.large import AnyBytes

STRIPPED = "pictures and videos stripped of tags"
"""What a summary counts."""


def strip_picture(data: bytes, notes: list[str]) -> bytes:
    """A JPEG, PNG or WebP without its tags, which is noted in `notes`. Other bytes come back unchanged."""
    if data.startswith(jpeg.START):
        return _noted(data, jpeg.strip(data), notes)
    if data.startswith(png.START):
        return _noted(data, png.strip(data), notes)
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return _noted(data, webp.strip(data), notes)
    return data


def strip_video(data: AnyBytes, notes: list[str]) -> AnyBytes | None:
    """An MP4, MOV or Matroska file without its tags, which is noted in `notes`. None if it does not parse.

    The result is of the same type as `data`, and is the same object if there are no tags.
    """
    try:
        stripped = matroska.strip(data) if data[:4] == matroska.START else mp4.strip(data)
    except (ValueError, LookupError, struct.error, RecursionError):
        return None
    if stripped is not data:
        notes.append(STRIPPED)
    return stripped


def _noted(data: bytes, stripped: bytes, notes: list[str]) -> bytes:
    if stripped == data:
        return data
    notes.append(STRIPPED)
    return stripped
