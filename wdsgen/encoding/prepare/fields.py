"""A source's sample as `encode` reads it, and as it is handed to the models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import ALIGNED, REFERENCE, decode_value, parse_field_name
from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.clips import Sound
from wdsgen.codecs.video.codec import is_video_key
from wdsgen.codecs.video.controls import control_of, is_control
from wdsgen.jobs.samples import Position
from wdsgen.runtime.arguments import Size
from wdsgen.sources.base import PREFERRED
from wdsgen.write.sample import Sample


class SampleFields:
    """A sample's values by batch key. `fields` has them by their names in a tar."""

    def __init__(self, fields: Mapping[str, Any], limits: Limits) -> None:
        self._fields, self._limits = fields, limits
        self.names = {parse_field_name(name)[0]: name for name, value in fields.items() if value is not None}

    def raw(self, key: str) -> Any:
        return self._fields[self.names[key]] if key in self.names else None

    def decoded(self, key: str) -> Any:
        return decode_value(self.names[key], self.raw(key), self._limits) if key in self.names else None

    def is_aligned(self, key: str) -> bool:
        return parse_field_name(self.names[key])[1] is ALIGNED or is_control(key)

    def target(self, prefers_video: bool) -> str | None:
        """The batch key of its picture or its video."""
        video = next(filter(is_video_key, self.names), None)
        return "image" if "image" in self.names and not (video and prefers_video) else video

    def further_images(self) -> dict[str, str]:
        """For each one's batch key, its name without a number. By name, and then by number."""
        names = {}
        for key, name in self.names.items():
            codec, first = parse_field_name(name)[1], first_of(key)
            if codec in (ALIGNED, REFERENCE):
                names[key] = first if codec is REFERENCE and first and first in self.names else key
            elif is_control(key):
                names[key] = str(control_of(key))
        return dict(sorted(names.items(), key=lambda pair: (pair[1], len(pair[0]), pair[0])))


@dataclass
class Input:
    """One sample, ready for the models."""

    origin: str
    position: Position
    carried: Sample
    """What is stored beside the models' output."""
    reused: frozenset[str]
    """The roles of the models that need not run, since `carried` has their output."""
    crops: dict[str, Size] = field(default_factory=dict)
    """By resolution, the size that its target is cropped to."""
    pixels: dict[str, np.ndarray] = field(default_factory=dict)
    """By the tags of each variant, uint8 [3,H,W], or [3,T,H,W] for a video."""
    sound: Sound | None = None
    """The sound of its clip, if it is a video and an audio VAE is to run."""
    grids: dict[str, Size] = field(default_factory=dict)
    """By the tags of each variant, the width and height of the latents that `carried` has."""
    image_names: set[str] = field(default_factory=set)
    """The names of its further images, without their numbers."""
    further: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    """By a further image's batch key and the tags of each variant, uint8 [3,H,W] or [3,T,H,W] for the VAE."""
    shown: dict[str, list[Image.Image]] = field(default_factory=dict)
    """By tag, the pictures for a text model that looks at them."""
    captions: list[str] = field(default_factory=list)
    embedded: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """In an update: by caption, the arrays that the text model gave for this sample before it changed."""

    def drop_pixels(self) -> None:
        """Free what the VAE and the teacher took."""
        self.pixels, self.further = {}, {}

    @property
    def bucket(self) -> Any:
        """Samples can share a batch if this is equal."""
        shapes = tuple(pixels.shape for pixels in self.pixels.values())
        return (shapes, *self.grids.values(), self.reused - {"text_encoder"}) if shapes else None

    @property
    def pair(self) -> Any:
        """The group of a sample of a preference pair, and None for any other."""
        return self.carried.group if self.carried.columns.get(PREFERRED) in (0, 1) else None

    @property
    def frames(self) -> int:
        return next((pixels.shape[1] for pixels in self.pixels.values() if pixels.ndim == 4), 1)

    @property
    def size(self) -> int:
        """About the bytes that it holds, at most."""
        arrays = sum(pixels.nbytes for pixels in (*self.pixels.values(), *self.further.values()))
        arrays += self.sound.samples.nbytes if self.sound else 0
        files = sum(len(value) for value in self.carried.fields.values() if isinstance(value, bytes))
        return (
            arrays + files + sum(4 * one.width * one.height for some in self.shown.values() for one in some)
        )
