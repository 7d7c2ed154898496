"""Measuring a video, and decoding a clip from it by timestamp, with PyAV."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image.crops import View, crop_box
from wdsgen.codecs.limits import Limits
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError, cause_of

_ROUNDING = 0.0015
"""In seconds. Matroska keeps times in whole milliseconds."""
_DEMUXERS = "mov,mp4,matroska,webm"
"""FFmpeg goes by a file's content, and some of its other formats are lists of files and URLs to open."""
_HDR_TRANSFERS = (16, 18)


class VideoFacts(NamedTuple):
    size: Size
    """The width and height as shown: upright, and with square pixels."""
    frames: int
    fps: float
    """Frames a second. If the rate varies, this is the average."""
    duration: float
    """In seconds, from the first frame's start to the last one's end."""
    first_time: float = 0.0
    """The first frame's timestamp."""


class _Turn(NamedTuple):
    """How stored pixels are shown: rows and columns are swapped first, and then each is reversed."""

    swaps: bool = False
    rows: int = 1
    columns: int = 1


def has_av() -> bool:
    return find_spec("av") is not None


def require_av() -> None:
    if not has_av():
        raise WdsgenError("Video needs PyAV, which wdsgen's `video` extra installs: pip install av")


def clip_lengths(frames: Any, durations: Any, lengths: Sequence[int], fps: float | None) -> np.ndarray:
    """The longest of `lengths` that each video fills at `fps` or at its own rate, or 0 if it fills none.

    A video of one frame is a picture. A longer video is cut to one frame only if 1 is the only length.
    """
    frames = np.asarray(frames)
    filled = frames if fps is None else np.floor((np.asarray(durations) - 2 * _ROUNDING) * fps) + 1
    choices = np.array([0, *sorted(length for length in lengths if length > 1 or max(lengths) == 1)])
    return np.where(frames == 1, 1, choices[np.searchsorted(choices, np.maximum(filled, 1), "right") - 1])


def measure_video(video: bytes | IO[bytes]) -> VideoFacts:
    """Measure a video from its packets. Only the first frame is decoded."""
    with _opened(video) as stream:
        packets = stream.container.demux(stream)
        spans = [(packet.pts, packet.duration) for packet in packets if packet.size and not packet.is_discard]
        if spans:
            stream.container.seek(min(start for start, _ in spans), stream=stream)
        return _facts(stream, next(stream.container.decode(stream), None), spans)


