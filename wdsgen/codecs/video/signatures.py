"""What a video file's own bytes tell without FFmpeg: its container, and whether its end is missing."""

import re
import struct

from wdsgen.codecs.tags import matroska
from wdsgen.storage.large import AnyBytes

_PICTURE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_OTHER_CONTAINER = re.compile(
    rb"""RIFF.{4}AVI[ ] | FLV\x01 | OggS.*(\x80theora|OVP80) | DKIF | YUV4MPEG2
    | \x30\x26\xb2\x75\x8e\x66\xcf\x11  # ASF
    | \x06\x0e\x2b\x34  # MXF
    | \x1f\x07\x00  # DV
    | \x00{2,3}\x01[^\x00]  # an MPEG program stream, or a raw stream
    | (?!GIF8|BM)((.{4})?\x47.{187}){4}  # an MPEG transport stream
    """,
    re.DOTALL | re.VERBOSE,
)
_TRANSPORT_PACKET, _TRANSPORT_SYNC = 188, b"\x47"
TRANSPORT_PACKET_SIZES = (188, 192, 204)
_DV_FRAME_SIZES = (120_000, 144_000)
_TAIL = 1 << 17
"""Holds the last page or pack of a file."""
_FLV_SIZE = b"\x00\x08filesize\x00"


def stored_suffix(data: AnyBytes) -> str | None:
    """The suffix that a video is stored under, unless a copy needs another. None if `data` is no video."""
    head = data[:1024]
    if head.startswith(matroska.START):
        return "webm" if b"webm" in head[:64] else "mkv"
    if head[4:8] == b"ftyp":
        if any(brand in head[8:40] for brand in _PICTURE_BRANDS):
            return None
        return "mov" if head[8:10] == b"qt" else "mp4"
    return "mkv" if _OTHER_CONTAINER.match(head) else None


def lacks_its_end(data: AnyBytes, demuxer: str) -> bool:
    """Whether the file's structure says that more follows. `demuxer` is FFmpeg's name for its format."""
    if demuxer == "avi":
        return _avi_lacks_frames(data)
    if demuxer == "asf":  # a header, and then the frames, each with its size after an id
        header = _little(data[16:24])
        return header + _little(data[header + 16 : header + 24]) > len(data)
    if demuxer == "flv":
        size = data[:4096].partition(_FLV_SIZE)[2][:8]
        return len(size) == 8 and struct.unpack(">d", size)[0] > len(data)
    if demuxer == "mpegts":  # a recording can stop anywhere, but only after a whole packet
        tail = data[-2048:]
        return not any(_ends_in_packets(tail, size) for size in TRANSPORT_PACKET_SIZES)
    if demuxer == "mpeg":
        return _ends_within_a_pack(data[-_TAIL:])
    if demuxer == "ogg":  # a page has a header, a table of sizes, and pieces of those sizes
        _, mark, page = data[-_TAIL:].rpartition(b"OggS\0")
        count = _little(page[21:22])
        return bool(mark) and len(page) < 22 + count + sum(page[22 : 22 + count])
    return demuxer == "dv" and all(len(data) % size for size in _DV_FRAME_SIZES)


def _ends_within_a_pack(tail: bytes) -> bool:
    """An MPEG program stream's pack has a header, and then packets that state their sizes."""
    pack = tail.rpartition(b"\0\0\1\xba")[2]
    position = pack.find(b"\0\0\1", 8, 24)
    while position >= 0 and pack.startswith(b"\0\0\1", position) and position + 6 <= len(pack):
        position += 6 + int.from_bytes(pack[position + 4 : position + 6], "big")
    return position > len(pack)


def _ends_in_packets(tail: bytes, size: int) -> bool:
    last = size if size > 192 else _TRANSPORT_PACKET  # 4 further bytes go before a packet, and 16 after it
    return tail[-last::-size][:3] == _TRANSPORT_SYNC * 3 or not any(tail[-size:])


def _avi_lacks_frames(data: AnyBytes) -> bool:
    """The frames are in `movi` lists, of which each RIFF chunk has one."""
    position = 0
    while position + 12 <= len(data):
        head = data[position : position + 12]
        size = _little(head[4:8])
        end = position + 8 + size
        if size in (0, 0xFFFFFFFF):  # as a program that wrote to a pipe leaves it
            return False
        if head[8:] == b"movi":
            return end > len(data)
        if head[:4] == b"RIFF" and end > len(data):
            position += 12
        else:
            position = end + size % 2
    return False


def _little(data: bytes) -> int:
    return int.from_bytes(data, "little")
