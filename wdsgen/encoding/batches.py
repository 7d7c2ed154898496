"""Runs the VAE, the text model and the teacher of one `encode` on batches of samples."""

import json
import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import latent_size
from wdsgen.codecs.variants import caption_tag, split_tags
from wdsgen.conversion.bases import Bases
from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.base import Model
from wdsgen.encoding.models.devices import FINISHED_WORK_IS_KEPT
from wdsgen.encoding.models.pipeline import AbsentPipeline
from wdsgen.encoding.models.teacher import Teacher
from wdsgen.encoding.models.text.absent_text import AbsentText
from wdsgen.encoding.models.text.base import TextModel
from wdsgen.encoding.models.text.lone_encoder import TextEncoder
from wdsgen.encoding.models.text.pipeline_encoders import PipelineText
from wdsgen.encoding.models.text.with_pictures import EditText
from wdsgen.encoding.models.vae.encoder import Vae
from wdsgen.encoding.options import OWN_VAE, EncodeOptions
from wdsgen.encoding.prepare.fields import Input
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, make_null
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.sources.base import SetInfo

T = TypeVar("T")
R = TypeVar("R")
Arrays = dict[str, np.ndarray]

_REMEMBERED_BYTES = 256 << 20
"""How much of the latest captions' embeddings a worker keeps, so that it encodes equal captions once."""


