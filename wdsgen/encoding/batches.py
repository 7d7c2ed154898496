"""Runs the VAE, the text model and the teacher of one `encode` on batches of samples."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from wdsgen.codecs.tensor import int8
from wdsgen.codecs.tensor.codec import MASKS, latent_size
from wdsgen.codecs.variants import caption_tag, split_tags
from wdsgen.conversion.bases import Bases
from wdsgen.conversion.model_source import IN_TILES
from wdsgen.encoding.models.base import Model
from wdsgen.encoding.models.fitting import Fitter
from wdsgen.encoding.models.outputs import Arrays, Outputs
from wdsgen.encoding.models.teacher import Teacher
from wdsgen.encoding.models.text.base import TextModel
from wdsgen.encoding.models.text.embedder import Embedder
from wdsgen.encoding.models.vae.audio import AudioVae
from wdsgen.encoding.models.vae.encoder import Vae
from wdsgen.encoding.options import OWN_VAE, EncodeOptions
from wdsgen.encoding.prepare.fields import Input
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, make_null
from wdsgen.sources.base import SetInfo


class _Further(NamedTuple):
    item: Input
    row: Arrays
    key: str
    tags: str
    pixels: np.ndarray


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
        self._audio = self._vae.audio if self._vae else None
        self._embedder = Embedder(options) if options.runs_text else None
        self._text = self._embedder.model if self._embedder else None
        self._teacher = None if options.teacher is None else Teacher(options, self._vae)
        self._all: list[Model] = [model for model in (self._vae, self._text, self._teacher) if model]
        self._fitters = {
            model.option: Fitter(model, options.samples_at_once)
            for model in (self._vae, self._audio, self._teacher)
            if model
        }
        self.stale = {key for model in self._all for key in model.replaces}
        for model in self._all:
            self.stale.update((earlier or {}).get(model.option, {}).get("fields", ()))
        if self._audio:
            self.stale.update(self._audio.replaces)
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
        self._outputs = {model.option: Outputs() for model in self._all}
        if self._embedder:
            self._outputs[TextModel.option] = self._embedder.outputs
        self._images: set[str] | None = None
        """The names of the further images that have latents, once a sample or an earlier run has told."""
        self._has_tiled = False
        """Whether an earlier run of the same VAE worked in tiles."""
        self._known: dict[str, SetInfo] = {}
        """By role, the scaling or the null that a model gave in an earlier run."""

    @property
    def dtype_name(self) -> str:
        """The dtype of the model whose output takes the most room."""
        return str(self._all[-1].dtype).removeprefix("torch.")

    @property
    def multiple(self) -> int:
        """What the sides of the VAE's input must divide by."""
        return self._vae.multiple if self._vae else 1

    @property
    def sound_rate(self) -> int | None:
        """The samples a second of the audio VAE's input. None if no sound is encoded."""
        return self._audio.rate if self._audio else None

    def values(self, captions: float, further_images: float = 0) -> int:
        """About how many numbers they add to a sample that has so many captions and further images."""
        for_pictures = 0
        for sizes in self._options.sizes_by_tag.values():
            size = max(sizes, key=lambda size: size[0] * size[1])
            for_pictures += sum(model.values(size) for model in (self._vae, self._teacher) if model)
            for_pictures += round(self._vae.further_values(size) * further_images) if self._vae else 0
        for_text = round(self._text.values() * captions) if self._text else 0
        for_sound = self._audio.values(max(self._options.frames)) if self._audio else 0
        return for_pictures * (1 + self._options.flip) + for_text + for_sound

    @property
    def text(self) -> TextModel | None:
        return self._text

    def picture_values(self, item: Input) -> Iterator[tuple[Model, int, int]]:
        """For each run of a model on a sample's pictures or sound, the numbers and arrays that it gives."""
        for pixels in item.pixels.values():
            size = pixels.shape[-1], pixels.shape[-2]
            if self._vae:
                yield self._vae, self._vae.values(size, item.frames), self._vae.arrays
            if self._teacher:
                yield self._teacher, self._teacher.values(size), 1
        if self._vae:
            for pixels in item.further.values():
                frames = pixels.shape[1] if pixels.ndim == 4 else 1
                yield self._vae, self._vae.latent_values((pixels.shape[-1], pixels.shape[-2]), frames), 2
        if self._audio:
            yield self._audio, self._audio.values(item.frames), len(self._audio.replaces)

    def with_hollow_text(self) -> "Models":
        """A copy whose text model reads no weights, and gives this machine's shapes and dtypes on the CPU."""
        assert self._text
        options, models = copy(self._options), copy(self)
        options.model_dtype = str(self._text.dtype).removeprefix("torch.")
        models._embedder = Embedder(options, "cpu")
        models._embedder.model.is_hollow = True
        return models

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
            self._outputs[role].keys.update(set(fields) - _latents_keys(images, Vae.replaces))
            if role == Vae.option:
                self._images, self._has_tiled = set(images), bool(earlier.get("tiled"))
            self._known[role] = SetInfo(None, null, manifest.latent_scale, manifest.latent_shift)
            for key in fields:
                if "float" in (dtypes.get(key) or ""):
                    self._outputs[role].dtypes[key] = getattr(torch, str(dtypes[key]))

    @torch.inference_mode()
    def amend(self, info: SetInfo) -> SetInfo:
        """A source's info, with these models, their scaling and their null."""
        if self._vae:
            known = self._known.get(self._vae.option)
            scale, shift = (known.latent_scale, known.latent_shift) if known else self._vae.scaling()
            info = replace(info, latent_scale=scale, latent_shift=shift)
        if self._embedder:
            text = self._embedder.model
            if self._options.shows_pictures:  # each sample has a separate null
                self._known[text.option] = SetInfo()
            elif text.option not in self._known:
                self._known[text.option] = SetInfo(null=make_null(self._embedder.null()))
            kept = {key: value for key, value in info.null.items() if key not in self.stale}
            info = replace(info, null=kept | self._known[text.option].null)
        models = {role: about for role, about in info.models.items() if not (role == "teacher" and self._vae)}
        for role, about in self.described.items():
            models[role] = about | self._recorded.get(role, {}) | {"fields": sorted(self._outputs[role].keys)}
        if self._vae and self._vae.stride:
            models[Vae.option]["stride"] = self._vae.stride
        if self._has_tiled:
            models[Vae.option]["tiled"] = True
        if self._vae and self._images:
            fields = self._outputs[Vae.option].keys
            fields = fields | _latents_keys(self._images, fields & set(Vae.replaces))
            models[Vae.option] |= {"fields": sorted(fields), "images": sorted(self._images)}
        is_own = self._options.model is not None and self._options.vae is not None
        return replace(info, models=models, provenance=info.provenance | ({OWN_VAE: True} if is_own else {}))

    @torch.inference_mode()
    def encode_pictures(self, batch: Sequence[Input]) -> list[Arrays]:
        """For each sample of one bucket, the new arrays of its pictures, by batch key with its tags."""
        rows: list[Arrays] = [{} for _ in batch]
        # Each model does all its work on the batch at once, since they may have to take turns on the GPU.
        if self._vae and Vae.option not in batch[0].reused:
            self._encode_targets(self._vae, batch, rows)
        if self._vae:
            self._images = batch[0].image_names
            self._encode_further(self._vae, batch, rows)
        if self._audio and Vae.option not in batch[0].reused:
            self._encode_sound(self._audio, batch, rows)
        if self._teacher and Teacher.option not in batch[0].reused:
            self._add_features(self._teacher, batch, rows)
        return rows

    def add_text(self, batch: Sequence[Input], rows: list[Arrays], remembers: bool) -> None:
        """Add the text of samples of any buckets to their rows."""
        if self._embedder and self._options.shows_pictures:
            for item, row in zip(batch, rows, strict=True):
                row.update(_embed_with_pictures(self._embedder, item))
        elif self._embedder:
            _embed(self._embedder, batch, rows, remembers)
        if self._options.text_dtype:
            for row in rows:
                row |= {key: int8.packed(row[key]) for key in row if split_tags(key)[0] in MASKS}

    def _encode_targets(self, vae: Vae, batch: Sequence[Input], rows: list[Arrays]) -> None:
        def run(items: Sequence[Input], tags: str) -> list[Arrays]:
            with _noting_tiles(vae, items):
                return self._outputs[vae.option].rows(vae(_stacked([item.pixels[tags] for item in items])))

        for tags in batch[0].pixels:
            outputs = self._fitters[vae.option].in_batches(batch, partial(run, tags=tags), batch[0].frames)
            _add(rows, outputs, tags)

    def _add_features(self, teacher: Teacher, batch: Sequence[Input], rows: list[Arrays]) -> None:
        def run(items: Sequence[Input], tags: str) -> list[Arrays]:
            latents = rows[0].get(f"latents{tags}")
            grid = batch[0].grids.get(tags) if latents is None else latent_size(latents.shape)
            pixels = _stacked([item.pixels[tags] for item in items])
            return self._outputs[teacher.option].rows(teacher(pixels, grid))

        for tags in batch[0].pixels:
            fitter = self._fitters[teacher.option]
            _add(rows, fitter.in_batches(batch, partial(run, tags=tags), batch[0].frames), tags)

    def _encode_sound(self, audio: AudioVae, batch: Sequence[Input], rows: list[Arrays]) -> None:
        """Add the audio latents to the rows. They serve every resolution and flip."""
        frames, outputs = batch[0].frames, self._outputs[Vae.option]

        def run(items: Sequence[Input]) -> list[Arrays]:
            return outputs.rows(audio([item.sound for item in items], frames))

        _add(rows, self._fitters[audio.option].in_batches(batch, run, frames), "")

    def _encode_further(self, vae: Vae, batch: Sequence[Input], rows: list[Arrays]) -> None:
        """Add the latents of further images to the rows. Those of one shape run together."""
        by_shape: dict[tuple[int, ...], list[_Further]] = {}
        for item, row in zip(batch, rows, strict=True):
            for (key, tags), pixels in item.further.items():
                by_shape.setdefault(pixels.shape, []).append(_Further(item, row, key, tags, pixels))

        def run(images: Sequence[_Further]) -> list[Arrays]:
            with _noting_tiles(vae, [image.item for image in images]):
                pixels = _stacked([image.pixels for image in images])
                return self._outputs[vae.option].rows(vae.further_latents(pixels))

        for shape, waiting in by_shape.items():
            weight = max(round(math.prod(shape[1:]) / math.prod(batch[0].pixels[""].shape[-2:])), 1)
            outputs = self._fitters[vae.option].in_batches(waiting, run, weight)
            for (_, row, key, tags, _), arrays in zip(waiting, outputs, strict=True):
                row.update((f"{key}_{name}{tags}", array) for name, array in arrays.items())


