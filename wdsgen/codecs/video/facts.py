"""What is known of a video without its pixels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes

ROUNDING = 0.0015
"""In seconds. Matroska keeps times in whole milliseconds."""


class VideoFacts(NamedTuple):
    """About a whole file, or about the span of it that a sample is."""

    size: Size
    """The width and height as shown: upright, and with square pixels."""
    frames: int
    fps: float
    """Frames a second. If the rate varies, this is the average."""
    duration: float
    """In seconds, from the first frame's start to the last one's end."""
    first_time: float = 0.0
    """The first frame's timestamp."""


class Video(NamedTuple):
    """A sample's video: a file, and the part of it that clips are taken from."""

    file: AnyBytes
    facts: VideoFacts


class Scan(NamedTuple):
    """What decoding a whole file has shown."""

    facts: VideoFacts
    times: np.ndarray
    """When each frame that a player shows appears, in seconds and in order. The first is `first_time`."""


def facts_in(described: Mapping[str, Any]) -> VideoFacts:
    """Out of JSON that has them by name, among other values."""
    values = {name: described[name] for name in VideoFacts._fields if name in described}
    values["size"] = tuple(values["size"])
    return VideoFacts(**values)


def facts_of_frames(scan: Scan, frames: range) -> VideoFacts:
    whole, count = scan.facts, len(frames)
    if count == whole.frames:
        return whole
    start = float(scan.times[frames.start])
    end = scan.times[frames.stop] if frames.stop < whole.frames else whole.first_time + whole.duration
    duration = float(end - start)
    if abs(count / whole.fps - duration) < ROUNDING or duration <= 0:
        return whole._replace(frames=count, duration=count / whole.fps, first_time=start)
    return whole._replace(frames=count, fps=count / duration, duration=duration, first_time=start)


def scan_of_frames(scan: Scan, frames: range) -> Scan:
    return scan._replace(facts=facts_of_frames(scan, frames), times=scan.times[frames.start : frames.stop])


def clip_lengths(frames: Any, durations: Any, lengths: Sequence[int], fps: float | None) -> np.ndarray:
    """The longest of `lengths` that each video fills at `fps` or at its own rate, or 0 if it fills none.

    A video of one frame is a picture. A longer video is cut to one frame only if 1 is the only length.
    """
    frames = np.asarray(frames)
    filled = frames if fps is None else np.floor((np.asarray(durations) - 2 * ROUNDING) * fps) + 1
    choices = np.array([0, *sorted(length for length in lengths if length > 1 or max(lengths) == 1)])
    return np.where(frames == 1, 1, choices[np.searchsorted(choices, np.maximum(filled, 1), "right") - 1])


def too_short(facts: VideoFacts, frames: int, fps: float | None, what: str = "video") -> WdsgenError:
    rate = f" at {fps:g} fps" if fps else ""
    return WdsgenError(
        f"the {what} has {facts.frames:,} frames in {facts.duration:.2f} s, too few for a clip of "
        f"{frames}{rate}. Add a shorter length to frames"
    )
