"""Measuring a video, and checking all of it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.container import opened
from wdsgen.codecs.video.facts import ROUNDING, Scan, VideoFacts
from wdsgen.codecs.video.pixels import turn_of
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes

_HDR_TRANSFERS = (16, 18)


def measure_video(video: AnyBytes) -> VideoFacts:
    """Measure a video from its packets. Only the first frame is decoded."""
    with opened(video) as stream:
        packets = stream.container.demux(stream)
        spans = [(packet.pts, packet.duration) for packet in packets if packet.size and not packet.is_discard]
        if spans:
            stream.container.seek(min(start for start, _ in spans), stream=stream)
        return _facts(stream, next(stream.container.decode(stream), None), spans)


def scan_video(
    data: AnyBytes, limits: Limits, notes: list[str], watch: Callable[[Any], None] | None = None
) -> Scan:
    """Decode every frame. What a summary should count about the video is appended to `notes`.

    Args:
        watch: Is given each frame that a player shows, as PyAV decodes it.
    """
    with opened(data) as stream:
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
                if watch:
                    watch(frame)
        facts = _facts(stream, first, spans)
        _check_whole(stream, facts, packets, reach)
        if first and first.color_trc in _HDR_TRANSFERS:
            notes.append("HDR videos, which are read without tone mapping")
        return Scan(facts, np.sort([start for start, _ in spans]) * float(stream.time_base))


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
    size = (height, width) if turn_of(first).swaps else (width, height)
    fps, stated = len(spans) / duration, float(stream.guessed_rate or 0)
    if stated and abs(len(spans) / stated - duration) < ROUNDING:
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
        is_cut = packets < stream.frames and facts.duration < stated + 0.5 / facts.fps - ROUNDING
        is_cut = is_cut and (facts.duration < stated - 1 / facts.fps or packets == facts.frames)
    if is_cut:
        raise WdsgenError(f"the video is cut: it ends after {facts.frames:,} frames, short of {stated:.2f} s")
