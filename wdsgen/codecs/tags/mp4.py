"""An MP4 or MOV file's tags: user data, metadata and private boxes, and tracks such as a camera's GPS log.

A box that goes becomes a `free` box full of zeros.
"""

import re
from bisect import bisect_right

from wdsgen.codecs.tags import mp4_boxes
from wdsgen.codecs.tags.mp4_boxes import Box, Range, children, find
from wdsgen.codecs.tags.overwrite import Overwriter
from wdsgen.storage.large import AnyBytes

_FILE = b"file"
_KEPT_IN = {
    parent: set(kinds.split())
    for parent, kinds in {
        _FILE: b"ftyp styp pdin moov mdat moof mfra sidx ssix prft",
        b"moov": b"mvhd iods trak mvex pssh",
        b"trak": b"tkhd tref trgr edts mdia tapt clip matt load imap txas",
        b"mdia": b"mdhd hdlr elng minf",
        b"minf": b"vmhd smhd nmhd gmhd hmhd sthd hdlr dinf stbl",
        b"stbl": b"stsd stts ctts cslg stsc stsz stz2 stco co64 stss stsh stps padb stdp sdtp sbgp sgpd csgp "
        b"subs saiz saio senc",
        b"moof": b"mfhd traf pssh",
    }.items()
}
_PADDING = (b"free", b"skip", b"wide")
_MUXERS_NOTE = re.compile(rb"IsoMedia File Produced with GPAC[ -~]{0,80}\0*")
_LONGEST_NOTE = 128
_SPHERICAL = bytes.fromhex("ffcc8263f8554a938814587a02521fdd")
"""The id of the `uuid` box that says how a 360° video is projected."""
_KEPT_TRACKS = (b"vide", b"auxv", b"soun", b"tmcd")
"""Not subtitles, in which drones log their position."""
_KEPT_ITEMS = (b"\xa9too", b"\xa9swr", b"\xa9day", b"\xa9mak", b"\xa9mod", b"hdlr", b"keys")
_KEPT_KEYS = re.compile(
    rb"encoder|major_brand|minor_version|compatible_brands|creation_time"
    rb"|com\.android\.(version|capture\.fps|manufacturer|model)|com\.apple\.quicktime\.(make|model|software)"
)


def strip(original: AnyBytes) -> AnyBytes:
    """The file without its tags. The same object if it has none. It raises if the boxes do not parse."""
    out = Overwriter(original)
    data, file = out.data, Box(_FILE, 0, 0, len(original))
    tracks = find(data, file, b"moov", b"trak")
    kept = [track for track in tracks if mp4_boxes.handler(data, track) in _KEPT_TRACKS]
    if not kept:
        raise ValueError("no track")
    # A fragment's samples can be placed by those of the track before, so there a track is only emptied.
    removed = set() if find(data, file, b"moov", b"mvex") else set(tracks) - set(kept)
    _clean(out, file, removed)
    if not out.writes and kept == tracks:
        return original
    # Whatever no kept track points to goes too: other tracks' samples, and the logs of dashboard cameras.
    for box in find(data, file, b"mdat"):
        out.zero(box.body, box.stop)
    return out.result(_sample_ranges(data, file, tracks, set(kept)))


def _clean(out: Overwriter, parent: Box, removed_tracks: set[Box]) -> None:
    data = out.data
    boxes = children(data, parent)
    for box in boxes:
        is_dangling = box.kind == b"tref" and removed_tracks and find(data, box, b"chap")
        if box in removed_tracks or is_dangling or not _is_kept(out, parent, box):
            out.write(box.start + 4, b"free")
            if mp4_boxes.number(data, box.start) > box.stop - box.start:  # a trailer that is not a box
                out.write(box.start, (box.stop - box.start).to_bytes(4, "big"))
            out.zero(box.body, box.stop)
        elif box.kind in _KEPT_IN:
            _clean(out, box, removed_tracks)
    out.zero(boxes[-1].stop if boxes else parent.body, parent.stop)


def _is_kept(out: Overwriter, parent: Box, box: Box) -> bool:
    if box.kind == b"uuid":
        return out.data[box.body : box.body + len(_SPHERICAL)] == _SPHERICAL
    if box.kind in (b"udta", b"meta", *_PADDING):
        return _is_impersonal(out, box)
    return box.kind in _KEPT_IN[parent.kind]


def _is_impersonal(out: Overwriter, box: Box) -> bool:
    """Whether a box of tags holds nothing but facts such as the encoder's name."""
    data = out.data
    if box.kind in _PADDING:
        end = min(box.body + _LONGEST_NOTE, box.stop)
        is_note = _MUXERS_NOTE.fullmatch(data[box.body : end])
        return out.is_zero(end if is_note else box.body, box.stop)
    if box.kind not in (b"udta", b"meta", b"ilst"):
        return box.kind in _KEPT_ITEMS
    if box.kind == b"meta" and data[box.body + 4 : box.body + 8] != b"hdlr":
        box = box._replace(body=box.body + 4)  # MP4's has a version first, and QuickTime's does not
    items = children(data, box)
    if not out.is_zero(items[-1].stop if items else box.body, box.stop):
        return False
    # Under Apple's scheme, `keys` has the names, and the items of `ilst` are numbered.
    keys = [
        key for one in find(data, box, b"keys") for key in children(data, one._replace(body=one.body + 8))
    ]
    if keys:
        if not all(_KEPT_KEYS.fullmatch(data[key.body : key.stop]) for key in keys):
            return False
        values = find(data, box, b"ilst")
        numbers = [int.from_bytes(item.kind, "big") for one in values for item in children(data, one)]
        if all(number <= len(keys) for number in numbers):
            items = [item for item in items if item.kind != b"ilst"]
    return all(_is_impersonal(out, item) for item in items)


def _sample_ranges(data: AnyBytes, file: Box, tracks: list[Box], kept: set[Box]) -> list[Range]:
    """Where the kept tracks' samples lie, in order and without overlap."""
    chunks = {track: mp4_boxes.chunk_ranges(data, track) for track in tracks}
    edges = {start for found in chunks.values() for start, _ in found}
    ordered = sorted(edges | {box.stop for box in children(data, file)} | {len(data)})
    ranges = [
        (start, ordered[bisect_right(ordered, start)] if stop is None else stop)
        for track in kept
        for start, stop in chunks[track]
        if start < len(data)
    ]
    ids = {mp4_boxes.track_id(data, track) for track in kept}
    ranges += [found for track, found in mp4_boxes.fragment_ranges(data, file) if track in ids]
    apart, reach = [], 0
    for start, stop in sorted(ranges):
        start, stop = max(start, reach), min(stop, len(data))
        if start < stop:
            apart.append((start, stop))
            reach = stop
    return apart
