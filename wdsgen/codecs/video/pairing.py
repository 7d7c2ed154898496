"""Which frame of a control video goes with which frame of its target."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.image.alignment import can_be_aligned
from wdsgen.codecs.video.facts import ROUNDING, Scan
from wdsgen.runtime.errors import WdsgenError

_WANDER = 0.2
"""The share of a frame's duration by which the timestamps of an even rate may be early or late."""


class Pairing(NamedTuple):
    """Timestamps of the target's file, each with a moment of the control's. Others lie on lines between."""

    target: Sequence[float]
    control: Sequence[float]

    def moments(self, times: Sequence[float]) -> list[float]:
        """For the timestamps of some of the target's frames, when the control shows what goes with each."""
        return np.interp(times, self.target, self.control).tolist()

    def between(self, first: float, last: float) -> "Pairing":
        """Only as much as the target's frames from the time `first` to `last` need."""
        start = max(bisect_right(self.target, first) - 1, 0)
        stop = bisect_left(self.target, last) + 1
        return Pairing(self.target[start:stop], self.control[start:stop])


def paired(target: Scan, control: Scan) -> Pairing:
    """Pair by frame number if both have equally many frames, and otherwise by time.

    Programs that make a control frame by frame often write a rate of their own, so numbers count first.
    """
    ours, theirs = control.facts, target.facts
    if not can_be_aligned(ours.size, theirs.size):
        raise WdsgenError(
            f"it is {ours.size[0]}×{ours.size[1]}, and cannot be aligned with its target of "
            f"{theirs.size[0]}×{theirs.size[1]}. Give both the same proportions"
        )
    if ours.frames == theirs.frames:
        ends = np.append(control.times[1:], ours.first_time + ours.duration)
        if not (_is_even(target) and _is_even(control)):
            return _rounded(target.times, (control.times + ends) / 2)
        return _line(target, ours.first_time + 0.5 / ours.fps, ours.duration)
    # A change of rate moves the end by up to a frame. A whole frame that is missing is more than that.
    frame, longer = 1 / min(ours.fps, theirs.fps), ours.duration - theirs.duration
    if not -frame + ROUNDING < longer < frame + ROUNDING:
        raise WdsgenError(
            f"it has {ours.frames:,} frames in {ours.duration:.2f} s, and its target has {theirs.frames:,} "
            f"in {theirs.duration:.2f} s. Give both the same number of frames, or the same duration"
        )
    return _line(target, ours.first_time + _WANDER / max(ours.fps, theirs.fps), theirs.duration)


def _is_even(video: Scan) -> bool:
    places = (video.times - video.facts.first_time) * video.facts.fps
    return bool(np.abs(places - np.arange(len(places))).max() <= _WANDER)


def _line(target: Scan, start: float, duration: float) -> Pairing:
    """The whole target, laid evenly over this stretch of the control."""
    first = target.facts.first_time
    return _rounded([first, first + target.facts.duration], [start, start + duration])


def _rounded(*sides: Sequence[float] | np.ndarray) -> Pairing:
    return Pairing(*(np.round(side, 6).tolist() for side in sides))
