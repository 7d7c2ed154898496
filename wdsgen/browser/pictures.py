"""Drawing a sample's fields: pictures, a frame of a video, and latents."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.browser.crops import buckets_of
from wdsgen.browser.models import Models
from wdsgen.browser.samples import Samples, video_in
from wdsgen.codecs.fields import TENSOR, parse_field_name
from wdsgen.codecs.image import images
from wdsgen.codecs.image.crops import View, crop_box, fit_image, fit_mask
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.clips import read_clip
from wdsgen.codecs.video.controls import holds_video
from wdsgen.codecs.video.facts import Video
from wdsgen.preview.false_colour import Colouring, colours_for, with_frames
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import MissingError, StorageUnavailable, WdsgenError

_FITTED_SAMPLES = 24
"""So many samples, from all over the split, decide the colours of its latents."""
_CLIP_SECONDS = 3


class Drawn(NamedTuple):
    data: bytes
    media_type: str


def stored_video(samples: Samples, number: int, key: str) -> Video:
    members = samples.read([number], [key])[0] if holds_video(key) else {}
    if key not in members:
        raise MissingError(f"This sample has no video {key!r:.100}.")
    return video_in(members, key)


class Painter:
    """Draws the fields of a set's samples. A split's latents keep their colours from version to version."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._colours: dict[tuple[Any, ...], Colouring] = {}

    def field(self, samples: Samples, number: int, key: str, side: int, decodes: bool, moves: bool) -> Drawn:
        """Any field, at most `side` pixels long. With `moves`, a clip's latents become an animation."""
        name = samples.table.schema.member_names.get(key)
        if name is None or parse_field_name(name)[1] is not TENSOR:
            return _as_file([_picture(samples, number, [key], side, None)], "JPEG")
        latents = _latents(samples, number, key)
        if decodes:
            pixels = with_frames(self._models.decode(samples.table.manifest, latents))
            frames = [Image.fromarray(frame.transpose(1, 2, 0)) for frame in _frames(pixels, moves)]
            return _as_file([_shrunk(frame, side) for frame in frames], "JPEG")
        clip = with_frames(latents)
        colour = self._colouring(samples, clip)
        return _as_file([_shrunk(colour(frame), side) for frame in _frames(clip, moves)], "PNG")

    def target(self, samples: Samples, number: int, side: int, buckets: str | None) -> Drawn:
        """The sample's picture or a frame of its video: whole, or with `buckets` as its bucket crops it."""
        found = None if buckets is None else buckets_of(samples, buckets)
        shape = found.size_of(number) if found else None
        return _as_file([_picture(samples, number, samples.picture_keys, side, shape)], "JPEG")

    def _colouring(self, samples: Samples, own: np.ndarray) -> Colouring:
        manifest = samples.table.manifest
        kind = samples.split, len(own), repr(manifest.models.get("vae"))
        if kind not in self._colours:
            latents, pictures = _examples(samples, len(own))
            self._colours.setdefault(kind, colours_for(latents or [own], pictures, manifest.latent_scale))
        return self._colours[kind]


def _examples(samples: Samples, channels: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Some samples' latents [C,1,H,W] and, if they all have one, their pictures [3,H,W] on the same grid."""
    latents, pictures = [], []
    is_pending = samples.pending().get("latents", np.zeros(len(samples), bool))
    for number in np.unique(np.linspace(0, len(samples) - 1, _FITTED_SAMPLES).astype(int)).tolist():
        try:
            planes = with_frames(_latents(samples, number, samples.latents_key or ""))[:, :1]
            if len(planes) == channels and not is_pending[number]:
                if samples.picture_keys:
                    grid = planes.shape[3], planes.shape[2]
                    picture = _picture(samples, number, samples.picture_keys, max(*grid, 64), grid, moment=0)
                    pictures.append(np.asarray(picture.resize(grid, Image.Resampling.BOX)).transpose(2, 0, 1))
                latents.append(planes)
        except StorageUnavailable:
            raise
        except WdsgenError:  # its own tile will say so
            continue
    return latents, pictures


def _latents(samples: Samples, number: int, key: str) -> np.ndarray:
    latents = samples.decoded(samples.read([number], [key])[0], key)
    if not isinstance(latents, np.ndarray) or not latents.size:
        raise MissingError(f"This sample has no {key}.")
    return np.nan_to_num(npy.widen(latents).astype(np.float32))


def _frames(clip: np.ndarray, are_all_wanted: bool) -> np.ndarray:
    """[T,C,H,W]: all frames, or the middle one."""
    frames = clip.swapaxes(0, 1)
    return frames if are_all_wanted else frames[len(frames) // 2][None]


def _picture(
    samples: Samples, number: int, keys: list[str], side: int, shape: Size | None, moment: float = 0.5
) -> Image.Image:
    """The first of these fields that the sample has, cropped to the proportions of `shape`."""
    members = samples.read([number], keys)[0]
    key = next((key for key in keys if key in members), None)
    if key is None:
        raise MissingError("This sample has no such picture.")

    def fitted(size: Size) -> Size:
        left, top, right, bottom = crop_box(size, shape or size, View())
        return images.shrunk_size((right - left, bottom - top), side)

    value = members[key]
    if holds_video(key):
        video = video_in(members, key)
        planes = read_clip(video, 1, None, fitted(video.facts.size), View(start=moment))[:, 0]
        return Image.fromarray(planes.transpose(1, 2, 0))
    value = samples.decoded(members, key) if samples.table.schema.member_names[key].endswith(".gz") else value
    with images.reading_image(f"The {key}"):
        image = images.open_image(value)
        size = fitted(images.upright_size(image.size, images.orientation(image)))
    if key == "loss_mask":
        return Image.fromarray((fit_mask(value, size, View()) * 255).round().astype(np.uint8))
    return Image.fromarray(fit_image(value, size, View(), exact=False).pixels.transpose(1, 2, 0))


def _shrunk(picture: Image.Image, side: int) -> Image.Image:
    return picture.resize(images.shrunk_size(picture.size, side), Image.Resampling.BICUBIC)


def _as_file(frames: list[Image.Image], still_format: str) -> Drawn:
    first, *others = frames
    data = io.BytesIO()
    if others:
        milliseconds = max(1000 * _CLIP_SECONDS // len(frames), 40)
        first.save(
            data, "WEBP", save_all=True, append_images=others, duration=milliseconds, quality=90, method=0
        )
    else:
        first.save(data, still_format, quality=90)
    return Drawn(data.getvalue(), "image/webp" if others else f"image/{still_format.lower()}")
