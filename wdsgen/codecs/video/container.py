"""Opening a video file with PyAV."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import IO, Any

from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.storage.blob import RangeFile
from wdsgen.storage.large import AnyBytes, LargeBytes

_DEMUXERS = "mov,mp4,matroska,webm"
"""FFmpeg goes by a file's content, and some of its other formats are lists of files and URLs to open."""


def has_av() -> bool:
    return find_spec("av") is not None


def require_av() -> None:
    if not has_av():
        raise WdsgenError("Video needs PyAV, which wdsgen's `video` extra installs: pip install av")


@contextmanager
def opened(video: AnyBytes) -> Iterator[Any]:
    """The file's video stream. Whatever PyAV raises in the block becomes a `WdsgenError`."""
    faults: list[BaseException] = []
    try:
        with _stream_of(io.BytesIO(video) if isinstance(video, bytes) else _as_file(video, faults)) as stream:
            yield stream
    finally:
        if faults:
            raise faults[0]


def _as_file(video: LargeBytes, faults: list[BaseException]) -> IO[bytes]:
    """FFmpeg may take a failed read for the file's end, so a failure goes to `faults` and is not raised."""

    def read(start: int, stop: int) -> bytes:
        try:
            return b"" if faults else video[start:stop]
        except BaseException as error:
            faults.append(error)
            return b""

    return io.BufferedReader(RangeFile(read, len(video)), 1)


@contextmanager
def _stream_of(file: IO[bytes]) -> Iterator[Any]:
    require_av()
    import av

    options = {"format_whitelist": _DEMUXERS}
    try:
        with av.open(file, "r", container_options=options, metadata_errors="replace") as container:
            cover = av.stream.Disposition.attached_pic
            stream = next((one for one in container.streams.video if cover not in one.disposition), None)
            if stream is None:
                raise WdsgenError("the video has no frames")
            if stream.codec_context is None:
                raise WdsgenError("the video's codec is one that PyAV cannot decode")
            stream.codec_context.thread_count = 1  # videos are decoded side by side
            yield stream
    except (av.FFmpegError, EOFError) as error:
        cause = getattr(error, "strerror", None) or cause_of(error)
        raise WdsgenError(f"the video is cut or damaged, or is no MP4, MOV or Matroska ({cause})") from None
