"""What a contact sheet is made of: rows of cards, with a card for each sample."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image


class Card(NamedTuple):
    """The pictures and the text that show a sample."""

    views: dict[str, Image.Image]
    """The sample's pictures by batch key. Latents that a VAE has decoded are under "decoded"."""
    caption: str | None
    notes: list[str]
    origin: str
    dropped: bool
    """Whether CFG dropout replaced the sample's conditioning."""
    padding: bool
    """Whether the sample only fills up its batch."""
    spans: Mapping[str, int] = {}
    """The number of frames in each view that is a strip of frames."""


class Row(NamedTuple):
    """The cards of a batch, or of a group of duplicates."""

    title: str
    shapes: str
    """The dtypes and shapes of a batch's tensors, which are written beside the title."""
    cards: list[Card]


def strip(frames: Sequence[Image.Image]) -> Image.Image:
    """Frames of equal size side by side, with a thin gap if they are at least 64 pixels wide."""
    width, height = frames[0].size
    pitch = width + width // 64
    image = Image.new("RGB", (pitch * (len(frames) - 1) + width, height))
    for i, frame in enumerate(frames):
        image.paste(frame, (i * pitch, 0))
    return image
