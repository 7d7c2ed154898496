"""What a container says that PyAV does not pass on: which edges to hide, and whether the file is whole."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from wdsgen.codecs.tags import matroska_elements as matroska
from wdsgen.codecs.tags import mp4_boxes as mp4
from wdsgen.codecs.tags.matroska_elements import CLUSTER, SEGMENT, Element
from wdsgen.storage.large import AnyBytes

_TRACKS, _TRACK, _VIDEO, _CUES, _TAGS = 0x1654AE6B, 0xAE, 0xE0, 0x1C53BB6B, 0x1254C367
_PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)
_PICTURE_FIELDS = 78
"""The bytes in an MP4's description of its pictures that come before that description's boxes."""
_UNPARSED = (ValueError, LookupError, ArithmeticError, struct.error)


class Margins(NamedTuple):
    """How many stored pixels a player hides at each edge."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0


def is_matroska(stream: Any) -> bool:
    return "matroska" in stream.container.format.name


def margins_of(data: AnyBytes, stream: Any) -> Margins:
    """Matroska's pixel crop, or an MP4's clean aperture. A crop that makes no sense is ignored."""
    try:
        found = _pixel_crop(data, stream) if is_matroska(stream) else _clean_aperture(data, stream)
    except _UNPARSED:
        return Margins()
    fits = found.left + found.right < stream.width and found.top + found.bottom < stream.height
    return found if fits and min(found) >= 0 else Margins()


def _pixel_crop(data: AnyBytes, stream: Any) -> Margins:
    def within(parent: Element, kind: int) -> Iterator[Element]:
        return (one for one in matroska.children(data, parent) if one.id == kind)

    for tracks in within(_segment(data), _TRACKS):
        videos = [video for track in within(tracks, _TRACK) for video in within(track, _VIDEO)]
        video = videos[stream.container.streams.video.index(stream)]
        crops = (b"".join(data[one.body : one.stop] for one in within(video, kind)) for kind in _PIXEL_CROPS)
        return Margins(*(int.from_bytes(crop, "big") for crop in crops))
    return Margins()


def _clean_aperture(data: AnyBytes, stream: Any) -> Margins:
    file = mp4.Box(b"", 0, 0, len(data))
    movie = next((box for box in mp4.each_child(data, file) if box.kind == b"moov"), file)
    track = {mp4.track_id(data, one): one for one in mp4.find(data, movie, b"trak")}[stream.id]
    table = mp4.find(data, track, b"mdia", b"minf", b"stbl", b"stsd")[0]
    entry = mp4.children(data, table._replace(body=table.body + 8))[0]
    for box in mp4.find(data, entry._replace(body=entry.body + _PICTURE_FIELDS), b"clap"):
        fractions = struct.unpack(">8i", data[box.body : box.body + 32])
        width, height, across, down = (a / b for a, b in zip(fractions[::2], fractions[1::2], strict=True))
        spare_x, spare_y = stream.width - int(width), stream.height - int(height)
        left, top = int(spare_x / 2 + across), int(spare_y / 2 + down)
        return Margins(left, top, spare_x - left, spare_y - top)
    return Margins()


def is_cut(data: AnyBytes, stream: Any) -> bool | None:
    """Whether frames are missing at the file's end. None if the sizes in the container do not tell."""
    if is_matroska(stream):
        return _is_cut_matroska(data)
    entries = stream.index_entries
    if len(entries) and entries[len(entries) - 1].pos + entries[len(entries) - 1].size > len(data):
        return True
    kinds = [box.kind for box in mp4.each_child(data, mp4.Box(b"", 0, 0, len(data)))]
    if b"moof" not in kinds:
        return False
    return True if kinds[-1] == b"moof" else None


def _is_cut_matroska(data: AnyBytes) -> bool | None:
    stated, last, has_frames = None, None, False
    try:
        segment = _segment(data)
        stated = matroska.stated_stop(data, segment)
        for last in matroska.children(data, segment):
            has_frames |= last.id == CLUSTER
    except _UNPARSED:
        if stated is None or stated <= len(data):
            return None
    if stated is not None:
        # The index and the tags come after all frames, and a player does without them.
        return stated > len(data) and not (has_frames and last and last.id in (_CUES, _TAGS))
    is_in_cluster = last and last.id == CLUSTER and (matroska.stated_stop(data, last) or 0) > len(data)
    return True if is_in_cluster else None


def _segment(data: AnyBytes) -> Element:
    for element in matroska.children(data, Element(0, 0, 0, len(data))):
        if element.id == SEGMENT:
            return element
    raise ValueError("no segment")
