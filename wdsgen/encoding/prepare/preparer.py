"""Getting one sample ready for the models: what is carried over, its pixels and its captions."""

from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.fields import TENSOR
from wdsgen.codecs.image import images
from wdsgen.codecs.image.further import is_further_reference
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor.codec import latent_size
from wdsgen.codecs.variants import FLIP, caption_tag, split_tags
from wdsgen.codecs.video.codec import PAGES, is_video_key, video_of
from wdsgen.codecs.video.controls import is_pages
from wdsgen.codecs.video.facts import Video, clip_lengths
from wdsgen.codecs.video.misread import was_misread
from wdsgen.conversion.hashes import value_hash
from wdsgen.conversion.model_source import StoredOutputs
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.captions import Captions
from wdsgen.encoding.prepare.fields import Input, SampleFields
from wdsgen.encoding.prepare.pictures import Cropper
from wdsgen.encoding.prepare.spatial import crop_spatial_fields
from wdsgen.jobs.samples import LazySample
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.sample import Sample


class Preparer:
    """Crops a sample's pictures and loss mask, and lists its captions.

    For an unusable sample it raises a `WdsgenError` that gives the cause alone. The caller adds the origin.

    Args:
        stale: The batch keys that the models write, which are not carried over.
        multiple: What the sides of the VAE's input must divide by.
        sound_rate: The samples a second at which a clip's sound is read, if it is to be encoded.
    """

    may_lack_caption = False
    """Whether a missing caption is an empty one, as it is in a source where other samples have captions."""
    ignores_stored_crop = False
    """Whether the samples' size conditioning is that of latents alone, as in a set encoded in place."""
    spatial: dict[str, bool] | None = None
    """What the user has said of their own fields. None if those are not stored again."""

    def __init__(
        self,
        options: EncodeOptions,
        stale: set[str],
        limits: Limits,
        multiple: int = 1,
        sound_rate: int | None = None,
    ) -> None:
        self._options, self._limits = options, limits
        self._dropped = set(stale) if options.keep_images else {*stale, "image"}
        self._captions = Captions(options)
        self._crop = Cropper(options, limits, multiple, sound_rate)

    def __call__(
        self,
        lazy: LazySample,
        sample: Sample,
        stored: StoredOutputs,
        text_model_hash: str = "",
        crops: dict[str, Size] | None = None,
    ) -> Input:
        """`crops` take the place of the buckets that the sample would choose."""
        reused = {} if crops else stored.by_role  # stored outputs may be of another crop
        if stored.has_unchecked_clip and self._was_misread(sample):
            reused = {role: outputs for role, outputs in reused.items() if role != "vae"}
            sample = replace(sample, notes=[*sample.notes, "clips encoded again, as their frames were wrong"])
        given = sample.fields
        if self.ignores_stored_crop and "latents" in self._dropped:
            given = {name: value for name, value in given.items() if not name.startswith(SIZE_KEYS)}
        fields = SampleFields(given, self._limits)
        own = [key for key in fields.names if self._is_carried(key)]
        carried = {fields.names[key]: fields.raw(key) for key in own}
        output = replace(sample, fields=carried, notes=list(sample.notes))
        item = Input(lazy.origin, lazy.position, output, frozenset(reused), crops or {})
        for outputs in reused.values():
            carried |= outputs
        item.captions = self.captions(sample)
        if "caption" in fields.names or item.captions != [""]:
            carried.pop(fields.names.get("caption", ""), None)
            carried |= {f"caption{caption_tag(i)}.txt": text for i, text in enumerate(item.captions)}
        if stored.replaced_text:
            item.embedded = self._embedded(*stored.replaced_text, text_model_hash)
        if meta := self._captions.rewritten_meta(fields.decoded("meta")):
            del carried[fields.names["meta"]]
            carried["json"] = meta
        if picture := self._crop(fields, item, keeps_latents="latents" in own):
            self._require_mirrored_text(own)
            if self.spatial is not None:
                crop_spatial_fields(fields, item, picture, self.spatial, self._options, self._limits)
        kept = SampleFields(carried, self._limits)
        for tags in item.pixels:
            if (latents := kept.decoded(f"latents{tags}")) is not None:
                item.grids[tags] = latent_size(latents.shape)
        return item

    def is_too_short(self, sample: Sample) -> bool:
        video = self._video(sample)
        return video is not None and not self._clip_length(video)

    def _was_misread(self, sample: Sample) -> bool:
        video = self._video(sample)
        return video is not None and was_misread(video, self._clip_length(video), self._options.fps)

    def _video(self, sample: Sample) -> Video | None:
        fields = SampleFields(sample.fields, self._limits)
        key = fields.target(prefers_video=True)
        return video_of(fields.raw(key), fields.raw(PAGES)) if key and is_video_key(key) else None

    def _clip_length(self, video: Video) -> int:
        facts, options = video.facts, self._options
        return int(clip_lengths(facts.frames, facts.duration, options.frames or [1], options.fps))

    def model_inputs(self, sample: Sample) -> dict[str, Any]:
        """By role, all of a sample that decides that model's output. No picture is decoded for it."""
        fields, options = SampleFields(sample.fields, self._limits), self._options
        key = fields.target(prefers_video=bool(options.frames))
        target = fields.raw(key or "")
        further = [[one, fields.is_aligned(one), fields.raw(one)] for one in fields.further_images()]
        kept = [] if "latents" in self._dropped else [fields.raw("latents"), fields.raw(f"latents{FLIP}")]
        text: list[Any] = self.captions(sample)
        if options.shows_pictures:
            # The target's size chooses the crop of what is aligned with it.
            is_cropped = (
                key == "image" and options.sizes and any(map(fields.is_aligned, fields.further_images()))
            )
            size = images.measure_image(fields.decoded("image"), self._limits) if is_cropped else None
            text = [text, further, size, f"latents{FLIP}" in fields.names]
        return {
            "vae": [target, *further] if further else target,
            "teacher": [target, *kept],
            "text_encoder": text,
        }

    def _is_carried(self, key: str) -> bool:
        plain, tags = split_tags(key)
        is_made_again = (plain == "caption" and self._options.runs_text) or (
            plain in ("loss_mask", *SIZE_KEYS) and "latents" in self._dropped
        )
        is_dropped = plain in self._dropped or is_further_reference(plain, TENSOR, self._dropped)
        return not (is_dropped or is_pages(key)) and not (tags and is_made_again)

    def captions(self, sample: Sample) -> list[str]:
        """Every text to embed. The first is stored as the sample's caption."""
        fields, runs_text = SampleFields(sample.fields, self._limits), self._options.runs_text
        caption = fields.decoded("caption")
        if caption is None and runs_text and not self.may_lack_caption:
            raise WdsgenError("it has no caption for the text encoder")
        if not isinstance(caption, str | None):
            raise WdsgenError(f"its caption is a {type(caption).__name__}, not text")
        meta = fields.decoded("meta") if runs_text else None
        return self._captions.to_embed(caption or "", meta, sample.is_caption_rewritten)

    def _embedded(
        self, stored: dict[str, Any], input_hash: int | None, model_hash: str
    ) -> dict[str, dict[str, np.ndarray]]:
        """A stored sample's embeddings by caption, if its hash shows that this very model made them.

        The hash of text that was made from pictures too is never that of its captions alone.
        """
        fields = SampleFields(stored, self._limits)
        variants: dict[str, dict[str, Any]] = {}
        for key in fields.names:
            plain, tag = split_tags(key)
            if FLIP not in tag:
                variants.setdefault(tag, {})[plain] = fields.decoded(key)
        ordered = [variants[caption_tag(number)] for number in range(len(variants))]
        embedded = {variant.pop("caption", ""): variant for variant in ordered}
        return embedded if value_hash(model_hash, list(embedded)) == input_hash else {}

    def _require_mirrored_text(self, own: list[str]) -> None:
        if self._options.flip and "null_text" in own and f"null_text{FLIP}" not in own:
            raise WdsgenError(
                "its text was made from its unmirrored pictures, and would not fit the mirrored latents. "
                "Encode the latents first, with --keep-images, and the text after them"
            )
