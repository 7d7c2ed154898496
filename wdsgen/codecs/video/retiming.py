"""Finding when each frame is shown, in containers whose timestamps are missing, out of order or jump."""

from array import array
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from wdsgen.runtime.errors import WdsgenError

_WITHOUT_SHOWING_TIMES = ("avi", "asf", "h264", "hevc", "m4v", "mpegvideo")
_WITHOUT_AN_END = ("mpegts", "mpeg", "h264", "hevc", "m4v", "mpegvideo")
"""The formats of recordings, which can stop within a frame, and whose clock jumps where two were joined."""
_LONGEST_GAP = 10.0
"""In seconds. FFmpeg too takes a longer gap for a jump of the clock."""


class Timing(NamedTuple):
    """The arrays have a value for each of the video's packets. Times are in seconds."""

    shown: np.ndarray
    """NaN for a packet that is left out."""
    decoded: np.ndarray
    is_key: np.ndarray
    step: float
    """The usual time between two frames."""
    offsets: list[float]
    """For each stretch between jumps of the clock, what was added to its times."""
    first: Any
    """The first frame."""


def filter_for(stream: Any) -> str:
    """The bitstream filter that gives each frame its own packet. DivX and Xvid pack two into one."""
    return "mpeg4_unpack_bframes" if stream.codec_context.name == "mpeg4" else "null"


def packets_of(stream: Any, *sounds: Any) -> Iterator[Any]:
    """The packets of a video stream and of sound streams, in the file's order."""
    from av.bitstream import BitStreamFilterContext

    unpack = BitStreamFilterContext(filter_for(stream), stream)
    for packet in stream.container.demux(stream, *sounds):
        if packet.size and packet.stream is stream:
            yield from unpack.filter(packet)
        elif packet.size:
            yield packet


def timing_of(stream: Any) -> Timing:
    """Decode the video, since only the decoder knows which packets give a frame, and in what order."""
    stamps, order, keys, first = _decode(stream)
    if not len(order):
        raise WdsgenError("the video has no frames")
    demuxer, base = stream.container.format.name, float(stream.time_base)
    pts, dts, durations = stamps.T * base
    step = 1 / float(stream.guessed_rate or Fraction(25))
    offsets = [0.0]
    if demuxer in _WITHOUT_AN_END:
        added, offsets = _offsets(pts, dts, step)
        pts, dts = pts + added, dts + added
    times = pts[order]
    if demuxer in _WITHOUT_SHOWING_TIMES or (np.diff(times[~np.isnan(times)]) < 0).any():
        # The times are right as a set, but belong to other frames.
        times = (dts if demuxer in _WITHOUT_SHOWING_TIMES else pts)[np.sort(order)]
        known = ~np.isnan(times)
        times[known] = np.sort(times[known])
    if demuxer in _WITHOUT_AN_END and demuxer in _WITHOUT_SHOWING_TIMES:  # a raw stream
        times[:] = np.nan
        durations = np.where(durations > 0.9 * step, durations, step)
    times = _filled(times, np.where(durations > 0, durations, step)[order])
    shown = np.full(len(stamps), np.nan)
    shown[order] = times
    _time_frameless(shown, stream.codec_context.name)
    kept = ~np.isnan(shown)
    decoded, ordered = shown.copy(), np.sort(shown[kept])
    decoded[kept] = ordered - (ordered - shown[kept]).max()
    usual = float(np.median(np.diff(times))) if len(times) > 1 else step
    return Timing(shown, decoded, keys, usual if usual > 1.1 * step else step, offsets, first)


def _decode(stream: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """Each packet's pts, dts and duration; each frame's packet; which packets are key; the first frame."""
    import av

    stamps, order, keys = array("d"), array("q"), bytearray()
    damaged: list[int] = []
    kinds = av.video.frame.PictureType
    first, has_started = None, False

    def decode(packet: Any) -> None:
        nonlocal first
        try:
            frames = stream.codec_context.decode(packet)
        except av.InvalidDataError:
            frames = []
            damaged.append(len(keys) - 1)
        for frame in frames:
            first = first or frame
            order.append(frame.pts)
            # AVI files without an index call every packet a key frame.
            if frame.pict_type in (kinds.P, kinds.B) and not frame.key_frame and len(order) > 1:
                keys[frame.pts] = False
            if frame.is_corrupt:
                damaged.append(frame.pts)

    for number, packet in enumerate(packets_of(stream)):
        stamps.extend(np.nan if one is None else one for one in (packet.pts, packet.dts, packet.duration))
        keys.append(packet.is_keyframe)
        has_started |= packet.is_keyframe
        if packet.is_corrupt and has_started:
            damaged.append(number)
        if has_started:
            packet.pts, packet.dts = number, None
            decode(packet)
    decode(None)
    frames, last = np.array(order, np.int64), len(keys) - 1
    if last in damaged:
        if stream.container.format.name not in _WITHOUT_AN_END:
            raise WdsgenError(f"the video is cut or damaged at frame {last}")
        frames = frames[frames != last]
    return np.array(stamps).reshape(-1, 3), frames, np.array(keys, bool), first


def _offsets(pts: np.ndarray, dts: np.ndarray, step: float) -> tuple[np.ndarray, list[float]]:
    """What closes the clock's jumps: for each packet, and for each stretch."""
    known = np.flatnonzero(~np.isnan(dts))
    gaps = np.diff(dts[known])
    starts = known[1:][(gaps < -0.1) | (gaps > _LONGEST_GAP)].tolist()
    times = np.fmax(pts, dts)
    added, offsets = np.zeros(len(pts)), [0.0]
    for before, start, stop in zip([0, *starts], starts, [*starts[1:], len(pts)], strict=False):
        end = np.nanmax(times[before:start]) + offsets[-1] + step
        offsets.append(float(end - np.nanmin(times[start:stop])))
        added[start:stop] = offsets[-1]
    return added, offsets


def _filled(times: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """A frame without a time follows the one before it."""
    elapsed = np.cumsum(durations) - durations
    known = np.flatnonzero(~np.isnan(times))
    if not len(known):
        return elapsed
    return elapsed + np.interp(np.arange(len(times)), known, (times - elapsed)[known])


def _time_frameless(shown: np.ndarray, codec: str) -> None:
    """Give a packet without a frame the time of the one before it, if later frames may need it.

    Such are a frame's second field and a hidden reference. The frames that lead up to the first key frame are
    not, nor are MPEG-4's placeholders.
    """
    framed = np.flatnonzero(~np.isnan(shown))
    if codec == "mpeg4" or len(framed) < 2:
        return
    has_fields = codec == "h264" and len(shown) - framed[0] > 1.5 * len(framed)
    start, stop = framed[1], framed[-1] + 1 + has_fields
    if codec not in ("h264", "hevc", "mpeg1video", "mpeg2video", "vc1"):
        start = framed[0]
    elif has_fields:
        shown[framed[0] + 1] = np.fmax(shown[framed[0] + 1], shown[framed[0]])
    for number in start + np.flatnonzero(np.isnan(shown[start:stop])):
        shown[number] = shown[number - 1]
