"""Getting one sample ready for the models: its crops, its loss masks and its captions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs import images
from wdsgen.codecs.crops import View, fit_image, fit_mask
from wdsgen.codecs.fields import decode_value, parse_field_name
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.sizes import SIZE_KEYS, size_conditioning
from wdsgen.codecs.tensor import latent_size
from wdsgen.codecs.variants import FLIP, caption_tag, split_tags
from wdsgen.conversion.digests import value_hash, with_columns
from wdsgen.conversion.model_source import REPLACED_TEXT, REUSED
from wdsgen.encoding.captions import Captions
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import LazySample, Sample
from wdsgen.stages.aspect_buckets import aspect_buckets


@dataclass
class Input:
    """One sample, ready for the models."""

    origin: str
    position: int
    carried: Sample
    """What is stored beside the models' output."""
    reused: frozenset[str]
    """The roles of the models that need not run, since `carried` has their output."""
    pixels: dict[str, np.ndarray] = field(default_factory=dict)
    """By the tags of each variant, uint8 [3,H,W]."""
    grids: dict[str, Size] = field(default_factory=dict)
    """Likewise, the width and height of the latents that `carried` has."""
    captions: list[str] = field(default_factory=list)
    embedded: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """In an update: by caption, the arrays that the text model gave for this sample before it changed."""

    @property
    def bucket(self) -> Any:
        """Samples can share a batch if this is equal."""
        shapes = tuple(pixels.shape for pixels in self.pixels.values())
        return (shapes, *self.grids.values(), self.reused - {"text_encoder"}) if shapes else None


class _Fields:
    """A sample's values by batch key."""

    def __init__(self, sample: Sample, limits: Limits) -> None:
        self.sample, self._limits = sample, limits
        self.names = {parse_field_name(name)[0]: name for name, value in sample.items() if value is not None}

    def raw(self, key: str) -> Any:
        return self.sample[self.names[key]] if key in self.names else None

    def decoded(self, key: str) -> Any:
        return decode_value(self.names[key], self.raw(key), self._limits) if key in self.names else None


