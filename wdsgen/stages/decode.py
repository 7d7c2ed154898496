"""Raw samples to tensors."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs import npy
from wdsgen.codecs.crops import View
from wdsgen.codecs.fields import GROUP, ROWS, decode_value, parse_field_name
from wdsgen.read.collate import DecodeOptions, collate, only_sample, to_tensors
from wdsgen.read.dataset import Dataset
from wdsgen.runtime.arguments import Size, check_choice, check_int, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, wrong_order
from wdsgen.stages.batching import CROP, GROUP_ID, VALID, Sample, sample_error
from wdsgen.write.records import group_id

_ALWAYS = {"__key__", "valid", "group"}


class decode(BatchStage):
    """Turns a list of raw samples into one batch of tensors, and a lone sample into a decoded sample.

    Args:
        size: A side or (width, height). Images and loss masks are cropped to its proportions and
            resized. With aspect buckets, each bucket gives its own.
        dtype: For floating tensors. By default they keep the stored one.
        fields: The batch keys to decode. By default, all.
        text_length: Pad or cut text to this many tokens, rather than pad it to the batch's longest.
        crop: "center" or "random".
        flip: Mirror half of the images.
        exact: Give the very pixels of a full decode and Pillow's bicubic resize, more slowly.
        seed: For the crop and the flip.
    """

    def __init__(
        self,
        *,
        size: int | Size | None = None,
        dtype: Any = None,
        fields: Iterable[str] | None = None,
        text_length: int | None = None,
        crop: str = "center",
        flip: bool = False,
        exact: bool = False,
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
            keys | {"mask"} if keys and "text" in keys else keys,
            None if text_length is None else check_int("text_length", text_length),
            exact,
        )
        self._dtype = None if dtype is None else npy.float_name(dtype)
        self._random_crop = check_choice("crop", crop, ("center", "random")) == "random"
        self._flip = flip

    def _keys(self, dataset: Dataset) -> set[str]:
        """The batch keys that this set's fields give."""
        keys = {key for key, field in dataset.fields.items() if self.options.wants(field.name)}
        return keys | {"mask"} if "text" in keys else keys

    def _bind(self, datasets: Sequence[Dataset], keys: Collection[str]) -> None:
        for dataset in datasets:
            self._check_fields({*dataset.fields, *self._keys(dataset)})
        self._check_augmentation(keys)

    def apply_to_tensors(self, batch: Any, key: int, slots: np.ndarray | None = None) -> dict[str, Any]:
        is_lone = isinstance(batch, Mapping)
        samples = [batch] if is_lone else batch
        if not isinstance(samples, list | tuple) or not samples or not all(map(_is_raw, samples)):
            raise wrong_order("decode takes raw samples, or the lists that a batching stage makes of them")
        for sample in samples:
            if ROWS in sample:
                raise sample_error(
                    sample, "it stacks a prompt group. Put bucket_batch or group_by_prompt before decode"
                )
        context = Context(
            key, slots if slots is not None and len(slots) == len(samples) else np.arange(len(samples))
        )
        arrays = self._collate(samples, context)
        self._check_fields({*arrays, *(parse_field_name(name)[0] for name in samples[0] if name[:2] != "__")})
        self._check_augmentation(arrays)
        tensors = to_tensors(arrays)
        if not is_lone:
            return tensors
        del tensors["valid"]
        return only_sample(tensors)

    def _collate(self, samples: Sequence[Sample], context: Context) -> dict[str, Any]:
        decoding = self.options_for(samples[0].get(CROP))
        batch = collate(samples, decoding, self.views([context]), context.allocate)
        return self._finish(
            batch,
            [sample.get("__key__", "") for sample in samples],
            np.array([sample.get(VALID, True) for sample in samples]),
            np.array(list(map(_group, samples)), np.int64),
            context,
        )

    def options_for(self, crop: Size | None) -> DecodeOptions:
        if crop and self.options.size:
            raise WdsgenError("Aspect buckets give each batch its size. Leave size out of decode.")
        return replace(self.options, size=crop) if crop else self.options

    def views(self, contexts: Sequence[Context]) -> list[View] | None:
        if not (self._random_crop or self._flip):
            return None
        return [
            View(place if self._random_crop else None, self._flip and side < 0.5)
            for context in contexts
            for place, side in zip(
                *(self._draw(context, what).tolist() for what in ("crop", "flip")), strict=True
            )
        ]

    def _finish(
        self, batch: dict[str, Any], keys: list[str], valid: np.ndarray, group: np.ndarray, context: Context
    ) -> dict[str, Any]:
        for name, array in batch.items() if self._dtype else ():
            if isinstance(array, np.ndarray) and npy.is_floating(array.dtype):
                batch[name] = self._cast(name, array, keys, context)
        return {"__key__": keys, **batch, "valid": valid, "group": group}

    def _cast(self, name: str, array: np.ndarray, keys: list[str], context: Context) -> np.ndarray:
        dtype = npy.BFLOAT16 if self._dtype == "bfloat16" else np.dtype(self._dtype)
        if array.dtype == dtype:
            return array
        out = context.allocate(array.shape, dtype)
        npy.to_tensor(out).copy_(
            npy.to_tensor(array)
        )  # torch converts 16-bit floats ten times as fast as numpy
        if (self._dtype == "float16" or array.itemsize == 8) and npy.non_finite(out):
            key = next(key for key, row in zip(keys, out, strict=True) if npy.non_finite(np.asarray(row)))
            raise WdsgenError(
                f"Sample {key!r}: {name} is not finite in {self._dtype}. Decode to a dtype with more range."
            )
        return out

    def _check_fields(self, present: Collection[str]) -> None:
        if absent := sorted(self._named - _ALWAYS - set(present)):
            found = ", ".join(sorted(set(present) - _ALWAYS - {"rows"}))
            raise WdsgenError(f"decode was asked for {', '.join(absent)}, and the samples have only {found}.")

    def _check_augmentation(self, keys: Collection[str]) -> None:
        if (self._random_crop or self._flip) and ("latents" in keys or "teacher" in keys):
            raise WdsgenError(
                "A random crop or flip would put images and loss masks out of line with the stored latents. "
                "Leave them out, or leave the latents out of decode's fields."
            )


def _batch_key(name: str) -> str:
    return name if name in ("text", "id") else parse_field_name(name)[0]


def _is_raw(sample: Any) -> bool:
    return isinstance(sample, Mapping) and "group" not in sample and sample.keys() != {"url"}


def _group(sample: Sample) -> int:
    if GROUP_ID in sample:
        return sample[GROUP_ID]
    if GROUP in sample:
        return decode_value(GROUP, sample[GROUP])
    # Other people's tars may use the same keys in every shard.
    return group_id(f"{str(sample.get('__url__')).rpartition('/')[2]} {sample.get('__key__')}")
