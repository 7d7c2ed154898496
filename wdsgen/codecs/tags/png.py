"""A PNG's tags: EXIF, text and private chunks, and whatever follows its end."""

import re
import struct
import zlib

from wdsgen.codecs.tags import exif

START = b"\x89PNG\r\n\x1a\n"

_KEPT = {
    *(b"IHDR", b"PLTE", b"IDAT", b"IEND", b"CgBI", b"tRNS", b"acTL", b"fcTL", b"fdAT"),
    *(b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI", b"sBIT", b"bKGD", b"hIST", b"sPLT"),
    *(b"pHYs", b"oFFs", b"sCAL", b"pCAL", b"sTER", b"vpAg", b"caNv", b"tIME"),
}
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_KEPT_KEYWORDS = re.compile(rb"Software|Creation Time|date:(create|modify|timestamp)|Raw profile type ic[cm]")
_XMP_KEYWORD = b"XML:com.adobe.xmp"
_LONGEST_TEXT = 1 << 20


def strip(data: bytes) -> bytes:
    """The file without its tags. The same object if it has none."""
    view = memoryview(data)
    chunks: list[tuple[bytes, memoryview]] = []
    position, kind = len(START), b""
    while position + 8 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, position)
        chunks.append((kind, view[position : position + size + 12]))
        position += size + 12
    has_exif = b"eXIf" in dict(chunks)
    pieces: list[bytes | memoryview] = [START]
    is_changed = bool(data[position:].strip(b"\0\r\n"))
    for kind, chunk in chunks:
        replacement = None if kind in _KEPT else _replacement(kind, bytes(chunk[8:-4]), has_exif)
        pieces.append(chunk if replacement is None else replacement)
        is_changed |= replacement is not None
    return b"".join(pieces) if is_changed else data


def _replacement(kind: bytes, payload: bytes, has_exif: bool) -> bytes | None:
    """The chunk that takes this chunk's place, which may be empty. None keeps it."""
    if kind == b"eXIf":
        kept = exif.strip_exif(payload)
        return None if kept == payload else _chunk(kind, kept)
    if kind not in _TEXT:
        return b""
    keyword, _, rest = payload.partition(b"\0")
    if _KEPT_KEYWORDS.fullmatch(keyword):
        return None
    # Readers take the orientation from these too.
    try:
        if keyword == _XMP_KEYWORD and (packet := exif.strip_xmp(_text(kind, rest))):
            return _chunk(b"iTXt", keyword + bytes(5) + packet)
        if keyword == b"exif" and not has_exif:
            return _exif_chunk(_text(kind, rest))
        if keyword == b"Raw profile type exif" and not has_exif:
            # ImageMagick writes a name, a length, and hexadecimal digits.
            return _exif_chunk(bytes.fromhex(_text(kind, rest).split(None, 2)[-1].decode()))
    except (ValueError, IndexError, zlib.error):
        pass
    return b""


def _text(kind: bytes, after_keyword: bytes) -> bytes:
    if kind == b"tEXt":
        return after_keyword
    if kind == b"zTXt":
        return zlib.decompressobj().decompress(after_keyword[1:], _LONGEST_TEXT)
    # iTXt has two flags, a language and a translated keyword before its text.
    text = after_keyword[2:].split(b"\0", 2)[-1]
    return zlib.decompressobj().decompress(text, _LONGEST_TEXT) if after_keyword[0] else text


def _exif_chunk(block: bytes) -> bytes:
    return _chunk(b"eXIf", exif.strip_exif(block).removeprefix(exif.PREFIX))


def _chunk(kind: bytes, payload: bytes) -> bytes:
    if not payload:
        return b""
    return struct.pack(">I4s", len(payload), kind) + payload + struct.pack(">I", zlib.crc32(kind + payload))
