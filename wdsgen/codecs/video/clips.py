"""Decoding a clip from a video."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.video.container import opened
from wdsgen.codecs.video.facts import ROUNDING, Video, VideoFacts, too_short
from wdsgen.codecs.video.pixels import Fitter
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError


def read_clip(
    video: Video,
    frames: int,
    fps: float | None,
    size: Size | None,
    view: View = View(),  # noqa: B008 (a tuple)
    exact: bool = False,
    *,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """uint8 [3,T,H,W]: the frames that are on screen at even steps of 1/`fps`, by default the video's own."""
    facts = video.facts
    size, step = size or facts.size, 1 / (fps or facts.fps)
    out = np.empty((3, frames, size[1], size[0]), np.uint8) if out is None else out
    spare = facts.duration - (frames - 1) * step - 2 * ROUNDING
    if spare < 0 and frames > 1:
        raise too_short(facts, frames, fps)
    start = facts.first_time + (view.start or 0) * max(spare, 0)
    with opened(video.file) as stream:
        fit, earlier = Fitter(facts.size, size, view, exact), None
        for i, frame in enumerate(_on_screen(_frames_from(stream, start, facts), start, step, frames)):
            if frame is earlier:
                out[:, i] = out[:, i - 1]
            else:
                out[0, i], out[1, i], out[2, i] = fit(frame)
            earlier = frame
    return out


def _frames_from(stream: Any, start: float, facts: VideoFacts) -> Iterator[Any]:
    """The frames from a key frame at or before `start`."""
    back, first_time = 0.0, float((stream.start_time or 0) * stream.time_base)
    while True:
        place = max(start - back, first_time)
        if place > first_time or back:
            stream.container.seek(int(place / stream.time_base), stream=stream)
        frames = stream.container.decode(stream)
        first = next(frames, None)
        # Seeking goes by the time of decoding, so it can land on a key frame that is shown later.
        if first is not None and (first.time <= start + ROUNDING or place == first_time):
            return chain([first], frames)
        if place == first_time:
            raise WdsgenError("the video has no frames")
        back = 2 * back + 0.25


def _on_screen(frames: Iterable[Any], start: float, step: float, count: int) -> Iterator[Any]:
    """The frame on screen at each step. Steps count from the first frame's own time, so they are even."""
    frames = iter(frames)
    shown, following = next(frames), next(frames, None)
    for i in range(count):
        while following is not None and following.time <= start + i * step + ROUNDING:
            shown, following = following, next(frames, None)
        start = start if i else shown.time
        yield shown
