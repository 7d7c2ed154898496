"""Footage whose cuts are known: a camera that moves over pictures, and the H.264 file of its frames."""

import io
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from benchmarks.pictures import Size


def shot(
    picture: Image.Image, frames: int, size: Size, *, pan: float = 0, shake: float = 0
) -> Iterator[np.ndarray]:
    """RGB frames [H,W,3] that show half the picture's width or less.

    Args:
        pan: The share of its width that the view moves with each frame. It turns back at the picture's edge.
        shake: The largest share of its width by which the view is off its path.
    """
    random = np.random.default_rng(frames)
    width = min(picture.width / 2, picture.height * size[0] / size[1] / 1.25)
    height = width * size[1] / size[0]
    room = np.array([picture.width - width, picture.height - height])
    for number in range(frames):
        across = room[0] - abs(number * pan * width % (2 * room[0]) - room[0])
        corner = np.array([across, room[1] / 2]) + random.uniform(-shake, shake, 2) * width
        left, top = corner.clip(0, room - 0.01).tolist()
        yield np.asarray(picture.resize(size, Image.BILINEAR, (left, top, left + width, top + height)))


def edited(stills: Sequence[Image.Image], lengths: Sequence[int], size: Size) -> Iterator[np.ndarray]:
    """A shot of each length, in turn slow, shaky and fast, and each of the next picture."""
    moves = ({"pan": 0.003}, {"pan": 0.003, "shake": 0.01}, {"pan": 0.03})
    for number, frames in enumerate(lengths):
        yield from shot(stills[number % len(stills)], frames, size, **moves[number % len(moves)])


def filmed(frames: Iterable[np.ndarray], rate: int = 24, **options: str) -> bytes:
    """An MP4 file with a key frame every two seconds, and none that gives a cut away."""
    file = io.BytesIO()
    options = {"preset": "veryfast", "crf": "23", "g": str(2 * rate), "sc_threshold": "0"} | options
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", rate, options=options)
        stream.codec_context.thread_count = 1
        for number, pixels in enumerate(frames):
            if not number:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()
