"""Measuring a video, and checking all of it."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.colour import is_hdr
from wdsgen.codecs.video.container import VideoFile, opened_file
from wdsgen.codecs.video.facts import ROUNDING, Scan, VideoFacts
from wdsgen.codecs.video.frames import shown_frames, stamp_of
from wdsgen.codecs.video.pixels import shown_size, turn_of
from wdsgen.codecs.video.structure import is_cut
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes


def measure_video(video: AnyBytes) -> VideoFacts:
    """Measure a video from its packets. Only the first frame is decoded."""
    stamps, last = array("q"), (-np.inf, 0)

    def noted(packets: Iterator[Any]) -> Iterator[Any]:
        nonlocal last
        for packet in packets:
            if (stamp := stamp_of(packet)) is not None:
                stamps.append(stamp)
                last = max(last, (stamp, packet.duration or 0))
            yield packet

    with opened_file(video) as file:
        packets = noted(file.packets(None))
        first = next(shown_frames(file.stream, packets), None)
        for _ in packets:
            pass
        if first is None:
            raise WdsgenError("the video has no frames")
        shown = np.unique(np.append(stamps, first.pts))
        return _facts(file, first, shown[shown >= first.pts], last[1])


def scan_video(
    data: AnyBytes, limits: Limits, notes: list[str], watch: Callable[[Any], None] | None = None
) -> Scan:
    """Decode every frame. What a summary should count about the video is appended to `notes`.

    Args:
        watch: Is given each frame that a player shows, as PyAV decodes it.
    """
    with opened_file(data) as file:
        stream, reach = file.stream, 0.0
        size = stream.width, stream.height
        limits.check_pixels(*size, "video")

        def pictures() -> Iterator[Any]:
            nonlocal reach
            units = [float(one.time_base or 0) for one in file.container.streams]
            for packet in file.container.demux():
                if packet.pts is not None:
                    reach = max(reach, (packet.pts + (packet.duration or 0)) * units[packet.stream_index])
                if packet.stream is stream:
                    yield packet

        stamps, first, held = array("q"), None, 0
        for frame in shown_frames(stream, pictures(), is_strict=True):
            if (frame.width, frame.height) != size:
                size = frame.width, frame.height
                limits.check_pixels(*size, "video")
            first, held = first or frame, frame.duration
            stamps.append(frame.pts)
            if watch:
                watch(frame)
        if first is None:
            raise WdsgenError("the video has no frames")
        facts = _facts(file, first, np.asarray(stamps), held)
        _check_whole(data, stream, facts, reach)
        if is_hdr(first):
            notes.append("HDR videos, which are tone-mapped when they are read")
        return Scan(facts, np.asarray(stamps) * float(stream.time_base))


def _facts(file: VideoFile, first: Any, stamps: np.ndarray, held: Any) -> VideoFacts:
    """`stamps` has each frame's time, and `held` the last one's duration, in the stream's unit."""
    stream, start, last, count = file.stream, int(stamps[0]), int(stamps[-1]), len(stamps)
    held = held or ((last - start) / (count - 1) if last > start else 1 / (25 * stream.time_base))
    duration = float((last + held - start) * stream.time_base)
    fps, stated = count / duration, float(stream.guessed_rate or 0)
    if stated and abs(count / stated - duration) < ROUNDING:
        fps, duration = stated, count / stated
    size = shown_size(file, first, turn_of(first))
    return VideoFacts(size, count, fps, duration, float(start * stream.time_base))


def _check_whole(data: AnyBytes, stream: Any, facts: VideoFacts, reach: float) -> None:
    """A file that is cut between two packets decodes without a fault, but its header promises more.

    Args:
        reach: When the last packet of any stream ends, in seconds.
    """
    stated, lacks_frames = (stream.container.duration or 0) / 1e6, is_cut(data, stream)
    if lacks_frames is None:
        # Where the sound is the longest stream, its delay and its last packet's length blur the end.
        slack = 0.1 if stream.container.streams.audio else 0.75 * min(1 / facts.fps, 0.1)
        lacks_frames = reach < stated - slack
    if lacks_frames:
        promise = f", short of {stated:.2f} s" if stated > facts.duration + ROUNDING else ""
        raise WdsgenError(f"the video is cut: it ends after {facts.frames:,} frames{promise}")