class Preparer:
    """Loads a sample, crops its picture and loss mask, and lists its captions.

    For an unusable sample it raises a `WdsgenError` that gives the cause alone. The caller adds the origin.

    Args:
        stale: The batch keys that the models write, which are not carried over.
    """

    may_lack_caption = False
    """Whether a missing caption is an empty one, as it is in a source where other samples have captions."""

    def __init__(self, options: EncodeOptions, stale: set[str], limits: Limits) -> None:
        self._targets, self._flips, self._limits = options.targets, options.flip, limits
        roles = {"vae": options.runs_vae, "teacher": options.teacher is not None}
        self._image_roles = {role for role, runs in roles.items() if runs}
        self._runs_text = options.runs_text
        self._dropped = stale if options.keep_images else {*stale, "image"}
        self._captions = Captions(options)

    def __call__(self, lazy: LazySample, text_model_hash: str = "") -> Input:
        sample = dict(lazy.load())
        reused, replaced_text = sample.pop(REUSED, {}), sample.pop(REPLACED_TEXT, None)
        fields = _Fields(sample, self._limits)
        carried = {name: sample[name] for key, name in fields.names.items() if self._is_carried(key)}
        carried["__notes__"] = list(sample.get("__notes__", ()))
        item = Input(lazy.origin, lazy.position, carried, frozenset(reused))
        keeps_latents = fields.names.get("latents") in carried
        for outputs in reused.values():
            carried |= outputs

        item.captions = self.captions(sample)
        if "caption" in fields.names or item.captions != [""]:
            carried.pop(fields.names.get("caption", ""), None)
            carried |= {f"caption{caption_tag(i)}.txt": text for i, text in enumerate(item.captions)}
        if replaced_text:
            stored, input_hash = replaced_text
            item.embedded = self._embedded(stored, input_hash, text_model_hash)
        if meta := self._captions.rewritten_meta(fields.decoded("meta")):
            del carried[fields.names["meta"]]
            carried["json"] = meta
        if "image" in fields.names and self._targets:
            self._crop(fields, item, keeps_latents)
        elif self._image_roles:
            raise WdsgenError("it has no image to encode")
        stored = _Fields(item.carried, self._limits)
        for tags in item.pixels:
            if (latents := stored.decoded(f"latents{tags}")) is not None:
                item.grids[tags] = latent_size(latents.shape)
        return item

    def model_inputs(self, sample: Sample) -> dict[str, Any]:
        """By role, all of a sample that decides that model's output. No picture is decoded for it."""
        fields = _Fields(sample, self._limits)
        image = fields.raw("image")
        kept = [] if "latents" in self._dropped else [fields.raw("latents"), fields.raw(f"latents{FLIP}")]
        return {"vae": image, "teacher": [image, *kept], "text_encoder": self.captions(sample)}

    def _is_carried(self, key: str) -> bool:
        plain, tags = split_tags(key)
        is_made_again = (plain == "caption" and self._runs_text) or (
            plain in ("loss_mask", *SIZE_KEYS) and "latents" in self._dropped
        )
        return plain not in self._dropped and not (tags and is_made_again)

    def captions(self, sample: Sample) -> list[str]:
        """Every text to embed. The first is stored as the sample's caption."""
        fields = _Fields(sample, self._limits)
        caption = fields.decoded("caption")
        if caption is None and self._runs_text and not self.may_lack_caption:
            raise WdsgenError("it has no caption for the text encoder")
        if not isinstance(caption, str | None):
            raise WdsgenError(f"its caption is a {type(caption).__name__}, not text")
        return self._captions.to_embed(caption or "", fields.decoded("meta") if self._runs_text else None)

    def _embedded(self, stored: Sample, input_hash: int, model_hash: str) -> dict[str, dict[str, np.ndarray]]:
        """A stored sample's embeddings by caption, if its hash shows that this very model made them."""
        fields = _Fields(stored, self._limits)
        variants: dict[str, dict[str, Any]] = {}
        for key in fields.names:
            plain, tag = split_tags(key)
            variants.setdefault(tag, {})[plain] = fields.decoded(key)
        ordered = [variants[caption_tag(number)] for number in range(len(variants))]
        embedded = {variant.pop("caption", ""): variant for variant in ordered}
        return embedded if value_hash(model_hash, list(embedded)) == input_hash else {}

    def _crop(self, fields: _Fields, item: Input, keeps_latents: bool) -> None:
        """Give the item its pixels for each variant, and the fields that follow a crop."""
        with images.reading_image("the image"):
            image = images.open_image(fields.decoded("image"), self._limits)
            turn = images.orientation(image)
        size = images.upright_size(image.size, turn)
        original, carried = images.original_size(image) or size, item.carried
        if (mask := fields.decoded("loss_mask")) is not None:
            mask = images.store_mask(mask, size, turn, self._limits)
            del carried[fields.names["loss_mask"]]
        needs_pixels = bool(self._image_roles - item.reused)
        # A teacher must have every side that the latents have.
        flips = f"latents{FLIP}" in fields.names if keeps_latents else self._flips

        for tag, choices in self._targets.items():
            target = _target(choices, size, [] if tag else carried["__notes__"])
            if mask is not None:
                weights = fit_mask(mask, target, View())
                carried[f"loss_mask{tag}.png"] = np.rint(weights * 255).astype(np.uint8)
            # Kept latents were made from an earlier crop, which these fields must go on describing.
            if not keeps_latents:
                carried |= self._size_fields(fields, tag, original, size, target)
            if not needs_pixels and "image" in self._dropped:
                continue
            # These pixels are paid for once and trained on for good, so they are decoded exactly.
            pixels = fit_image(image, target, View(), exact=True).pixels
            if "image" not in self._dropped:
                carried[fields.names["image"]] = Image.fromarray(pixels.transpose(1, 2, 0))
            if needs_pixels:
                item.pixels |= {tag: pixels} | ({tag + FLIP: pixels[:, :, ::-1]} if flips else {})
        earlier = carried.get("__columns__")
        if not (isinstance(earlier, Mapping) and "width" in earlier):
            item.carried = with_columns(carried, {"width": original[0], "height": original[1]})

    def _size_fields(self, fields: _Fields, tag: str, original: Size, size: Size, target: Size) -> Sample:
        earlier = {key: fields.decoded(key) for key in SIZE_KEYS if key in fields.names}
        values = size_conditioning(original, size, target, View(), earlier)
        if tag:
            del values["original_size"]
        made = {f"{key}{tag}.npy": value for key, value in values.items()}
        if self._flips:
            if (corner := fields.decoded(f"crop_top_left{FLIP}")) is not None:
                earlier["crop_top_left"] = corner
            mirrored = size_conditioning(original, size, target, View(flip=True), earlier)
            made[f"crop_top_left{tag}{FLIP}.npy"] = mirrored["crop_top_left"]
        return made


def _target(choices: Size | aspect_buckets, size: Size, notes: list[str]) -> Size:
    """The size to crop a picture to."""
    if isinstance(choices, aspect_buckets):
        [number], [is_outlier] = choices.assign(np.array(size[:1]), np.array(size[1:]))
        if is_outlier and choices.drops_outliers:
            raise WdsgenError(f"the image is {size[0]}×{size[1]}, far from the ratio of every aspect bucket")
        notes += ["images far from every aspect bucket"] * bool(is_outlier)
        choices = choices[int(number)]
    notes += ["images enlarged"] * (size[0] < choices[0] or size[1] < choices[1])
    return choices