def check_video(data: bytes, limits: Limits, notes: list[str]) -> VideoFacts:
    """Decode every frame. What a summary should count about the video is appended to `notes`."""
    with _opened(data) as stream:
        limits.check_pixels(stream.codec_context.width, stream.codec_context.height, "video")
        stream.codec_context.options = {"err_detect": "explode"}
        spans: list[tuple[Any, Any]] = []
        first, packets, reach = None, 0, 0.0
        for packet in stream.container.demux():
            if packet.pts is not None:
                reach = max(reach, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream:
                continue
            packets += packet.size > 0
            for frame in packet.decode():
                if packet.is_corrupt or frame.is_corrupt:
                    raise WdsgenError(f"the video is cut or damaged at frame {len(spans)}")
                first = first or frame
                if (frame.width, frame.height) != (first.width, first.height):
                    raise WdsgenError(f"the video changes its size at frame {len(spans)}")
                spans.append((frame.pts, frame.duration))
        facts = _facts(stream, first, spans)
        _check_whole(stream, facts, packets, reach)
        if first and first.color_trc in _HDR_TRANSFERS:
            notes.append("HDR videos, which are read without tone mapping")
        return facts


def read_clip(
    video: bytes | IO[bytes],
    frames: int,
    fps: float | None,
    size: Size | None,
    view: View = View(),  # noqa: B008 (a tuple)
    exact: bool = False,
    *,
    facts: VideoFacts | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """uint8 [3,T,H,W]: the frames that are on screen at even steps of 1/`fps`, by default the video's own."""
    facts = facts or measure_video(video)
    size, step = size or facts.size, 1 / (fps or facts.fps)
    out = np.empty((3, frames, size[1], size[0]), np.uint8) if out is None else out
    spare = facts.duration - (frames - 1) * step - 2 * _ROUNDING
    if spare < 0 and frames > 1:
        raise too_short(facts, frames, fps)
    start = facts.first_time + (view.start or 0) * max(spare, 0)
    with _opened(video) as stream:
        fit, earlier = _Fitter(facts.size, size, view, exact), None
        for i, frame in enumerate(_on_screen(_frames_from(stream, start, facts), start, step, frames)):
            if frame is earlier:
                out[:, i] = out[:, i - 1]
            else:
                out[0, i], out[1, i], out[2, i] = fit(frame)
            earlier = frame
    return out


def too_short(facts: VideoFacts, frames: int, fps: float | None, what: str = "video") -> WdsgenError:
    rate = f" at {fps:g} fps" if fps else ""
    return WdsgenError(
        f"the {what} has {facts.frames:,} frames in {facts.duration:.2f} s, too few for a clip of "
        f"{frames}{rate}. Add a shorter length to frames"
    )


@contextmanager
def _opened(video: bytes | IO[bytes]) -> Iterator[Any]:
    """The file's video stream. Whatever PyAV raises in the block becomes a `WdsgenError`."""
    require_av()
    import av

    file = io.BytesIO(video) if isinstance(video, bytes) else video
    file.seek(0)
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


def _facts(stream: Any, first: Any, spans: list[tuple[Any, Any]]) -> VideoFacts:
    """`spans` has each frame's timestamp and duration, in the stream's own unit."""
    if first is None:
        raise WdsgenError("the video has no frames")
    if any(start is None for start, _ in spans):
        raise WdsgenError("the video has frames without a timestamp")
    (start, _), (last, held) = min(spans), max(spans)
    held = held or ((last - start) / (len(spans) - 1) if last > start else 1 / (25 * stream.time_base))
    duration = float((last + held - start) * stream.time_base)
    width, height = round(first.width * (stream.sample_aspect_ratio or 1)), first.height
    size = (height, width) if _turn_of(first).swaps else (width, height)
    fps, stated = len(spans) / duration, float(stream.guessed_rate or 0)
    if stated and abs(len(spans) / stated - duration) < _ROUNDING:
        fps, duration = stated, len(spans) / stated
    return VideoFacts(size, len(spans), fps, duration, float(start * stream.time_base))


def _check_whole(stream: Any, facts: VideoFacts, packets: int, reach: float) -> None:
    """A file that is cut between two packets decodes without a fault, but its header promises more."""
    container = stream.container
    if "matroska" in container.format.name:
        stated = (container.duration or 0) / 1e6
        is_cut = reach < stated - 0.75 * min(1 / facts.fps, 0.1)
    else:
        # An edit list can leave packets out, so their number alone proves nothing.
        stated = float((stream.duration or 0) * stream.time_base)
        is_cut = packets < stream.frames and facts.duration < stated + 0.5 / facts.fps - _ROUNDING
        is_cut = is_cut and (facts.duration < stated - 1 / facts.fps or packets == facts.frames)
    if is_cut:
        raise WdsgenError(f"the video is cut: it ends after {facts.frames:,} frames, short of {stated:.2f} s")


def _turn_of(frame: Any) -> _Turn:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Turn()
    # A stored point (x, y) is shown at (a·x + c·y, b·x + d·y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swaps = abs(b) > abs(a)
    down, across = (b, c) if swaps else (d, a)
    return _Turn(swaps, -1 if down < 0 else 1, -1 if across < 0 else 1)


def _frames_from(stream: Any, start: float, facts: VideoFacts) -> Iterator[Any]:
    """The frames from a key frame at or before `start`."""
    back = 0.0
    while True:
        place = max(start - back, facts.first_time)
        if place > facts.first_time or back:
            stream.container.seek(int(place / stream.time_base), stream=stream)
        frames = stream.container.decode(stream)
        first = next(frames, None)
        # Seeking goes by the time of decoding, so it can land on a key frame that is shown later.
        if first is not None and (first.time <= start + _ROUNDING or place == facts.first_time):
            return chain([first], frames)
        if place == facts.first_time:
            raise WdsgenError("the video has no frames")
        back = 2 * back + 0.25


def _on_screen(frames: Iterable[Any], start: float, step: float, count: int) -> Iterator[Any]:
    """The frame on screen at each step. Steps count from the first frame's own time, so they are even."""
    frames = iter(frames)
    shown, following = next(frames), next(frames, None)
    for i in range(count):
        while following is not None and following.time <= start + i * step + _ROUNDING:
            shown, following = following, next(frames, None)
        start = start if i else shown.time
        yield shown


class _Fitter:
    """Turns one video's frames upright, into RGB by their colour matrix, and crops them."""

    def __init__(self, shown: Size, target: Size, view: View, exact: bool) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformat = VideoReformatter().reformat
        self._turn: _Turn | None = None
        self._target, self._flip, self._exact = target, view.flip, exact
        self._box = left, top, right, bottom = crop_box(shown, target, view)
        self._whole = shown
        if not exact:
            # FFmpeg converts and scales a whole frame in one pass, and the crop is cut from that.
            across, down = target[0] / (right - left), target[1] / (bottom - top)
            self._whole = width, height = round(shown[0] * across), round(shown[1] * down)
            left, top = (
                min(round(left * across), width - target[0]),
                min(round(top * down), height - target[1]),
            )
            self._box = left, top, left + target[0], top + target[1]

    def __call__(self, frame: Any) -> list[np.ndarray]:
        """Red, green and blue, each uint8 [H,W]."""
        turn = self._turn = self._turn or _turn_of(frame)
        width, height = self._whole[::-1] if turn.swaps else self._whole
        return [self._cropped(plane, turn) for plane in self._planes(frame, width, height)]

    def _planes(self, frame: Any, width: int, height: int) -> Sequence[np.ndarray]:
        # Where it need not scale, FFmpeg on x86 makes planar RGB 16 columns at a time, and can skip the rest.
        is_planar = width % 16 == 0 or (width, height) != (frame.width, frame.height)
        rgb = self._reformat(
            frame, width, height, "gbrp" if is_planar else "rgb24", interpolation="BICUBIC", threads=1
        )
        if not is_planar:
            return rgb.to_ndarray().transpose(2, 0, 1)
        green, blue, red = (np.frombuffer(plane, np.uint8).reshape(height, -1) for plane in rgb.planes)
        return red[:, :width], green[:, :width], blue[:, :width]

    def _cropped(self, plane: np.ndarray, turn: _Turn) -> np.ndarray:
        left, top, right, bottom = self._box
        plane = (plane.T if turn.swaps else plane)[:: turn.rows, :: turn.columns][top:bottom, left:right]
        if self._exact:
            plane = np.asarray(Image.fromarray(plane).resize(self._target, Image.Resampling.BICUBIC))
        return plane[:, ::-1] if self._flip else plane