def _add(rows: list[Arrays], outputs: list[Arrays], tags: str) -> None:
    for row, arrays in zip(rows, outputs, strict=True):
        row.update((key + tags, array) for key, array in arrays.items())


@contextmanager
def _noting_tiles(vae: Vae, items: Sequence[Input]) -> Iterator[None]:
    vae.tiles.were_used = False
    yield
    for item in items:
        if vae.tiles.were_used and IN_TILES not in item.carried.notes:
            item.carried.notes.append(IN_TILES)


def _embed(embedder: Embedder, batch: Sequence[Input], rows: list[Arrays], remembers: bool) -> None:
    """Add the text of each of the samples' captions to the rows."""
    waiting = [pair for pair in zip(batch, rows, strict=True) if TextModel.option not in pair[0].reused]
    texts = [text for item, _ in waiting for text in item.captions if text not in item.embedded]
    embeddings = embedder(texts, remembers)
    for item, row in waiting:
        for number, caption in enumerate(item.captions):
            arrays, is_cut = embeddings.get(caption) or (item.embedded[caption], False)
            row.update((key + caption_tag(number), array) for key, array in arrays.items())
            if is_cut:
                item.carried.notes.append("captions cut")


def _embed_with_pictures(embedder: Embedder, item: Input) -> Arrays:
    """The text of each of a sample's captions, and its null, for each side of its pictures."""
    row: Arrays = {}
    for side, pictures in item.shown.items():
        found = {text: embedder.with_pictures(text, pictures) for text in dict.fromkeys([*item.captions, ""])}
        for number, caption in enumerate(item.captions):
            row.update((key + side + caption_tag(number), one) for key, one in found[caption].items())
        row["null_text" + side] = found[""]["text"]
        embedder.outputs.keys.add("null_text")
    return row


def _stacked(pictures: Sequence[np.ndarray]) -> torch.Tensor:
    shape = (len(pictures), *pictures[0].shape)
    pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    np.stack(pictures, out=pixels.numpy())
    return pixels


def _latents_keys(images: Iterable[str], keys: Collection[str]) -> set[str]:
    return {f"{name}_{key}" for name in images for key in keys}
