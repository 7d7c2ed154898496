"""A Matroska or WebM file's tags: titles, tags, chapters, attachments, and subtitle and data tracks.

An element that goes becomes a Void element full of zeros.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from wdsgen.codecs.tags.matroska_elements import CLUSTER, SEGMENT, Element, byte_at, element_at, number_at
from wdsgen.codecs.tags.overwrite import Overwriter
from wdsgen.storage.large import BLOCK, AnyBytes

START = b"\x1a\x45\xdf\xa3"

_VOID, _CHECKSUM = 0xEC, 0xBF
_SEEK_HEAD, _SEEK, _SEEK_ID = 0x114D9B74, 0x4DBB, 0x53AB
_INFO, _CUES, _CHAPTERS, _ATTACHMENTS = 0x1549A966, 0x1C53BB6B, 0x1043A770, 0x1941A469
_TRACKS, _TRACK, _TRACK_NUMBER, _TRACK_TYPE, _TRACK_NAME = 0x1654AE6B, 0xAE, 0xD7, 0x83, 0x536E
_CODEC_PRIVATE, _CONTENT_ENCODINGS = 0x63A2, 0x6D80
_SIMPLE_BLOCK, _BLOCK_GROUP, _BLOCK, _BLOCK_ADDITIONS = 0xA3, 0xA0, 0xA1, 0x75A1
_TAGS, _TAG, _TARGETS, _SIMPLE_TAG, _TAG_NAME = 0x1254C367, 0x7373, 0x63C0, 0x67C8, 0x45A3

_IN_SEGMENT = (_SEEK_HEAD, _INFO, _TRACKS, CLUSTER, _CUES, _TAGS, _CHAPTERS, _ATTACHMENTS)
_KEPT_IN = {
    # The timestamp scale, the duration, the date, the muxer's and the writer's names, and four ids.
    _INFO: (0x2AD7B1, 0x4489, 0x4461, 0x4D80, 0x5741, 0x73A4, 0x3CB923, 0x3EB923, 0x4444),
    _TRACKS: (_TRACK,),
    _TAGS: (_TAG,),
    _TAG: (_TARGETS, _SIMPLE_TAG),
}
_ENTERED = (SEGMENT, _SEEK_HEAD, _INFO, _TRACKS, _TRACK, _TAGS, _TAG, _SIMPLE_TAG, _BLOCK_GROUP)
_KEPT_TAGS = re.compile(
    rb"(ENCODER|ENCODER_OPTIONS|DURATION|BPS|NUMBER_OF_(FRAMES|BYTES)|_STATISTICS_\w+|ALPHA_MODE|ROTATE"
    rb"|TIMECODE|CREATION_TIME|MAJOR_BRAND|MINOR_VERSION|COMPATIBLE_BRANDS|HANDLER_NAME|VENDOR_ID)\0*",
    re.IGNORECASE,
)
_BEYOND_ANY_FILE = 1 << 62
_VIDEO_AND_AUDIO = (1, 2, 3)
"""Track types. The third is both in one."""


def strip(original: AnyBytes) -> AnyBytes:
    """The file without its tags. The same object if it has none. It raises if the elements do not parse."""
    out = Overwriter(original)
    data, position = out.data, 0
    while data[position : position + 4] == START:
        header = element_at(data, position, len(data))
        segment = element_at(data, header.stop, len(data))
        while segment.id == _VOID:
            segment = element_at(data, segment.stop, len(data))
        if segment.id != SEGMENT:
            raise ValueError("no segment")
        _Cleaner(out, segment).clean(segment)
        position = segment.stop
    cluster = CLUSTER.to_bytes(4, "big")
    if any(cluster in data[start : start + BLOCK + 3] for start in range(position, len(data), BLOCK)):
        raise ValueError("frames follow the segment")
    out.zero(position, len(data))
    return out.result()


def lacks_cues(data: AnyBytes) -> bool:
    """Whether the file has no index for seeking, and is not known to be cut or damaged."""
    with suppress(ValueError, LookupError, RecursionError):
        out = Overwriter(data)
        segment = element_at(out.data, element_at(out.data, 0, len(data)).stop, _BEYOND_ANY_FILE)
        if segment.id != SEGMENT or len(data) < segment.stop < _BEYOND_ANY_FILE:
            return False
        position, cues = segment.body, _CUES.to_bytes(4, "big")
        while position < min(segment.stop, len(data)):
            element = element_at(out.data, position, len(data))
            if element.id == _CUES or (
                element.id == _SEEK_HEAD and cues in data[element.body : element.stop]
            ):
                return False
            position = element.stop
        return True
    return False


class _Cleaner:
    """Removes the tags of one segment."""

    def __init__(self, out: Overwriter, segment: Element) -> None:
        self._out, self._data = out, out.data
        lists = [element for element in self._children(segment) if element.id == _TRACKS]
        tracks = [track for one in lists for track in self._children(one) if track.id == _TRACK]
        # These stay, with blank blocks, since the file's duration may be theirs.
        self._emptied = {
            track for track in tracks if self._number(track, _TRACK_TYPE) not in _VIDEO_AND_AUDIO
        }
        self._emptied_numbers = {self._number(track, _TRACK_NUMBER) for track in self._emptied}

    def clean(self, parent: Element) -> None:
        writes, checksum = self._out.writes, None
        for element in self._children(parent):
            if element.id == _CHECKSUM:
                checksum = element
            elif element.id == _VOID:
                self._out.zero(element.body, element.stop)
            elif not self._is_kept(parent, element):
                self._void(element)
            elif element.id in _ENTERED or (element.id == CLUSTER and self._emptied):
                self.clean(element)
            elif self._is_emptied_block(element):
                self._empty_block(element)
        if checksum and self._out.writes > writes:
            self._void(checksum)

    def _is_kept(self, parent: Element, element: Element) -> bool:
        if element.id == _SIMPLE_TAG:
            return bool(_KEPT_TAGS.fullmatch(self._content(element, _TAG_NAME)))
        if element.id == _SEEK:
            return self._number(element, _SEEK_ID) not in (_CHAPTERS, _ATTACHMENTS)
        if element.id == _BLOCK_ADDITIONS:
            return not any(map(self._is_emptied_block, self._children(parent)))
        if parent in self._emptied and element.id in (_CODEC_PRIVATE, _CONTENT_ENCODINGS):
            return False
        if parent.id in _KEPT_IN:
            return element.id in _KEPT_IN[parent.id]
        return element.id not in (_CHAPTERS, _ATTACHMENTS, _TRACK_NAME)

    def _is_emptied_block(self, element: Element) -> bool:
        is_block = element.id in (_SIMPLE_BLOCK, _BLOCK)
        return is_block and number_at(self._data, element.body)[0] in self._emptied_numbers

    def _empty_block(self, block: Element) -> None:
        flags = number_at(self._data, block.body)[1] + 2  # after the track's number and the timestamp
        # It becomes one frame, without lacing. FFmpeg needs two line ends at the start of a WebVTT cue.
        self._out.write(flags, bytes([byte_at(self._data, flags) & ~0x06]) + b"\n\n", block.stop, b" ")

    def _void(self, element: Element) -> None:
        size = element.stop - element.start
        length = (0x80 | size - 2).to_bytes(1, "big") if size < 9 else (1 << 56 | size - 9).to_bytes(8, "big")
        self._out.write(element.start, bytes([_VOID]) + length, element.stop)

    def _children(self, parent: Element) -> Iterator[Element]:
        position = parent.body
        while position < parent.stop:
            if not byte_at(self._data, position) and self._out.is_zero(position, parent.stop):
                return
            element = element_at(self._data, position, parent.stop)
            if parent.id == SEGMENT and element.id not in (*_IN_SEGMENT, _VOID, _CHECKSUM):
                raise ValueError("an unknown element")
            yield element
            position = element.stop

    def _content(self, parent: Element, child: int) -> bytes:
        return next(
            (self._data[one.body : one.stop] for one in self._children(parent) if one.id == child), b""
        )

    def _number(self, parent: Element, child: int) -> int:
        return int.from_bytes(self._content(parent, child), "big")
