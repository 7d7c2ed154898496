"""Opening a video file with PyAV, and keeping long files open between clips."""

import io
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from wdsgen.codecs.video.structure import margins_of
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.storage.blob import RangeFile
from wdsgen.storage.large import AnyBytes, LargeBytes

_DEMUXERS = "mov,mp4,matroska,webm"
"""FFmpeg goes by a file's content, and some of its other formats are lists of files and URLs to open."""
_PICTURE_CODECS = ("mjpeg", "png", "bmp", "gif", "webp")
_LONG = 60
"""In seconds. Opening an MP4 parses its whole index, which for a longer one costs as much as some frames."""
_KEPT_BYTES = 256 << 20
_kept: dict[tuple[Hashable, int], "VideoFile"] = {}
"""The long files that nobody is reading, by identity and a number, with the least recently used first.

A reader takes its file out, so no two threads share one, and a fork copies none in the middle of a read.
It has no lock, because a forked child could find a lock held.
"""


def has_av() -> bool:
    return find_spec("av") is not None


def require_av() -> None:
    if not has_av():
        raise WdsgenError("Video needs PyAV, which wdsgen's `video` extra installs: pip install av")


class VideoFile:
    """An open file, and the streams in it that a player would choose.

    Attributes:
        stream: The pictures.
        sound: The sound track, or None if the file has none that can be decoded.
        margins: The edges that the container says to hide.
        is_used: Whether packets have been read, so that the file is no longer at its beginning.
        weight: While it is kept, about how many bytes its index and its decoder's frames take.
    """

    def __init__(self, reader: "_Reader", options: dict[str, str]) -> None:
        self.reader, self.weight, self._options = reader, 0, options
        self._open()
        self.margins = margins_of(reader.data, self.stream)

    def _open(self) -> None:
        import av

        options = {"format_whitelist": _DEMUXERS} | self._options
        self.container = av.open(
            self.reader.file(), "r", container_options=options, metadata_errors="replace"
        )
        self.stream, self.is_used = _pictures(self.container), False
        self.stream.codec_context.thread_count = 1  # videos are decoded side by side
        tracks = [track for track in self.container.streams.audio if track.codec_context]
        self.sound = max(tracks, key=_is_default, default=None)

    def packets(self, place: float | None, with_sound: bool = False) -> Iterator[Any]:
        """The packets from a key frame near `place`, in seconds, or with None from the very beginning."""
        import av

        if place is None and self.is_used:  # seeking there could pass over the sound's first packets
            self.container.close()
            self._open()
        self.is_used = True
        wanted = [self.stream, self.sound] if with_sound and self.sound else [self.stream]
        if hasattr(av.stream, "Discard"):  # since PyAV 18; it spares reading the other streams
            for stream in self.container.streams:
                stream.discard = av.stream.Discard.default if stream in wanted else av.stream.Discard.all
        if place is not None:
            try:
                self.container.seek(round(place / self.stream.time_base), stream=self.stream)
            except av.error.PermissionError:  # FFmpeg's -1, where it knows no key frame before the place
                return self.packets(None, with_sound)
        return self.container.demux(wanted)


class _Reader:
    """FFmpeg may take a failed read for the file's end, so a failure is kept in `fault` and is not raised."""

    def __init__(self, data: AnyBytes) -> None:
        self.data = data
        self.fault: BaseException | None = None

    def file(self) -> io.BufferedIOBase:
        if isinstance(self.data, bytes):
            return io.BytesIO(self.data)
        return io.BufferedReader(RangeFile(self._read, len(self.data)), 1)

    def _read(self, start: int, stop: int) -> bytes:
        try:
            return b"" if self.fault else self.data[start:stop]
        except BaseException as error:
            self.fault = error
            return b""


@contextmanager
def opened(video: AnyBytes, options: dict[str, str] | None = None) -> Iterator[Any]:
    """The file's video stream. Whatever PyAV raises in the block becomes a `WdsgenError`."""
    with opened_file(video, options=options) as file:
        yield file.stream


@contextmanager
def opened_file(
    video: AnyBytes, keep: bool = False, options: dict[str, str] | None = None
) -> Iterator[VideoFile]:
    """Whatever PyAV raises in the block becomes a `WdsgenError`.

    Args:
        keep: If the file is long, take it from those that are kept open, and keep it if all goes well.
        options: Further options for FFmpeg's demuxer.
    """
    require_av()
    import av

    identity = None
    if keep and isinstance(video, LargeBytes) and video.identity is not None:
        identity = video.identity, len(video)
    file, is_kept = _take(identity) if identity else None, False
    reader = file.reader if file else _Reader(video)
    reader.data = video
    try:
        file = file or VideoFile(reader, options or {})
        yield file
        is_kept = bool(identity and not reader.fault and _is_long(file.stream))
    except (av.FFmpegError, EOFError) as error:
        cause = getattr(error, "strerror", None) or cause_of(error)
        raise WdsgenError(
            f"the video is cut or damaged, or is in no known video container ({cause})"
        ) from None
    finally:
        fault, reader.data = reader.fault, b""
        if file and is_kept:
            _keep(identity, file)
        elif file:
            file.container.close()
        if fault:
            raise fault


def _is_long(stream: Any) -> bool:
    """A live recording states no duration and has no index, so FFmpeg builds one as it reads."""
    return not stream.container.duration or stream.container.duration / 1e6 >= _LONG


def _take(identity: Hashable) -> VideoFile | None:
    for key in list(_kept):
        if key[0] == identity and (file := _kept.pop(key, None)):
            return file
    return None


def _keep(identity: Hashable, file: VideoFile) -> None:
    entries = sum(len(stream.index_entries) for stream in file.container.streams)
    file.weight = (2 << 20) + 48 * entries + 16 * file.stream.width * file.stream.height
    _kept[identity, id(file)] = file
    room = _KEPT_BYTES
    for number, (key, other) in enumerate(reversed(_kept.copy().items())):
        room -= other.weight
        if number and room < 0 and (dropped := _kept.pop(key, None)):
            dropped.container.close()


def _pictures(container: Any) -> Any:
    """The stream that a player shows. Covers, chapter pictures and previews are video streams too."""
    import av

    stills = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & stills]
    if not streams:
        raise WdsgenError("the video has no frames")

    def rank(stream: Any) -> tuple[bool, ...]:
        decoder = stream.codec_context
        is_picture = bool(decoder) and decoder.name in _PICTURE_CODECS
        return stream.frames != 1, stream.frames > 1 or not is_picture, bool(decoder), _is_default(stream)

    stream = max(streams, key=rank)
    if stream.codec_context is None:
        raise WdsgenError("the video's codec is one that PyAV cannot decode")
    return stream


def _is_default(stream: Any) -> bool:
    return bool(stream.disposition & type(stream.disposition).default)
