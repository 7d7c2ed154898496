"""Cropping a sample's picture or video, and all that must stay in line with it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from wdsgen.codecs.image import images
from wdsgen.codecs.image.alignment import same_proportions
from wdsgen.codecs.image.crops import View, crop_box, fit_image, fit_mask
from wdsgen.codecs.image.further import STRETCHED, check_aligned, reference_size
from wdsgen.codecs.image.size_keys import SIZE_KEYS, size_conditioning
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.variants import FLIP
from wdsgen.codecs.video import clips
from wdsgen.codecs.video.animations import Animation, is_animation
from wdsgen.codecs.video.codec import PAGES, scanned, video_of
from wdsgen.codecs.video.controls import (
    BESIDE_A_PICTURE,
    control_in,
    is_control,
    pages_key,
)
from wdsgen.codecs.video.facts import VideoFacts, clip_lengths, too_short
from wdsgen.codecs.video.films import Film
from wdsgen.codecs.video.sound import AUDIO, AUDIO_LATENTS
from wdsgen.codecs.video.spans import SPAN
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare import references
from wdsgen.encoding.prepare.fields import Input, SampleFields
from wdsgen.format.producers import CLIP_DURATION
from wdsgen.runtime.arguments import Size, counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.aspect_buckets import aspect_buckets

_ReadClip = Callable[[int, float | None, Size], np.ndarray]
"""Takes a clip's length, frame rate and size, and gives its pixels."""


class _Picture:
    what = "image"

    def __init__(self, value: Any, limits: Limits) -> None:
        with images.reading_image("the image"):
            self._image = images.open_image(value, limits)
            self.turn = images.orientation(self._image)
            self.has_frames, self.is_animation = images.has_frames(self._image), is_animation(self._image)
        self.size = images.upright_size(self._image.size, self.turn)
        self.original = images.original_size(self._image) or self.size
        self.columns: dict[str, Any] = {"width": self.original[0], "height": self.original[1]}

    def pixels(self, target: Size) -> np.ndarray:
        # These pixels are paid for once and trained on for good, so they are decoded exactly.
        return fit_image(self._image, target, View(), exact=True).pixels

    def whole(self) -> Image.Image:
        with images.reading_image("the image"):
            return images.normalised(self._image, self.turn).convert("RGB")


class _Clip:
    """The longest clip that a video or an animation fills, from its start."""

    turn = 1

    def __init__(
        self, what: str, facts: VideoFacts, read: _ReadClip, options: EncodeOptions, notes: list[str]
    ) -> None:
        self.what, self._read, self._fps = what, read, options.fps
        self._length = int(clip_lengths(facts.frames, facts.duration, options.frames, self._fps))
        if not self._length:
            raise too_short(facts, min(set(options.frames) - {1}), self._fps, what)
        notes.append(f"clips of {counted(self._length, 'frame')}")
        if self._length > 1 and self._fps and facts.fps < 0.99 * self._fps:
            notes.append(f"{what}s slower than --fps, whose frames repeat")
        self.duration = self._length / (self._fps or facts.fps)
        self.size = self.original = facts.size
        self.columns: dict[str, Any] = {"width": facts.size[0], "height": facts.size[1]}
        self.columns |= {"frames": facts.frames, "fps": facts.fps, "duration": facts.duration}

    def pixels(self, target: Size) -> np.ndarray:
        return self._read(self._length, self._fps, target)


