"""Telling a video from a picture, for the sources that take both."""

from collections.abc import Iterable

from wdsgen.inputs.vocabulary import VIDEO_SUFFIXES

NEEDS_PYAV = "Video needs PyAV: pip install 'wdsgen[video]'."

_MATROSKA = b"\x1a\x45\xdf\xa3"
_PICTURE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def media_word(names: Iterable[str]) -> str:
    """What a message calls one of these files: "image", "video", or "file" if there are both kinds."""
    words = {"video" if is_video_name(name.strip()) else "image" for name in names}
    return words.pop() if len(words) == 1 else "file"


def example_name(names: Iterable[str]) -> str:
    """A file name for advice about these files."""
    return "a.mp4" if media_word(names) == "video" else "a.jpg"


def member_named(name: str) -> str:
    """The member that a sample's file of this name becomes."""
    return name.rpartition(".")[2].lower().replace("m4v", "mp4") if is_video_name(name) else "jpg"


def member_for(data: bytes) -> str:
    """The member that a file becomes, told from its content. A file in a table's cell has no name."""
    if data.startswith(_MATROSKA):
        return "webm" if b"webm" in data[:64] else "mkv"
    if data[4:8] == b"ftyp" and not any(brand in data[8:40] for brand in _PICTURE_BRANDS):
        return "mov" if data[8:10] == b"qt" else "mp4"
    return "jpg"
