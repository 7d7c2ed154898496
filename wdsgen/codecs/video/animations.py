"""Reading an animated GIF, WebP, PNG or AVIF as a video, with Pillow."""

from itertools import accumulate
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import View, fit_image
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.facts import VideoFacts
from wdsgen.codecs.video.timing import choose
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_UNSET_DURATION = 100
"""In milliseconds. Browsers and FFmpeg show a frame for this long if its file gives it no real duration."""


def is_animation(image: Image.Image) -> bool:
    """Whether the image's frames play in time. The pages of a TIFF do not."""
    return image.format in _FORMATS and images.has_frames(image)


class Animation:
    """Opening an animation decodes all its frames once, which checks them and gives their times."""

    def __init__(self, value: Any, limits: Limits) -> None:
        self._value, self._limits = value, limits
        with images.reading_image("the animation"):
            image = images.open_image(value, limits)
            size, turn = image.size, images.orientation(image)
            # An animated PNG may start with a still picture, for viewers that cannot play it.
            self._first = 1 if image.info.get("default_image") else 0
            durations = []
            for number in range(self._first, getattr(image, "n_frames", 1)):
                image.seek(number)
                if image.size != size:
                    raise WdsgenError(f"the animation changes its size at frame {number}")
                image.load()
                durations.append(_duration(image))
        *starts, end = accumulate(durations, initial=0.0)
        self.times = np.array(starts) / 1000
        self._turn, frames, seconds = turn, len(durations), end / 1000
        self.facts = VideoFacts(images.upright_size(size, turn), frames, frames / seconds, seconds)

    def read_clip(self, frames: int, fps: float | None, size: Size) -> np.ndarray:
        """uint8 [3,T,H,W]: what a player shows at even steps of 1/`fps`, composited on white."""
        chosen = choose(self.times, 0, frames, 1 / (fps or self.facts.fps), self.facts.fps).frames
        clip = np.empty((3, frames, size[1], size[0]), np.uint8)
        with images.reading_image("the animation"):
            image = images.open_image(self._value, self._limits)
            for i, number in enumerate(chosen.tolist()):
                image.seek(self._first + number)
                frame = images.normalised(image.copy(), self._turn)
                frame.info = {}  # or the orientation and the colour profile would be applied again
                clip[:, i] = fit_image(frame, size, View(), exact=True).pixels
        return clip


def _duration(frame: Image.Image) -> float:
    """How many milliseconds the current frame is shown for."""
    stated = float(frame.info.get("duration") or 0)
    shortest = 20 if frame.format == "GIF" else 1
    return stated if stated >= shortest else _UNSET_DURATION
