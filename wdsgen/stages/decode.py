"""Raw samples to tensors."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.fields import GROUP, ROWS, TENSOR, decode_value, parse_field_name
from wdsgen.codecs.image.codec import SUFFIXES
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.integer import group_id
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import MASKS
from wdsgen.codecs.tensor.packs import edges_key
from wdsgen.codecs.variants import FLIP, chosen_members, is_caption_variant, split_tags
from wdsgen.codecs.video.codec import CLIP_KEYS, VIDEO_KEYS
from wdsgen.read.choices import Choices
from wdsgen.read.collate import DecodeOptions, collate, only_sample, to_tensors
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size, check_choice, check_int, check_positive, parse_frames, parse_size
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.base import (
    CAPTIONS,
    MIRRORED,
    SCORES,
    TEXT_LENGTH,
    BatchStage,
    Context,
    agreed,
    is_per_group,
    wrong_order,
)
from wdsgen.stages.batching.base import CROP, GROUP_ID, PATCH, VALID, BatchStream, Sample, sample_error

_ALWAYS = {"__key__", "valid", "group"}


class decode(BatchStage):
    """Turns a list of raw samples into one batch of tensors, or a lone sample into a decoded sample.

    Args:
        size: A side or (width, height). Images, clips and loss masks are cropped to its proportions and
            resized bicubically. By default they keep their own size, or take their aspect bucket's.
        dtype: For floating tensors. By default they keep the stored one. An overflow is an error.
        fields: The batch keys to read and decode; by default, all. `text` brings `mask` along, and `latents`
            brings `latents_std`.
        text_length: Pad or cut text to this many tokens. By default it is padded as the pipeline that
            `encode` ran would, or else to the batch's longest.
        frames: Decode videos to clips of this many frames, under `video`. Given a list, each video takes the
            longest that it fills. A picture is a clip of one frame.
        fps: The clips' frame rate. By default, each video's own.
        clip: Whether a clip begins at its video's "start", or at a "random" place.
        crop: "center" or "random".
        flip: Mirror half of the samples. Latents can follow only if `encode --flip` has stored both sides.
        exact: Give exactly the pixels of a full decode and Pillow's bicubic resize, which is slower.
        per: With "group", the samples of a group get the same crop, flip and start.
        seed: Seeds those draws.
    """

    stored_name = "decode"

    def __init__(
        self,
        *,
        size: int | Size | None = None,
        dtype: Any = None,
        fields: Iterable[str] | None = None,
        text_length: int | None = None,
        frames: int | Iterable[int] | None = None,
        fps: float | None = None,
        clip: str = "start",
        crop: str = "center",
        flip: bool = False,
        exact: bool = False,
        per: str = "sample",
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        keys = (
            None
            if fields is None
            else frozenset(map(_batch_key, [fields] if isinstance(fields, str) else fields))
        )
        self._named = keys or frozenset()
        self.options = DecodeOptions(
            None if size is None else parse_size("size", size),
            keys and keys.union(*map(_companions, keys)),
            None if text_length is None else check_int("text_length", text_length),
            exact,
            frames=parse_frames(frames),
            fps=None if fps is None else check_positive("fps", fps),
        )
        self._random_start = check_choice("clip", clip, ("start", "random")) == "random"
        if (fps or self._random_start) and not frames:
            raise WdsgenError(
                "fps and clip describe clips, so give decode their length too, as in frames=17."
            )
        if frames and (replaced := sorted(self._named & CLIP_KEYS)):
            raise WdsgenError(f'With frames, {replaced[0]} is decoded to "video". Ask for that in fields.')
        self.draws_by_group = is_per_group(per)
        self.dtype = None if dtype is None else npy.float_name(dtype)
        self._random_crop = check_choice("crop", crop, ("center", "random")) == "random"
        self._flip = flip
        self._mirrored: Collection[str] | None = None
        """In a Loader: the batch keys of which it reads the mirrored variant, as drawn."""
        self._warned: set[str] = set()

    def __call__(self, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
        if isinstance(batches, BatchStream):
            batches.decoding = self.options
        return super().__call__(batches)

    def batch_keys(self, table: Table) -> set[str]:
        """The batch keys that this set's fields give."""
        wanted = (key for key, field in table.schema.fields.items() if self.options.wants_field(field.name))
        keys = set(map(self.options.batch_key, wanted))
        return keys | {mask for text, mask in MASKS.items() if text in keys}

    def names(self, key: str) -> bool:
        """Whether the user asked for this batch key by name."""
        return key in self._named

    def choices(self, contexts: Sequence[Context], so_far: Choices) -> Choices:
        if not (self._flip and self._mirrored):
            return so_far
        return so_far._replace(flips=np.array([view.flip for view in self.views(contexts) or ()]))

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        for table in tables:
            crops = SIZE_KEYS if "image" in keys and "latents" not in keys else ()
            self._check_fields({*table.schema.fields, *self.batch_keys(table), *crops})
            table.require_complete(keys)
        self._mirrored = [
            key
            for key in keys
            if all(key + FLIP in one.schema.member_names for one in tables if key in one.schema.fields)
            if any(key in one.schema.fields for one in tables)
        ]
        ranks = {key: len(one.shape or ()) for table in tables for key, one in table.schema.fields.items()}
        self._check_pictures({key: ranks.get(key, 0) for key in keys}, self._mirrored)
        if len({"target_size" in table.schema.fields for table in tables}) > 1:
            self.options = replace(self.options, left_out=frozenset(SIZE_KEYS))
        if "image" in keys and any(
            "image" in one.split.partial_keys - one.split.added.keys() for one in tables
        ):
            self.options = replace(self.options, left_out=self.options.left_out | VIDEO_KEYS)
        if "text" in keys and not self.options.text_length:
            padded = [table for table in tables if table.schema.text_length]
            length = agreed(padded, lambda table: table.schema.text_length, "text_length") if padded else None
            self.options = replace(self.options, text_length=length)

    def apply_to_tensors(self, batch: Any, context: Context) -> dict[str, Any]:
        is_lone = isinstance(batch, Mapping)
        samples = [batch] if is_lone else batch
        if not isinstance(samples, list | tuple) or not samples or not all(map(_is_raw, samples)):
            raise wrong_order("decode takes raw samples, or the lists that a batching stage makes of them")
        for sample in samples:
            if ROWS in sample:
                raise sample_error(
                    sample, "it stacks a prompt group. Put bucket_batch or group_by_prompt before decode"
                )
        groups = np.array(list(map(_group, samples)), np.int64)
        arrays = self._collate(samples, context.of_length(len(samples))._replace(groups=groups), groups)
        self._check_fields({*arrays, *(parse_field_name(name)[0] for name in samples[0] if name[:2] != "__")})
        if self._mirrored is None:
            stored = {parse_field_name(name)[0]: name for name in samples[0] if name[:2] != "__"}
            shaped = [key for key in arrays if key in stored and parse_field_name(stored[key])[1] is TENSOR]
            ranks = {key: np.ndim(arrays[key][0]) if key in shaped else 0 for key in arrays}
            self._check_pictures(ranks, [key for key in arrays if key + FLIP in stored])
        tensors = to_tensors(arrays)
        if not is_lone:
            return tensors
        del tensors["valid"]
        tensors.pop(CAPTIONS, None)  # which only some samples have, and stock stages cannot collate
        return only_sample(tensors)

    def _collate(self, samples: Sequence[Sample], context: Context, groups: np.ndarray) -> dict[str, Any]:
        decoding = self.options_for(samples[0].get(CROP), samples[0].get(PATCH))
        decoding = replace(decoding, text_length=decoding.text_length or samples[0].get(TEXT_LENGTH))
        views = self.views([context])
        if views and self._flip:
            views = [
                view._replace(flip=one.get(MIRRORED, view.flip))
                for one, view in zip(samples, views, strict=True)
            ]
            samples = [
                chosen_members(one, FLIP) if view.flip else one
                for one, view in zip(samples, views, strict=True)
            ]
        batch = collate(samples, decoding, views, context.allocate)
        if captions := _caption_members(samples):
            batch[CAPTIONS] = [members | {TEXT_LENGTH: decoding.text_length} for members in captions]
        if any(SCORES in sample for sample in samples):
            batch[SCORES] = [sample.get(SCORES, {}) for sample in samples]
        return self.finish_batch(
            batch,
            [sample.get("__key__", "") for sample in samples],
            np.array([sample.get(VALID, True) for sample in samples]),
            groups,
            context,
        )

    def options_for(self, crop: Size | None, patch: int | None = None) -> DecodeOptions:
        """For a bucket whose images are cropped to this size, or for a pack with this patch."""
        if crop and self.options.size:
            raise WdsgenError("Aspect buckets give each batch its size. Leave size out of decode.")
        return (
            replace(self.options, size=crop or self.options.size, patch=patch)
            if crop or patch
            else self.options
        )

    def views(self, contexts: Sequence[Context]) -> list[View] | None:
        """Which part of each sample's image to keep, or None for the centre of all."""
        if not (self._random_crop or self._flip or self._random_start):
            return None
        return [
            View(
                place if self._random_crop else None,
                self._flip and side < 0.5,
                start if self._random_start else None,
            )
            for context in contexts
            for place, side, start in zip(
                *(self._draw(context, what).tolist() for what in ("crop", "flip", "start")), strict=True
            )
        ]

    def finish_batch(
        self, batch: dict[str, Any], keys: list[str], valid: np.ndarray, group: np.ndarray, context: Context
    ) -> dict[str, Any]:
        """Cast a collated batch, and add the keys that every batch has."""
        for name, array in batch.items() if self.dtype else ():
            if isinstance(array, np.ndarray) and npy.is_floating(array.dtype):
                edges = batch.get(edges_key(name)) if len(array) != len(keys) else None
                owners = keys if edges is None else np.repeat(keys, np.diff(edges)).tolist()
                batch[name] = self._cast(name, array, owners, context)
            elif (
                isinstance(array, list)
                and isinstance(array[0], np.ndarray)
                and npy.is_floating(array[0].dtype)
            ):
                batch[name] = [
                    self._cast(name, one[None], [key], context)[0]
                    for one, key in zip(array, keys, strict=True)
                ]
        return {"__key__": keys, **batch, "valid": valid, "group": group}

    def _cast(self, name: str, array: np.ndarray, keys: list[str], context: Context) -> np.ndarray:
        dtype = npy.BFLOAT16 if self.dtype == "bfloat16" else np.dtype(self.dtype)
        if array.dtype == dtype:
            return array
        out = context.allocate(array.shape, dtype)
        # torch converts 16-bit floats ten times as fast as numpy.
        npy.to_tensor(out).copy_(npy.to_tensor(array))
        if (self.dtype == "float16" or array.itemsize == 8) and npy.non_finite(out):
            key = next(key for key, row in zip(keys, out, strict=False) if npy.non_finite(np.asarray(row)))
            raise WdsgenError(
                f"Sample {key!r}: {name} is not finite in {self.dtype}. Decode to a dtype with more range."
            )
        return out

    def _check_fields(self, present: Collection[str]) -> None:
        if absent := sorted(self._named - _ALWAYS - set(present)):
            found = ", ".join(sorted(set(present) - _ALWAYS - {"rows"}))
            cure = " For clips, pass frames=." if "video" in absent else ""
            raise WdsgenError(
                f"decode was asked for {', '.join(absent)}, and the samples have only {found}.{cure}"
            )

    def _check_pictures(self, ranks: Mapping[str, int], mirrored: Collection[str]) -> None:
        """`ranks` has the batch keys, each with the number of dimensions that it has as a stored tensor."""
        unmoved = [key for key in ranks if self._random_crop or (self._flip and key not in mirrored)]
        if any(key in ("latents", "teacher") for key in unmoved):
            raise WdsgenError(
                "A random crop or flip would put images and loss masks out of line with the stored latents. "
                "Leave them out, or leave the latents out of decode's fields. "
                "For flips, `wdsgen encode --flip` stores the mirrored latents too."
            )
        if spatial := sorted(key for key in unmoved if _looks_spatial(key, ranks[key])):
            self._warn_once(
                f"A random crop or flip does not move {', '.join(spatial)}, so what is aligned with the "
                "picture there is now out of line. Store it as a further image (`convert --images`, or a "
                "Writer's images=), or leave it out of decode's fields."
            )
        if self._random_start and "latents" in ranks:
            raise WdsgenError('Stored latents are of one clip, which cannot move. Leave out clip="random".')
        is_cached = "latents" in ranks or "teacher" in ranks
        has_pictures = "image" in ranks or "video" in ranks
        if self.options.size and not has_pictures and (is_cached or "loss_mask" not in ranks):
            self._warn_once(
                "decode(size=...) does nothing here, as it crops pictures and the batches have none. "
                + (
                    "For clips of videos, pass frames= too."
                    if VIDEO_KEYS & ranks.keys()
                    else "Cached latents keep the size that they were encoded at: "
                    "see `wdsgen encode --resolutions`."
                )
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)


