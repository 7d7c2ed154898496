"""Raw samples to tensors."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from wdsgen.codecs.fields import ROWS, parse_field_name
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.spatial.column import Overlay
from wdsgen.codecs.spatial.telling import parse_spatial, require_known
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import MASKS, T5_KEYS
from wdsgen.codecs.variants import FLIP, is_caption_variant, split_tags
from wdsgen.codecs.video.codec import CLIP_KEYS, VIDEO_KEYS
from wdsgen.codecs.video.controls import is_control
from wdsgen.codecs.video.sound import SOUND_KEYS
from wdsgen.format.meaning import SCALING, Meaning, require_mixable
from wdsgen.read.choices import Choices, chosen_members
from wdsgen.read.collate import DecodeOptions, collate, only_sample, to_tensors
from wdsgen.read.pending import require_complete
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size, check_choice, check_int, check_positive, parse_frames, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, agreed, has_live_text, is_per_group
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.stages.batching.buckets import is_latents
from wdsgen.stages.decode.casting import cast_batch
from wdsgen.stages.decode.checks import (
    Augmentation,
    Decoded,
    check_alignment,
    check_audio,
    check_fields,
    check_size,
    check_sound_keys,
)
from wdsgen.stages.decode.spatial import survey_samples, survey_set, with_overlays
from wdsgen.stages.order import Place, wrong_order
from wdsgen.stages.samples import (
    CAPTIONS,
    FACTS,
    RawSample,
    SampleFacts,
    group_of,
    is_raw_sample,
    member_names,
    sample_error,
    sample_facts,
    with_films,
)
from wdsgen.stages.stream.batches import BatchStream


class decode(BatchStage):
    """Turns a list of raw samples into one batch of tensors, or a lone sample into a decoded sample.

    Args:
        size: A side or (width, height). Images, clips and loss masks are cropped to its proportions and
            resized bicubically. By default they keep their size, or take the size of their aspect bucket.
        dtype: The dtype of floating tensors; by default, the stored dtype. An overflow is an error.
        fields: The batch keys to read and decode; by default, all. `text` brings `mask` along, and `latents`
            brings `latents_std`.
        text_length: Pad or cut text to this many tokens. By default it is padded as the pipeline that
            `encode` ran would, or else to the batch's longest.
        frames: Decode videos to clips of this many frames, under `video`. Given a list, each video takes the
            longest length that it can fill. A picture is a clip of one frame.
        fps: The clips' frame rate. By default, each video keeps its frame rate.
        audio: Decode each clip's sound at this many samples a second, to `audio`, float32 [B,2,samples]
            whatever `dtype` is. `has_audio` is False for pictures and silent files. It needs `fps`.
        clip: Whether a clip begins at its video's "start", or at a "random" place.
        crop: "center" or "random".
        flip: Mirror half of the samples. Latents can follow only if `encode --flip` has stored both sides.
        spatial: For fields of your own, whether each lies over the picture: {"depth": True, "pose": False}.
            Those that do get its crop and flip. A field that looks as if it does is refused until it is
            named here, if the picture is cut or flipped.
        exact: Give exactly the pixels of a full decode and Pillow's bicubic resize, which is slower.
        per: With "group", the samples of a group get the same crop, flip and start.
        seed: Seeds the random crops, flips and starts.
    """

    stored_name = "decode"
    place = Place.DECODE
    chooses_variants = True

    def __init__(
        self,
        *,
        size: int | Size | None = None,
        dtype: Any = None,
        fields: Iterable[str] | None = None,
        text_length: int | None = None,
        frames: int | Iterable[int] | None = None,
        fps: float | None = None,
        audio: int | None = None,
        clip: str = "start",
        crop: str = "center",
        flip: bool = False,
        spatial: Mapping[str, bool] | Iterable[str] | None = None,
        exact: bool = False,
        per: str = "sample",
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        self._named: frozenset[str] = frozenset()
        self._spatial = parse_spatial(spatial)
        self._aspect: aspect_buckets | None = None
        self._met: tuple[int, dict[str, Meaning]] = (0, {})
        """In a plain pipeline: the key of the current pass, and the sets that it has met."""
        keys = None
        if fields is not None:
            self._named = frozenset(map(_batch_key, [fields] if isinstance(fields, str) else fields))
            if audio is not None:  # the sound comes with the clip, and is no field
                self._named = self._named.difference(SOUND_KEYS) | {"video"}
            keys = self._named.union(*map(_companions, self._named))
        self.options = DecodeOptions(
            None if size is None else parse_size("size", size),
            keys,
            None if text_length is None else check_int("text_length", text_length),
            exact,
            frames=parse_frames(frames),
            fps=None if fps is None else check_positive("fps", fps),
            audio=None if audio is None else check_int("audio", audio),
            overlays=tuple((key, Overlay()) for key, answer in self._spatial.items() if answer),
        )
        self._augmentation = Augmentation(
            random_crop=check_choice("crop", crop, ("center", "random")) == "random",
            flip=bool(flip),
            random_start=check_choice("clip", clip, ("start", "random")) == "random",
        )
        if (fps or self._augmentation.random_start) and not frames:
            raise WdsgenError(
                "fps and clip describe clips, so give decode their length too, as in frames=17."
            )
        if audio is not None:
            check_audio(self.options)
        if frames and (replaced := sorted(self._named & CLIP_KEYS)):
            raise WdsgenError(f'With frames, {replaced[0]} is decoded to "video". Ask for that in fields.')
        self.draws_by_group = is_per_group(per)
        self.dtype = None if dtype is None else npy.float_name(dtype)
        self._loader_mirrors = False
        """Whether a Loader draws the flips before it reads, so that it reads only the drawn variants."""

    def __call__(self, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
        if isinstance(batches, BatchStream):
            batches.decoding = self.options
        return super().__call__(batches)

    def batch_keys(self, table: Table) -> set[str]:
        """The batch keys that this set's fields give."""
        wanted = (key for key, field in table.schema.fields.items() if self.options.wants_field(field.name))
        keys = set(map(self.options.batch_key, wanted)) - self._uncropped(table)
        return keys | {mask for text, mask in MASKS.items() if text in keys}

    def names(self, key: str) -> bool:
        """Whether the user asked for this batch key by name."""
        return key in self._named

    def choices(self, contexts: Sequence[Context], so_far: Choices) -> Choices:
        if not self._loader_mirrors:
            return so_far
        return so_far._replace(flips=np.array([view.flip for view in self.views(contexts) or ()]))

    def among(self, stages: Sequence[Any], tables: Sequence[Table]) -> Self:
        replaced = frozenset(key for table in tables for key in table.schema.text_keys)
        if not (replaced and has_live_text(stages)):
            return self
        stage = copy.copy(self)
        stage.options, stage._named = replace(self.options, replaced=replaced), self._named - replaced
        return stage

    def in_buckets(self, aspect: aspect_buckets) -> Self:
        """A copy for a Loader that crops the pictures to these aspect buckets."""
        self.options_for(aspect[0])  # refuses a size beside them
        stage = copy.copy(self)
        stage._aspect = aspect
        return stage

    def options_for(self, crop: Size | None, patch: int | None = None) -> DecodeOptions:
        """The options for a bucket whose images are cropped to this size, or for a pack with this patch."""
        if crop and self.options.size:
            raise WdsgenError("Aspect buckets give each batch its size. Leave size out of decode.")
        if not crop and not patch:
            return self.options
        return replace(self.options, size=crop or self.options.size, patch=patch)

    def views(self, contexts: Sequence[Context]) -> list[View] | None:
        """Each sample's drawn crop, flip and start, or None if nothing is drawn."""
        random_crop, flip, random_start = self._augmentation
        if not (random_crop or flip or random_start):
            return None
        views = []
        for context in contexts:
            draws = (self._draw(context, purpose).tolist() for purpose in ("crop", "flip", "start"))
            for place, side, start in zip(*draws, strict=True):
                is_flipped = flip and side < 0.5
                views.append(
                    View(place if random_crop else None, is_flipped, start if random_start else None)
                )
        return views

    def finish_batch(
        self, batch: dict[str, Any], keys: list[str], valid: np.ndarray, group: np.ndarray, context: Context
    ) -> dict[str, Any]:
        """Cast a collated batch, and add the keys that every batch has."""
        if self.dtype:
            cast_batch(batch, self.dtype, keys, context.allocate)
        return {"__key__": keys, **batch, "valid": valid, "group": group}

    def apply_to_tensors(self, batch: Any, context: Context) -> dict[str, Any]:
        is_lone = isinstance(batch, Mapping)
        samples = [batch] if is_lone else batch
        if not isinstance(samples, list | tuple) or not samples or not all(map(is_raw_sample, samples)):
            raise wrong_order("decode takes raw samples, or the lists that a batching stage makes of them")
        for sample in samples:
            if ROWS in sample:
                raise sample_error(
                    sample, "it stacks a prompt group. Put bucket_batch or group_by_prompt before decode"
                )
        if not self._is_bound:
            self._check_sets(samples, context)
        arrays = self._collate(samples, context)
        names = member_names(samples[0])
        check_fields(self._named, {*arrays, *names})
        check_sound_keys(
            self.options, [key for key in map(self.options.batch_key, names) if self.options.wants(key)]
        )
        if not self._is_bound:
            self._check_pictures(Decoded.of_batch(arrays, samples[0]))
        tensors = to_tensors(arrays)
        if not is_lone:
            return tensors
        del tensors["valid"]
        # Only some samples have several captions, and stock stages cannot collate samples whose keys differ.
        tensors.pop(CAPTIONS, None)
        return only_sample(tensors)

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        from_crops = SIZE_KEYS if "image" in keys and "latents" not in keys else ()
        for table in tables:
            check_fields(self._named, {*table.schema.fields, *self.batch_keys(table), *from_crops})
            require_complete(table, keys)
            check_sound_keys(self.options, self.batch_keys(table))
        decoded = Decoded.of_sets(tables, keys)
        self._check_pictures(decoded)
        require_known(self._spatial, {key for table in tables for key in table.schema.fields})
        surveys = [
            survey_set(table, keys, self._spatial, self.options, self._aspect)
            for table in tables
            if self._may_move(table)
        ]
        self.options = with_overlays(self.options, surveys, self._augmentation.flip)
        self._loader_mirrors = self._augmentation.flip and bool(decoded.mirrored)
        self.options = replace(
            self.options, left_out=_left_out(tables, keys).union(*map(self._uncropped, tables))
        )
        if from_crops and any(table.schema.uncropped for table in tables):
            self.options = replace(self.options, ignores_stored_crop=True)
        if any(table.schema.repeats_padding for table in tables):
            self.options = replace(self.options, repeats_padding=True)
        padded = [table for table in tables if table.schema.text_length]
        if padded and "text" in keys and not self.options.text_length:
            length = agreed(padded, lambda table: table.schema.text_length, "text_length")
            self.options = replace(self.options, text_length=length)

    def _uncropped(self, table: Table) -> set[str]:
        """The pictures beside latents that were encoded in place. They are decoded only on request."""
        options = self.options
        is_requested = options.keys is not None or options.size or options.frames
        return set() if is_requested else table.schema.uncropped

    def _may_move(self, table: Table | None = None) -> bool:
        """Whether a spatial field could be cropped or flipped, going by the options and this set."""
        options = self.options
        is_changed = options.size or options.frames or self._aspect or self._augmentation.flip
        return bool(
            is_changed
            or self._spatial
            or (table is not None and (table.schema.uncropped or table.schema.spatial))
        )

    def _check_pictures(self, decoded: Decoded) -> None:
        check_alignment(decoded, self._augmentation, self._spatial)
        if warning := check_size(decoded, self.options.size):
            self._warn_once(warning)

    def _check_sets(self, samples: Sequence[RawSample], context: Context) -> None:
        """In a plain pipeline, refuse a set whose values mean something else than an earlier set's."""
        if self._met[0] != context.epoch_key:
            self._met = context.epoch_key, {}
        met = self._met[1]
        lines = dict.fromkeys(sample_facts(sample).meaning for sample in samples)
        for text in (text for own in lines for text in own.splitlines()):
            if text not in met:
                meaning = Meaning.from_text(text)
                for earlier in met.values():
                    # There, sample_latents knows no scale and shift but those that it is given.
                    require_mixable(earlier, meaning, self.options.keys, given=SCALING)
                met[text] = meaning

    def _collate(self, samples: Sequence[RawSample], context: Context) -> dict[str, Any]:
        """A batch of arrays from raw samples."""
        if self.options.frames:
            samples = list(map(with_films, samples))
        facts = list(map(sample_facts, samples))
        groups = np.array(list(map(group_of, samples)), np.int64)
        context = context.of_length(len(samples))._replace(groups=groups)
        first = facts[0]
        options = self.options_for(
            (first.crop[0], first.crop[1]) if first.crop else None, first.patch or None
        )
        if first.repeats_padding:
            options = replace(options, repeats_padding=True)
        if first.text_length and not options.text_length:
            options = replace(options, text_length=first.text_length)
        if not self._is_bound and (
            self._may_move() or first.crop or any(one.spatial or one.is_uncropped for one in facts)
        ):
            require_known(self._spatial, {key for sample in samples for key in member_names(sample)})
            survey = survey_samples(samples, self._spatial, options)
            options = with_overlays(options, [survey], self._augmentation.flip)
        views = self.views([context])
        if views and self._augmentation.flip:
            samples = list(samples)
            for i, sample in enumerate(samples):
                if self._loader_mirrors and FACTS in sample:  # a user's stage may have moved the sample
                    views[i] = views[i]._replace(flip=facts[i].mirrored)
                if views[i].flip:
                    samples[i] = chosen_members(sample, FLIP)
        batch = collate(samples, options, views, context.allocate)
        if captions := _caption_members(samples):
            padding = {FACTS: SampleFacts(options.text_length or 0, repeats_padding=options.repeats_padding)}
            batch[CAPTIONS] = [members | padding for members in captions]
        if any(one.scores or one.repeats_padding for one in facts):
            batch[FACTS] = [
                SampleFacts(scores=one.scores, repeats_padding=one.repeats_padding) for one in facts
            ]
        keys = [sample.get("__key__", "") for sample in samples]
        return self.finish_batch(batch, keys, np.array([one.valid for one in facts]), groups, context)