class _VideoClip(_Clip):
    """A video's clip, which a control video can follow."""

    def __init__(
        self, fields: SampleFields, key: str, options: EncodeOptions, limits: Limits, notes: list[str]
    ) -> None:
        self._fields, self._limits, self._notes = fields, limits, notes
        self._times: list[float] = []
        data, pages = fields.raw(key), fields.raw(PAGES)
        is_described = (pages is not None or key == SPAN) and not isinstance(data, Film)
        # A kept video is counted when it is stored.
        counted_in = notes if pages is None and not options.keep_images else []
        self._scanned = cache(partial(scanned, data, limits, counted_in, is_stored=is_described))
        self._video = video_of(data, pages) if is_described else self._scanned()[0]
        super().__init__("video", self._video.facts, self._read_clip, options, notes)

    def _read_clip(self, length: int, fps: float | None, size: Size) -> np.ndarray:
        self._times = []
        return clips.read_clip(self._video, length, fps, size, exact=True, times=self._times)

    def sound(self, rate: int) -> clips.Sound:
        sound = clips.read_sound(self._video, self._length, self._fps or self._video.facts.fps, rate)
        if not sound.is_present:
            self._notes.append("videos without sound")
        return sound

    def control_pixels(self, key: str, crops: dict[str, Size]) -> dict[str, np.ndarray]:
        """By resolution, a control video's clip. The target's `pixels` have chosen the moments."""
        data, pages = self._fields.raw(key), self._fields.raw(pages_key(key))
        control = control_in(data, pages, lambda: self._scanned()[1], self._limits, self._notes)
        return {
            tag: control.read_clip(self.size, self._times, one, View(), True) for tag, one in crops.items()
        }


