"""Which frames a clip has, from the times at which a video shows them."""

from typing import NamedTuple

import numpy as np

from wdsgen.codecs.video.facts import ROUNDING

NEAR = 0.01
"""A rate within this share of the video's, or of a whole fraction or multiple of it, is taken to be that."""
_WANDER = 0.95
"""In frames. Times that stay in so wide a band around an even beat are taken to be that beat."""
_LONGEST_WANDER = 0.07
"""In seconds. No camera's clock is so far off: a frame that is held longer was meant to be."""
_GAPS = (1.9, 1.5)
"""In frames. A longer wait is a gap. The second is tried too, since wandering times can shorten a gap."""
_FEWEST = 12
"""So many frames are looked at even for a short clip, since a few can seem to have any rate."""


class Choice(NamedTuple):
    frames: np.ndarray
    """For each frame of the clip, the number of the video's frame."""
    step: float
    """How many of the video's seconds pass from one frame of the clip to the next."""


def reach(count: int, step: float, fps: float) -> float:
    """How many seconds past its start the times of a video at `fps` bear on a clip."""
    return max((count - 1) * step * (1 + NEAR) + 2 / fps, _FEWEST / fps) if count > 1 else 2 * ROUNDING


def choose(times: np.ndarray, start: float, count: int, step: float, fps: float) -> Choice:
    """The frames of a clip that begins with the frame that is on screen at `start`.

    If the video keeps a beat that is near the clip's, the steps are even. Otherwise they go by the clock.

    Args:
        times: When each frame appears, in order. The clip may begin a little earlier, to end within them.
        step: The seconds between two frames of the clip.
        fps: The video's average rate.
    """
    first = max(int(np.searchsorted(times, start + ROUNDING, "right")) - 1, 0)
    stop = max(int(np.searchsorted(times, start + reach(count, step, fps), "right")), first + 1)
    own = times[first:stop] - times[first]
    beat = _beat(own, step, fps) if count > 1 else None
    if beat:
        places, pace, period = beat
        ticks = np.arange(count) * pace + min(pace, 1) / 4
        lacking = int(ticks[-1] - places[-1])
        if 0 < lacking <= 2 * pace + NEAR * ticks[-1] + 1 and first and stop == len(times):
            earlier = max(first - lacking, 0)
            if times[first] - times[earlier] < (lacking + 1) * period:
                return _moved(choose(times[earlier:], times[earlier], count, step, fps), earlier)
        if lacking <= max(pace, 1):  # or the clip would end on a frozen frame
            return Choice(first + np.searchsorted(places, ticks, "right") - 1, pace * period)
    return Choice(first + by_the_clock(own, count, step), step)


def by_the_clock(times: np.ndarray, count: int, step: float) -> np.ndarray:
    """The numbers of the frames that are on screen at even steps from the first one's time."""
    return np.searchsorted(times, times[0] + np.arange(count) * step + ROUNDING, "right") - 1


def _moved(choice: Choice, frames: int) -> Choice:
    return choice._replace(frames=choice.frames + frames)


def _beat(times: np.ndarray, step: float, fps: float) -> tuple[np.ndarray, float, float] | None:
    """Each frame's place in beats, the beats in a step, and a beat's seconds. None if no near beat fits."""
    waits = np.diff(times)
    usual = waits[waits < 2.5 * np.median(waits)].mean() if len(waits) else 1 / fps
    # The whole video's rate is the surer guide, unless it has gaps or changes its rate.
    for guess in dict.fromkeys(_pace(step * rate) for rate in (fps, 1 / usual)):
        for longest in _GAPS:
            gaps = np.flatnonzero(waits > longest * step / guess) + 1
            runs = np.split(times, gaps) if len(gaps) <= max(len(waits) // 10, 1) else []
            if runs and (period := _period(runs, step / guess, 1 / fps)):
                starts = [run.mean() / period - (len(run) - 1) / 2 for run in runs]
                places = [at - starts[0] + np.arange(len(run)) for at, run in zip(starts, runs, strict=True)]
                return np.maximum.accumulate(np.concatenate(places)), guess, period
    return None


def _pace(frames: float) -> float:
    """The whole number, or one over a whole number, that is nearest to so many frames in a step."""
    return round(frames) if frames >= 1 else 1 / round(1 / frames)


def _period(runs: list[np.ndarray], wanted: float, average: float) -> float | None:
    """The seconds between frames, near `wanted`, that explain these runs of times. None if none do."""
    longest = max(runs, key=len)
    beats = np.arange(len(longest)) - (len(longest) - 1) / 2
    fitted = float(beats @ longest / (beats @ beats)) if len(longest) > 1 else average

    def wander(period: float) -> float:
        return max(float(np.ptp(run - np.arange(len(run)) * period)) for run in runs)

    near = [period for period in (wanted, average, fitted) if abs(period / wanted - 1) <= NEAR]
    period = min(near, key=wander)
    # A steady rate that is not near also stays in the band for a while, but its own period fits far better.
    is_near = average in near or (len(longest) > 2 and wander(period) < 2 * wander(fitted) + ROUNDING)
    return period if is_near and wander(period) < min(_WANDER * period, _LONGEST_WANDER) else None
