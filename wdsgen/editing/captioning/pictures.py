"""The JPEG files that a model is shown. They are upright, in sRGB, and carry no tags."""

from typing import Any

from PIL import Image

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.image.images import encode_image, measure_image, shrunk_size, stretched
from wdsgen.codecs.limits import ANY_STORED
from wdsgen.codecs.video.clips import read_clip
from wdsgen.codecs.video.facts import Video


def picture_jpeg(picture: Any, longest_side: int) -> bytes:
    size = shrunk_size(measure_image(picture), longest_side)
    return encode_image(stretched(picture, size, ANY_STORED).convert("RGB"), "jpg")


def frame_jpegs(video: Video, count: int, longest_side: int) -> list[bytes]:
    """The middle frame of each of `count` equal parts of the video, or every frame if it has fewer."""
    facts = video.facts
    size, count = shrunk_size(facts.size, longest_side), min(count, facts.frames)
    jpegs = []
    for part in range(count):
        # Each frame is read as a clip of length 1, so that what lies between the frames is not decoded.
        clip = read_clip(video, 1, None, size, View(start=(part + 0.5) / count))  # [3,1,H,W]
        jpegs.append(encode_image(Image.fromarray(clip[:, 0].transpose(1, 2, 0)), "jpg"))
    return jpegs


def plain_jpeg(colour: str) -> bytes:
    """A picture that any vision model accepts."""
    return encode_image(Image.new("RGB", (224, 224), colour), "jpg")