class Cropper:
    """Gives an `Input` its pixels, and the fields that follow a crop.

    Args:
        multiple: What the sides of the VAE's input must divide by.
        sound_rate: The samples a second at which a clip's sound is read, if it is to be encoded.
    """

    def __init__(
        self, options: EncodeOptions, limits: Limits, multiple: int = 1, sound_rate: int | None = None
    ) -> None:
        self._options, self._limits, self._multiple = options, limits, multiple
        self._targets, self._sound_rate = options.targets, sound_rate
        self._family = options.model and options.model.family
        roles = {"vae": options.runs_vae, "teacher": options.teacher is not None}
        self._image_roles = {role for role, runs in roles.items() if runs}

    def __call__(self, fields: SampleFields, item: Input, keeps_latents: bool) -> tuple[int, int, int] | None:
        """If a picture or video was fitted, returns its width and height, and its frames or else 0."""
        key = fields.target(prefers_video=bool(self._options.frames))
        # What is added to kept latents must have every side that they have.
        flips = f"latents{FLIP}" in fields.names if keeps_latents else self._options.flip
        if key is None and self._image_roles - item.reused:
            raise WdsgenError("it has no image to encode")
        if key is None or not self._targets or not (key == "image" or self._image_roles):
            self._fit_further(fields, item, None, {}, flips)
            return None

        notes = item.carried.notes
        target = self._picture(fields, notes) if key == "image" else self._video(fields, key, notes)
        choices = item.crops or self._targets
        crops = item.crops = {
            tag: _crop(choice, target, [] if tag else notes) for tag, choice in choices.items()
        }
        self._fit_target(fields, item, target, crops, flips)
        if self._sound_rate and "vae" not in item.reused and isinstance(target, _VideoClip):
            item.sound = target.sound(self._sound_rate)
        if not self._options.keep_images:
            item.carried.fields.pop(fields.names[key], None)
        self._fit_mask(fields, item, target, crops)
        self._fit_further(fields, item, target, crops, flips)
        # Kept latents were made from an earlier crop, which these fields must go on describing.
        if not keeps_latents:
            for tag, crop in crops.items():
                item.carried.fields |= self._size_fields(fields, tag, target.original, target.size, crop)
        if "width" not in item.carried.columns:
            item.carried.add_columns(target.columns)
        if isinstance(target, _Clip):
            item.carried.add_columns({CLIP_DURATION: target.duration})
        return *target.size, target.columns.get("frames", 0)

    def _picture(self, fields: SampleFields, notes: list[str]) -> _Picture | _Clip:
        """An animation is a clip if the VAE is to encode clips."""
        value, options = fields.decoded("image"), self._options
        picture = _Picture(value, self._limits)
        if picture.is_animation and options.runs_vae and max(options.frames or [1]) > 1:
            animation = Animation(value, self._limits)
            return _Clip("animation", animation.facts, animation.read_clip, options, notes)
        if picture.has_frames:
            notes.append(images.FRAMES_LEFT_OUT)
        return picture

    def _video(self, fields: SampleFields, key: str, notes: list[str]) -> _Clip:
        if not self._options.frames:
            raise WdsgenError("it is a video, and encode has no clip length. Give --frames, such as 1,17,33")
        return _VideoClip(fields, key, self._options, self._limits, notes)

    def _fit_target(
        self, fields: SampleFields, item: Input, target: _Picture | _Clip, crops: dict[str, Size], flips: bool
    ) -> None:
        is_wanted = bool(self._image_roles - item.reused)
        is_kept = self._options.keep_images and isinstance(target, _Picture)
        if not (is_wanted or is_kept):
            return
        for tag, crop in crops.items():
            pixels = target.pixels(crop)
            if is_kept:
                item.carried.fields[fields.names["image"]] = _as_image(pixels)
            if is_wanted:
                item.pixels |= _sides(tag, pixels, flips)

    def _fit_mask(
        self, fields: SampleFields, item: Input, target: _Picture | _Clip, crops: dict[str, Size]
    ) -> None:
        if (mask := fields.decoded("loss_mask")) is None:
            return
        is_whole = self._options.keep_images and isinstance(target, _Clip)
        if is_whole and not same_proportions(target.size, crops[""]):
            raise WdsgenError(
                f"its loss mask cannot fit both the cropped latents and the kept {target.what}, "
                "which stays whole. "
                "Leave out --keep-images"
            )
        mask = images.store_mask(mask, target.size, target.turn, self._limits, what=target.what)
        del item.carried.fields[fields.names["loss_mask"]]
        for tag, crop in crops.items():
            item.carried.fields[f"loss_mask{tag}.png"] = np.rint(fit_mask(mask, crop, View()) * 255).astype(
                np.uint8
            )

    def _fit_further(
        self,
        fields: SampleFields,
        item: Input,
        target: _Picture | _Clip | None,
        crops: dict[str, Size],
        flips: bool,
    ) -> None:
        options, names = self._options, fields.further_images()
        item.image_names = set(names.values())
        if self._sound_rate and AUDIO in item.image_names:
            raise WdsgenError(
                f"its further image {AUDIO} and its sound would both be {AUDIO_LATENTS}. Rename the image"
            )
        is_wanted = options.runs_vae and "vae" not in item.reused
        is_shown = options.shows_pictures and "text_encoder" not in item.reused
        if is_shown:
            self._check_count(list(names))
        for key in names:
            is_aligned = fields.is_aligned(key)
            # A kept video stays whole, and so must what is aligned with it.
            is_refitted = isinstance(target, _Picture) if is_aligned else options.runs_vae
            is_kept = options.keep_images and is_refitted
            if not options.keep_images:
                item.carried.fields.pop(fields.names[key], None)
            if not (is_wanted or is_kept or is_shown):
                continue
            if is_control(key):
                with _naming(names[key]):
                    if not isinstance(target, _VideoClip):
                        raise WdsgenError(BESIDE_A_PICTURE)
                    if is_shown:
                        raise WdsgenError(f"it is a video, and {self._family.name} looks at pictures")
                    item.further |= _further_sides(names[key], target.control_pixels(key, crops), flips)
                continue
            with _naming(key):
                picture = _Picture(fields.decoded(key), self._limits)
                # A picture that is carried over unchanged is counted when it is stored.
                notes = [] if options.keep_images and not is_kept else item.carried.notes
                if picture.has_frames:
                    notes.append(images.FRAMES_LEFT_OUT)
                if is_aligned and target and not same_proportions(picture.size, target.size):
                    check_aligned("it", picture.size, target.size)
                    notes.append(STRETCHED)
                    picture = _Picture(
                        images.stretched(fields.decoded(key), target.size, self._limits), self._limits
                    )
                if is_wanted or is_kept:
                    fitted = self._variants(picture, crops, is_aligned)
                    if is_kept:
                        item.carried.fields[fields.names[key]] = _as_image(fitted[""])
                    if is_wanted:
                        item.further |= _further_sides(key, fitted, flips)
                if is_shown:
                    self._show(item, picture, crops.get("") if is_aligned else None, flips)

    def _variants(self, picture: _Picture, crops: dict[str, Size], is_aligned: bool) -> dict[str, np.ndarray]:
        """A further image's pixels by resolution. A reference of a fixed size serves every resolution."""
        if is_aligned:
            return {tag: picture.pixels(crop) for tag, crop in crops.items()}
        if self._family and self._family.text_needs_references and self._options.runs_text:
            raise WdsgenError(
                f"it is a reference, which {self._family.name}'s text encoder must see, and wdsgen embeds "
                "only captions for that model. Pass --only latents, and embed the text in the trainer"
            )
        if side := self._options.reference_size:
            return {"": self._at_area(picture, side**2)}
        if self._family and self._family.resize_reference:
            return {"": np.asarray(self._family.resize_reference(picture.whole())).transpose(2, 0, 1)}
        return {tag: self._at_area(picture, math.prod(crop)) for tag, crop in crops.items()}

    def _at_area(self, picture: _Picture, area: int) -> np.ndarray:
        # The sizes that `decode` gives references are few, which keeps the buckets few too.
        step = math.lcm(self._multiple, 32 if area >= 256**2 else 8)
        return picture.pixels(reference_size(picture.size, area, step))

    def _show(self, item: Input, picture: _Picture, crop: Size | None, flips: bool) -> None:
        image = picture.whole()
        if crop:
            image = image.crop(crop_box(image.size, crop, View()))
        image = references.qwen(image, self._options.shown_side)
        item.shown.setdefault("", []).append(image)
        if flips:
            item.shown.setdefault(FLIP, []).append(ImageOps.mirror(image))

    def _check_count(self, keys: list[str]) -> None:
        name = self._family.name
        if not keys:
            raise WdsgenError(
                f"it has no further image, and the text of {name} is made from one. Give --images or "
                "--references, or a set that has kept its images"
            )
        if len(keys) > 1 and self._family.shows == "one":
            raise WdsgenError(
                f"it has the further images {', '.join(keys)}, and {name} takes one. "
                f"{name}-Plus takes several"
            )

    def _size_fields(
        self, fields: SampleFields, tag: str, original: Size, size: Size, target: Size
    ) -> dict[str, Any]:
        earlier = {key: fields.decoded(key) for key in SIZE_KEYS if key in fields.names}
        values = size_conditioning(original, size, target, View(), earlier)
        if tag:
            del values["original_size"]
        made = {f"{key}{tag}.npy": value for key, value in values.items()}
        if self._options.flip:
            if (corner := fields.decoded(f"crop_top_left{FLIP}")) is not None:
                earlier["crop_top_left"] = corner
            mirrored = size_conditioning(original, size, target, View(flip=True), earlier)
            made[f"crop_top_left{tag}{FLIP}.npy"] = mirrored["crop_top_left"]
        return made


