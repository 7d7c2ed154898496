"""Runs the VAE, the text model and the teacher of one `encode` on batches of samples."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from wdsgen.codecs import npy
from wdsgen.encoding.devices import FINISHED_WORK_IS_KEPT
from wdsgen.encoding.inputs import Input
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.pipeline_text import PipelineText
from wdsgen.encoding.teacher import Teacher
from wdsgen.encoding.text_encoder import TextEncoder
from wdsgen.encoding.text_model import TextModel
from wdsgen.encoding.vae import Vae
from wdsgen.format.null import make_null
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.sources.base import SetInfo
from wdsgen.write.records import latent_size

Arrays = dict[str, np.ndarray]


class Models:
    """Up to three models. Each is loaded when it is first run."""

    def __init__(self, options: EncodeOptions) -> None:
        self._options = options
        self._vae = Vae(options) if options.runs_vae else None
        self._text = _text_model(options) if options.runs_text else None
        self._teacher = None if options.teacher is None else Teacher(options, self._vae)
        self._all = [model for model in (self._vae, self._text, self._teacher) if model]
        self._largest_batch = options.batch_size
        self.stale = {key for model in self._all for key in model.replaces}
        """The batch keys that must not be carried over from the source."""
        if self._vae:
            self.stale.add("teacher")  # its tokens follow the old latents' grid

    def describe(self) -> dict[str, dict[str, Any]]:
        return {model.option: model.describe() for model in self._all}

    def values(self) -> int:
        """About how many numbers they add to a sample."""
        size = max(self._options.sizes, key=lambda size: size[0] * size[1], default=(1, 1))
        return (
            (self._vae.values(size) if self._vae else 0)
            + (self._text.values() if self._text else 0)
            + (self._teacher.values(size) if self._teacher else 0)
        )

    @torch.inference_mode()
    def amend(self, info: SetInfo) -> SetInfo:
        """A source's info, with the scaling and the null of these models."""
        if self._vae:
            scale, shift = self._vae.scaling()
            info = replace(info, latent_scale=scale, latent_shift=shift)
        if self._text:
            try:
                [null] = self._rows(self._text.null())
            except torch.cuda.OutOfMemoryError:
                raise _out_of_memory() from None
            kept = {key: value for key, value in info.null.items() if key not in self._text.replaces}
            info = replace(info, null=kept | make_null(null))
        return info

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Input]) -> list[Arrays]:
        """For each sample of one bucket, its arrays by batch key. Batches shrink until they fit the GPU."""
        rows: list[Arrays] = []
        while part := batch[len(rows) : len(rows) + self._largest_batch]:
            try:
                rows += self._rows(self._run(part))
            except torch.cuda.OutOfMemoryError:
                if len(part) == 1:
                    raise _out_of_memory() from None
                self._largest_batch = len(part) // 2
                warn(f"The GPU ran out of memory on a batch of {len(part)}. Going on with {len(part) // 2}.")
        return rows

    def _run(self, batch: Sequence[Input]) -> dict[str, torch.Tensor]:
        output: dict[str, torch.Tensor] = {}
        if images := [item.pixels for item in batch if item.pixels is not None]:
            shape = (len(images), *images[0].shape)
            pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
            np.stack(images, out=pixels.numpy())
            if self._vae:
                output |= self._vae(pixels)
            if self._teacher:
                grid = latent_size(output["latents"].shape[1:]) if self._vae else batch[0].grid
                output |= self._teacher(pixels, grid)
        # Last, so that the captions are tokenized while a GPU works on the images.
        if self._text:
            embeddings, cut = self._text([item.caption for item in batch])
            output |= embeddings
            for item, is_cut in zip(batch, cut, strict=True):
                item.carried["__notes__"] += ["captions cut"] * is_cut
        return output

    def _rows(self, output: dict[str, torch.Tensor]) -> list[Arrays]:
        # A copy even on the CPU: a callable may write its next batch to the same tensor.
        arrays = {key: npy.to_array(value.to("cpu", copy=True)) for key, value in output.items()}
        rows = [dict(zip(arrays, values, strict=True)) for values in zip(*arrays.values(), strict=True)]
        for row in rows if self._text and self._text.trims and "text" in arrays else ():
            row["text"], row["mask"] = row["text"][row["mask"]], row["mask"][row["mask"]]
        return rows


def _text_model(options: EncodeOptions) -> TextModel:
    return TextEncoder(options) if options.model is None else PipelineText(options, options.model)


def _out_of_memory() -> WdsgenError:
    return WdsgenError(
        "The GPU ran out of memory on a single sample. Free its memory, or choose a larger one. "
        f"{FINISHED_WORK_IS_KEPT} Or start again with a smaller --size, or with --model-dtype bfloat16."
    )