def _left_out(tables: Sequence[Table], keys: Collection[str]) -> frozenset[str]:
    """The batch keys that a Loader does not decode, because only some of its samples have them."""
    left_out: set[str] = set()
    if len({"target_size" in table.schema.fields for table in tables}) > 1:
        left_out.update(SIZE_KEYS)
    for table in tables:
        mixes_in_videos = "image" in table.split.partial_keys and "image" not in table.split.added
        if mixes_in_videos and "image" in keys:
            left_out.update(VIDEO_KEYS, filter(is_control, table.schema.fields))
    return frozenset(left_out)


def _companions(key: str) -> set[str]:
    """The batch keys that are decoded along with `key`."""
    if key == "text":
        return {*MASKS, *MASKS.values(), *T5_KEYS}
    return {f"{key}_std"} if is_latents(key) else set()


def _batch_key(name: str) -> str:
    """The batch key for an item of `fields`, which may also be a member's name, such as "jpg"."""
    # As member names, "text" and "id" would be read as suffixes.
    return name if name in ("text", "id") else parse_field_name(name)[0]


def _caption_members(samples: Sequence[RawSample]) -> list[RawSample]:
    """For each sample, all members of the fields that differ by caption. Empty if no field does."""
    keys = {name: parse_field_name(name)[0] for sample in samples for name in sample}
    varying = {split_tags(key)[0] for key in keys.values() if is_caption_variant(key)}
    if not varying:
        return []
    names = [name for name, key in keys.items() if split_tags(key)[0] in varying]
    return [{name: sample[name] for name in names if name in sample} for sample in samples]
