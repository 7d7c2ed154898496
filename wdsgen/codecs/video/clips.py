"""Decoding a clip, and its sound, from a video."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.video.container import VideoFile, opened_file
from wdsgen.codecs.video.facts import ROUNDING, Video, VideoFacts, clip_lengths, too_short
from wdsgen.codecs.video.pixels import Fitter
from wdsgen.codecs.video.sound import CHANNELS, decode_sound, sample_count
from wdsgen.codecs.video.window import Window, window_of
from wdsgen.runtime.arguments import Size

_DRIFT = 0.25
"""In frames. Sound that would drift further from the pictures is sped up or slowed down as they are."""


class Sound:
    """Takes a clip's sound.

    Attributes:
        samples: float32 [2,N], at `rate` samples a second.
        is_present: Whether the file has a sound track. If not, the samples are zeros.
    """

    def __init__(self, rate: int, samples: np.ndarray) -> None:
        self.rate, self.samples, self.is_present = rate, samples, False


def read_clip(
    video: Video,
    frames: int,
    fps: float | None,
    size: Size | None,
    view: View = View(),  # noqa: B008 (a tuple)
    exact: bool = False,
    *,
    out: np.ndarray | None = None,
    sound: Sound | None = None,
    times: list[float] | None = None,
) -> np.ndarray:
    """uint8 [3,T,H,W]: what a player shows at even steps of 1/`fps`, by default the video's own rate.

    Args:
        sound: Is given the clip's sound, from the same pass over the file.
        times: Is given the timestamp of each frame of the clip.
    """
    size = size or video.facts.size
    out = np.empty((3, frames, size[1], size[0]), np.uint8) if out is None else out
    with opened_clip(video, frames, fps, view, sound is not None) as (file, window):
        _draw(window, Fitter(file, size, view, exact), out)
        if times is not None:
            times += window.moments.tolist()
        if sound:
            _fill(sound, file, window, video.facts, fps)
    return out


def read_frames(
    video: Video,
    moments: Sequence[float],
    size: Size,
    view: View,
    exact: bool,
    *,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """uint8 [3,T,H,W]: the frames that are on screen at these timestamps, which do not decrease.

    They are cropped as if they had the size that the video's facts give.
    """
    count, facts = len(moments), video.facts
    out = np.empty((3, count, size[1], size[0]), np.uint8) if out is None else out
    step = (moments[-1] - moments[0]) / max(count - 1, 1)
    with opened_file(video.file, keep=True) as file:
        window = window_of(file, facts, moments[0], count, step, at=moments)
        _draw(window, Fitter(file, size, view, exact, facts.size), out)
    return out


def _draw(window: Window, fit: Fitter, out: np.ndarray) -> None:
    earlier = None
    for i, frame in enumerate(window.frames):
        if frame is earlier:
            out[:, i] = out[:, i - 1]
        else:
            out[0, i], out[1, i], out[2, i] = fit(frame)
        earlier = frame


def read_sound(video: Video, frames: int, fps: float, rate: int, view: View = View()) -> Sound:  # noqa: B008
    """The sound of the clip that `read_clip` gives for these arguments, without its pictures."""
    sound = Sound(rate, np.empty((CHANNELS, sample_count(frames, fps, rate)), np.float32))
    with opened_clip(video, frames, fps, view, with_sound=True) as (file, window):
        _fill(sound, file, window, video.facts, fps)
    return sound


@contextmanager
def opened_clip(
    video: Video, frames: int, fps: float | None, view: View, with_sound: bool = False
) -> Iterator[tuple[VideoFile, Window]]:
    """The open file, and the part of it that the clip is."""
    facts, step = video.facts, 1 / (fps or video.facts.fps)
    if frames > 1 and clip_lengths(facts.frames, facts.duration, [frames], fps) != frames:
        raise too_short(facts, frames, fps)
    spare = max(facts.duration - (frames - 1) * step - 2 * ROUNDING, 0)
    start = facts.first_time + (view.start or 0) * spare
    with opened_file(video.file, keep=True) as file:
        yield file, window_of(file, facts, start, frames, step, with_sound)


def _fill(sound: Sound, file: VideoFile, window: Window, facts: VideoFacts, fps: float | None) -> None:
    sound.is_present = file.sound is not None
    if not sound.is_present:
        sound.samples[...] = 0
        return
    start, speed = float(window.moments[0]), window.step * (fps or facts.fps)
    drift = abs(speed - 1) * len(window.moments) * max(window.step * facts.fps, 1)
    rate = round(sound.rate / speed) if drift > _DRIFT else sound.rate
    decode_sound(file.sound, window.sound, start, rate, sound.samples)
    # The last step can reach past the last frame, into the sound of whatever the file shows next.
    sound.samples[:, max(round((facts.first_time + facts.duration - start) * rate), 0) :] = 0
