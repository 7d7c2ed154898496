"""Telling a video from a picture, for the sources that take both."""

from collections.abc import Iterable

from wdsgen.codecs.video.signatures import TRANSPORT_PACKET_SIZES, stored_suffix
from wdsgen.inputs.vocabulary import OTHER_VIDEO_SUFFIXES, VIDEO_SUFFIXES
from wdsgen.storage.large import AnyBytes
from wdsgen.storage.location import Entry

NEEDS_PYAV = "Video needs PyAV: pip install 'wdsgen[video]'."

_LONGEST_SOURCE = 1 << 18


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def media_word(names: Iterable[str]) -> str:
    """What a message calls one of these files: "image", "video", or "file" if there are both kinds."""
    words = {"video" if is_video_name(name.strip()) else "image" for name in names}
    return words.pop() if len(words) == 1 else "file"


def example_name(names: Iterable[str]) -> str:
    """A file name for advice about these files."""
    return "a.mp4" if media_word(names) == "video" else "a.jpg"


def member_named(name: str, data: AnyBytes) -> str:
    """The member that a sample's file of this name and content becomes."""
    if name.lower().endswith(OTHER_VIDEO_SUFFIXES):
        return stored_suffix(data) or "mkv"
    return name.rpartition(".")[2].lower().replace("m4v", "mp4") if is_video_name(name) else "jpg"


def member_for(data: AnyBytes) -> str:
    """The member that a file becomes, told from its content. A file in a table's cell has no name."""
    return stored_suffix(data) or "jpg"


def is_typescript(file: Entry) -> bool:
    """Whether a .ts or .mts file is a program's source. A video is large, or is made of whole packets."""
    if not file.name.endswith((".ts", ".mts")):
        return False
    is_packets = any(file.size % size == 0 for size in TRANSPORT_PACKET_SIZES)
    return file.name.endswith((".d.ts", ".d.mts")) or (file.size < _LONGEST_SOURCE and not is_packets)