def _looks_spatial(key: str, rank: int) -> bool:
    """Whether a field that no codec can crop is a picture, or a tensor with sides that are not tokens."""
    words = set(re.split(r"[_.]", key))
    is_text = key in ("mask", "null_mask") or not words.isdisjoint(("text", "pooled"))
    return (rank >= 2 and not is_text) or (
        "." in key and key.rpartition(".")[2] in (*SUFFIXES, "tif", "tiff")
    )


def _companions(key: str) -> set[str]:
    """The batch keys that come with one that is asked for."""
    if key == "text":
        return {*MASKS, *MASKS.values()}
    return {f"{key}_std"} if key.rpartition("_")[2] == "latents" else set()


def _batch_key(name: str) -> str:
    return name if name in ("text", "id") else parse_field_name(name)[0]


def _caption_members(samples: Sequence[Sample]) -> list[Sample]:
    """For each sample, all members of the fields that differ by caption. Empty if no field does."""
    keys = {name: parse_field_name(name)[0] for sample in samples for name in sample}
    varying = {split_tags(key)[0] for key in keys.values() if is_caption_variant(key)}
    names = [name for name, key in keys.items() if split_tags(key)[0] in varying]
    return [{name: sample[name] for name in names if name in sample} for sample in samples] if names else []


def _is_raw(sample: Any) -> bool:
    return isinstance(sample, Mapping) and "group" not in sample and sample.keys() != {"url"}


def _group(sample: Sample) -> int:
    if GROUP_ID in sample:
        return sample[GROUP_ID]
    if GROUP in sample:
        return decode_value(GROUP, sample[GROUP])
    # Other people's tars may use the same keys in every shard.
    return group_id(f"{str(sample.get('__url__')).rpartition('/')[2]} {sample.get('__key__')}")
