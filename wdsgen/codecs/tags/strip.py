"""Choosing a file's format by its content, and removing its tags."""

import struct

from wdsgen.codecs.tags import jpeg, matroska, mp4, png, webp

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


def strip_video(data: bytes, notes: list[str]) -> bytes | None:
    """An MP4, MOV or Matroska file without its tags, which is noted in `notes`. None if it does not parse."""
    try:
        stripped = matroska.strip(data) if data.startswith(matroska.START) else mp4.strip(data)
    except (ValueError, LookupError, struct.error, RecursionError):
        return None
    return _noted(data, stripped, notes)


def _noted(data: bytes, stripped: bytes, notes: list[str]) -> bytes:
    if stripped == data:
        return data
    notes.append(STRIPPED)
    return stripped
