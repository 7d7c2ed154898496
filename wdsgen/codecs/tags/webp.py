"""A WebP's tags: EXIF, XMP and private chunks, and whatever follows its end."""

import struct

from wdsgen.codecs.tags import exif

_KEPT = (b"VP8 ", b"VP8L", b"VP8X", b"ALPH", b"ICCP", b"ANIM", b"ANMF")
_STRIPPERS = {b"EXIF": exif.strip_exif, b"XMP ": exif.strip_xmp}
_FLAGS = {b"EXIF": 0x08, b"XMP ": 0x04}
"""The bits by which the VP8X chunk announces these chunks."""


def strip(data: bytes) -> bytes:
    """The file without its tags. The same object if it has none."""
    end = min(8 + int.from_bytes(data[4:8], "little"), len(data))
    chunks: list[tuple[bytes, bytes]] = []
    position, is_changed = 12, bool(data[end:].strip(b"\0\r\n"))
    while position + 8 <= end:
        kind, size = struct.unpack_from("<4sI", data, position)
        payload = data[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
        if kind in _KEPT:
            chunks.append((kind, payload))
            continue
        kept = _STRIPPERS[kind](payload) if kind in _STRIPPERS else b""
        is_changed |= kept != payload
        if kept:
            chunks.append((kind, kept))
    return _file_of(chunks) if is_changed and chunks else data


def _file_of(chunks: list[tuple[bytes, bytes]]) -> bytes:
    absent = sum(_FLAGS[kind] for kind in _FLAGS.keys() - dict(chunks).keys())
    pieces = [b"WEBP"]
    for kind, payload in chunks:
        if kind == b"VP8X" and payload:
            payload = bytes([payload[0] & ~absent]) + payload[1:]
        pieces += [struct.pack("<4sI", kind, len(payload)), payload, bytes(len(payload) % 2)]
    return b"".join([b"RIFF", struct.pack("<I", sum(map(len, pieces))), *pieces])