class Models:
    """The VAE, text model and teacher of an `encode`. Each is loaded when it is first run.

    Attributes:
        described: By role, each model's name, revision and options.
        identities: By role, a hash of each model's weights, config and code.
        stale: The batch keys that must not be carried over from the source.

    Args:
        earlier: The models that made the source, if it is an encoded set.
    """

    def __init__(self, options: EncodeOptions, earlier: Mapping[str, Any] | None = None) -> None:
        self._options = options
        self._vae = Vae(options) if options.runs_vae else None
        self._text = _text_model(options) if options.runs_text else None
        self._teacher = None if options.teacher is None else Teacher(options, self._vae)
        self._all: list[Model] = [model for model in (self._vae, self._text, self._teacher) if model]
        self._largest_batch = options.samples_at_once
        self.stale = {key for model in self._all for key in model.replaces}
        for model in self._all:
            self.stale.update((earlier or {}).get(model.option, {}).get("fields", ()))
        if self._vae:
            self.stale.add("teacher")  # its tokens follow the old latents' grid
        # As they come back from a manifest, to which an update compares them.
        self.described = json.loads(
            json.dumps({model.option: model.describe() for model in self._all}, default=str)
        )
        self.identities = {model.option: model.identity() for model in self._all}
        self._recorded: dict[str, dict[str, Any]] = {}
        """By role, the identity and the basis for the manifest."""
        self._kept: set[str] = set()
        """The roles in which the destination was made by the same model, with the same options."""
        self._dtypes: dict[str, torch.dtype] = {}
        """By batch key, the floating dtype in which the set that is being updated has a model's output."""
        self._fields: dict[str, set[str]] = {model.option: set() for model in self._all}
        """By role, the batch keys that each model has given."""
        self._images: set[str] | None = None
        """The names of the further images that have latents, once a sample or an earlier run has told."""
        self._known: dict[str, SetInfo] = {}
        """By role, the scaling or the null that a model gave in an earlier run."""
        self._embeddings: OrderedDict[str, tuple[Arrays, bool]] = OrderedDict()
        self._remembered = 0

    @property
    def dtype_name(self) -> str:
        """The dtype of the model whose output takes the most room."""
        return str(self._all[-1].dtype).removeprefix("torch.")

    @property
    def multiple(self) -> int:
        """What the sides of the VAE's input must divide by."""
        return self._vae.multiple if self._vae else 1

    def values(self, captions: float, further_images: float = 0) -> int:
        """About how many numbers they add to a sample that has so many captions and further images."""
        for_pictures = 0
        for sizes in self._options.sizes_by_tag.values():
            size = max(sizes, key=lambda size: size[0] * size[1])
            for_pictures += sum(model.values(size) for model in (self._vae, self._teacher) if model)
            for_pictures += round(self._vae.further_values(size) * further_images) if self._vae else 0
        for_text = round(self._text.values() * captions) if self._text else 0
        return for_pictures * (1 + self._options.flip) + for_text

    def use_bases(self, bases: Bases) -> None:
        self._recorded, self._kept = bases.models, bases.kept

    def remember(self, manifest: Manifest, null: Null) -> None:
        """Take from an earlier version of the set what the unchanged models gave, and in which dtypes."""
        stored = [field for split in manifest.splits.values() for field in split.fields]
        dtypes = {split_tags(field.key)[0]: field.dtype for field in stored}
        for role in self._kept:
            earlier = manifest.models.get(role, {})
            fields, images = earlier.get("fields"), earlier.get("images", [])
            if not fields:
                continue
            self._fields[role].update(set(fields) - _latents_keys(images, Vae.replaces))
            if role == Vae.option:
                self._images = set(images)
            self._known[role] = SetInfo(None, null, manifest.latent_scale, manifest.latent_shift)
            for key in fields:
                if "float" in (dtypes.get(key) or ""):
                    self._dtypes[key] = getattr(torch, str(dtypes[key]))

    @torch.inference_mode()
    def amend(self, info: SetInfo) -> SetInfo:
        """A source's info, with these models, their scaling and their null."""
        if self._vae:
            known = self._known.get(self._vae.option)
            scale, shift = (known.latent_scale, known.latent_shift) if known else self._vae.scaling()
            info = replace(info, latent_scale=scale, latent_shift=shift)
        if text := self._text:
            if self._options.shows_pictures:  # each sample has a separate null
                self._known[text.option] = SetInfo()
            elif text.option not in self._known:
                [null] = self._in_batches([""], lambda _: self._text_rows(text.null()))
                self._known[text.option] = SetInfo(null=make_null(null))
            kept = {key: value for key, value in info.null.items() if key not in self.stale}
            info = replace(info, null=kept | self._known[text.option].null)
        models = {role: about for role, about in info.models.items() if not (role == "teacher" and self._vae)}
        for role, about in self.described.items():
            models[role] = about | self._recorded.get(role, {}) | {"fields": sorted(self._fields[role])}
        if self._vae and self._vae.stride:
            models[Vae.option]["stride"] = self._vae.stride
        if self._vae and self._images:
            fields = self._fields[Vae.option]
            fields = fields | _latents_keys(self._images, fields & set(Vae.replaces))
            models[Vae.option] |= {"fields": sorted(fields), "images": sorted(self._images)}
        is_own = self._options.model is not None and self._options.vae is not None
        return replace(info, models=models, provenance=info.provenance | ({OWN_VAE: True} if is_own else {}))

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Input], remembers: bool) -> list[Arrays]:
        """For each sample of one bucket, its new arrays by batch key, with the tags of their variants."""
        rows: list[Arrays] = [{} for _ in batch]
        for tags in batch[0].pixels:
            outputs = self._in_batches(batch, partial(self._run_on_pixels, tags=tags), batch[0].frames)
            for row, arrays in zip(rows, outputs, strict=True):
                row.update((key + tags, array) for key, array in arrays.items())
        if self._vae:
            self._images = batch[0].image_names
            self._encode_further(self._vae, batch, rows)
        if isinstance(self._text, EditText):
            for item, row in zip(batch, rows, strict=True):
                row.update(self._embed_with_pictures(self._text, item))
        elif self._text:
            waiting = [
                pair for pair in zip(batch, rows, strict=True) if self._text.option not in pair[0].reused
            ]
            texts = [text for item, _ in waiting for text in item.captions if text not in item.embedded]
            embeddings = self._embed(self._text, texts, remembers)
            for item, row in waiting:
                for number, caption in enumerate(item.captions):
                    arrays, is_cut = embeddings.get(caption) or (item.embedded[caption], False)
                    row.update((key + caption_tag(number), array) for key, array in arrays.items())
                    if is_cut:
                        item.carried.notes.append("captions cut")
        return rows

    def _run_on_pixels(self, batch: Sequence[Input], tags: str) -> list[Arrays]:
        first = batch[0]
        output: dict[str, torch.Tensor] = {}
        pixels = _stacked([item.pixels[tags] for item in batch])
        if self._vae and self._vae.option not in first.reused:
            output |= self._noted(self._vae, self._vae(pixels))
        if self._teacher and self._teacher.option not in first.reused:
            grid = latent_size(output["latents"].shape[1:]) if output else first.grids.get(tags)
            output |= self._noted(self._teacher, self._teacher(pixels, grid))
        return _rows(output)

    def _encode_further(self, vae: Vae, batch: Sequence[Input], rows: list[Arrays]) -> None:
        """Add the latents of further images to the rows. Those of one shape run together."""
        by_shape: dict[tuple[int, ...], list[tuple[Arrays, str, str, np.ndarray]]] = {}
        for item, row in zip(batch, rows, strict=True):
            for (key, tags), pixels in item.further.items():
                by_shape.setdefault(pixels.shape, []).append((row, key, tags, pixels))

        def run(pictures: Sequence[np.ndarray]) -> list[Arrays]:
            return _rows(self._in_stored_dtypes(vae.further_latents(_stacked(pictures))))

        for shape, waiting in by_shape.items():
            weight = max(round(math.prod(shape[1:]) / math.prod(batch[0].pixels[""].shape[-2:])), 1)
            outputs = self._in_batches([pixels for *_, pixels in waiting], run, weight)
            for (row, key, tags, _), arrays in zip(waiting, outputs, strict=True):
                row.update((f"{key}_{name}{tags}", array) for name, array in arrays.items())

    def _embed_with_pictures(self, model: EditText, item: Input) -> Arrays:
        """The text of each of a sample's captions, and its null, for each side of its pictures."""
        row: Arrays = {}

        def run(captions: Sequence[str], side: str) -> list[Arrays]:
            return self._text_rows(self._noted(model, model.embed(captions[0], item.shown[side])))

        for side in item.shown:
            texts = dict.fromkeys([*item.captions, ""])
            found = {text: self._in_batches([text], partial(run, side=side))[0] for text in texts}
            for number, caption in enumerate(item.captions):
                row.update((key + side + caption_tag(number), one) for key, one in found[caption].items())
            row["null_text" + side] = found[""]["text"]
            self._fields[model.option].add("null_text")
        return row

    def _embed(
        self, model: TextModel, captions: list[str], remembers: bool
    ) -> dict[str, tuple[Arrays, bool]]:
        """For each distinct caption: its arrays, and whether it was cut."""
        found = {text: self._embeddings[text] for text in captions if text in self._embeddings}
        new = [text for text in dict.fromkeys(captions) if text not in found]

        def run(texts: Sequence[str]) -> list[tuple[Arrays, bool]]:
            embeddings, cut = model(list(texts))
            return list(zip(self._text_rows(self._noted(model, embeddings)), cut, strict=True))

        found.update(zip(new, self._in_batches(new, run), strict=True))
        if remembers:
            self._remember_embeddings(found)
        return found

    def _remember_embeddings(self, found: Mapping[str, tuple[Arrays, bool]]) -> None:
        for text, (arrays, is_cut) in found.items():
            if text not in self._embeddings:  # copied, or a row would keep its whole batch alive
                self._embeddings[text] = ({key: array.copy() for key, array in arrays.items()}, is_cut)
                self._remembered += _size(arrays)
            self._embeddings.move_to_end(text)
        while self._remembered > _REMEMBERED_BYTES:
            self._remembered -= _size(self._embeddings.popitem(last=False)[1][0])

    def _in_batches(
        self, items: Sequence[T], run: Callable[[Sequence[T]], list[R]], weight: int = 1
    ) -> list[R]:
        """Batches shrink until they fit the GPU. Each item counts as `weight` pictures."""
        results: list[R] = []
        while part := items[len(results) : len(results) + max(self._largest_batch // weight, 1)]:
            try:
                results += run(part)
            except torch.cuda.OutOfMemoryError:
                if len(part) == 1:
                    raise _out_of_memory() from None
                self._largest_batch = len(part) // 2 * weight
                warn(f"The GPU ran out of memory on a batch of {len(part)}. Going on with {len(part) // 2}.")
        return results

    def _noted(self, model: Model, output: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self._fields[model.option].update(output)
        return self._in_stored_dtypes(output)

    def _in_stored_dtypes(self, output: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The set may have been made on a machine where the model ran in another precision."""
        return {key: value.to(self._dtypes.get(key, value.dtype)) for key, value in output.items()}

    def _text_rows(self, output: dict[str, torch.Tensor]) -> list[Arrays]:
        rows = _rows(output)
        if self._text and self._text.trims:
            for row in rows:
                row["text"], row["mask"] = row["text"][row["mask"]], row["mask"][row["mask"]]
        return rows


def _stacked(pictures: Sequence[np.ndarray]) -> torch.Tensor:
    shape = (len(pictures), *pictures[0].shape)
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    np.stack(pictures, out=pixels.numpy())
    return pixels


def _latents_keys(images: Iterable[str], keys: Collection[str]) -> set[str]:
    return {f"{name}_{key}" for name in images for key in keys}


def _rows(output: dict[str, torch.Tensor]) -> list[Arrays]:
    # A copy even on the CPU: a callable may write its next batch to the same tensor.
    arrays = {key: npy.to_array(value.to("cpu", copy=True)) for key, value in output.items()}
    count = max(map(len, arrays.values()), default=0)
    return [{key: array[row, ...] for key, array in arrays.items()} for row in range(count)]


def _size(arrays: Arrays) -> int:
    return sum(array.nbytes + 256 for array in arrays.values())


def _text_model(options: EncodeOptions) -> TextModel:
    if isinstance(options.text_encoder, Absent):
        return AbsentText(options, options.text_encoder)
    if isinstance(options.model, AbsentPipeline):
        return AbsentText(options, options.model.part(TextModel.option))
    if options.model is None:
        return TextEncoder(options)
    return (EditText if options.shows_pictures else PipelineText)(options, options.model)


def _out_of_memory() -> WdsgenError:
    return WdsgenError(
        "The GPU ran out of memory on a single sample. Free its memory, or choose a larger one. "
        f"{FINISHED_WORK_IS_KEPT} Or start again with a smaller --size or --frames, "
        "or with --model-dtype bfloat16."
    )