def _crop(choices: Size | aspect_buckets, target: _Picture | _Clip, notes: list[str]) -> Size:
    """The size to crop a picture or a clip to."""
    size, what = target.size, target.what
    if isinstance(choices, aspect_buckets):
        [number], [is_outlier] = choices.assign(np.array(size[:1]), np.array(size[1:]))
        if is_outlier and choices.drops_outliers:
            raise WdsgenError(f"the {what} is {size[0]}×{size[1]}, far from the ratio of every aspect bucket")
        if is_outlier:
            notes.append(f"{what}s far from every aspect bucket")
        choices = choices[int(number)]
    if size[0] < choices[0] or size[1] < choices[1]:
        notes.append(f"{what}s enlarged")
    return choices


def _sides(tag: str, pixels: np.ndarray, flips: bool) -> dict[str, np.ndarray]:
    return {tag: pixels} | ({tag + FLIP: pixels[..., ::-1]} if flips else {})


def _further_sides(key: str, fitted: dict[str, np.ndarray], flips: bool) -> dict[tuple[str, str], np.ndarray]:
    return {(key, tags): one for tag in fitted for tags, one in _sides(tag, fitted[tag], flips).items()}


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.transpose(1, 2, 0))


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except WdsgenError as error:
        raise WdsgenError(f"{key}: {error}") from None
