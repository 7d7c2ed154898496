"""Captions to embeddings, through a diffusers pipeline's `encode_prompt`."""

import inspect
import json
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from xxhash import xxh3_64_hexdigest

from wdsgen.encoding.models.base import identify
from wdsgen.encoding.models.contents import model_contents, tokenizer_contents
from wdsgen.encoding.models.pipeline import Pipeline
from wdsgen.encoding.models.pretrained import Pretrained, config_of, library, quiet
from wdsgen.encoding.models.text.base import Embeddings, TextModel, exceeds, hidden_size
from wdsgen.encoding.models.text.unpadded import unpadded
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.errors import WdsgenError

_LENGTH = "max_sequence_length"
_CLIP_LENGTH = 77
_USUAL_TOKENS = 64
_WIDTHS = ("joint_attention_dim", "text_hidden_dim", "llm_features_dim")


class PipelineText(TextModel):
    """All the text encoders of a pipeline, as one model."""

    def __init__(self, options: EncodeOptions, pipeline: Pipeline) -> None:
        self._pipeline, self._family = pipeline, pipeline.family
        self._parts = {name: pipeline.part(name) for name in self._family.encoders + self._family.tokenizers}
        super().__init__(options, self._parts[self._family.encoders[-1]], self._family.text_dtype)
        self.trims = self._family.ignores_padding
        self.takes_one_caption = self._family.takes_one_caption
        self._settings = self._inference_settings()
        for name in self._family.index_settings:
            if value := pipeline.index.get(name):
                self._settings[name] = value
        if options.text_length:
            if _LENGTH not in self._settings:
                raise WdsgenError(f"The text of {self._family.name} has one length. Leave out --text-length.")
            self._settings[_LENGTH] = options.text_length
        self._require_cleaners()

    def values(self) -> int:
        widths = [hidden_size(config_of(self._parts[name])) for name in self._family.encoders]
        denoiser = self._pipeline.denoiser
        # Newer families take several of the encoder's layers side by side.
        taken = max(denoiser.get(name) or 0 for name in _WIDTHS) * denoiser.get("num_text_layers", 1)
        if _LENGTH not in self._settings:
            return _CLIP_LENGTH * max(sum(widths), taken)
        length = min(self._settings[_LENGTH], _USUAL_TOKENS) if self.trims else self._settings[_LENGTH]
        return length * max(widths[-1] * len(self._settings.get("text_encoder_out_layers", [-1])), taken)

    def describe(self) -> dict[str, Any]:
        parts = {name: identify(part) for name, part in self._parts.items()}
        zeros = {key: value for key, value in self._pipeline.index.items() if key.startswith("force_zeros")}
        about: dict[str, Any] = {"name": self._pipeline.name, "family": self._family.name, "parts": parts}
        settings = json.loads(json.dumps(self._settings | zeros))  # tuples become lists, as in a manifest
        revisions = [part.get("revision") for part in parts.values()]
        about["revision"] = (
            xxh3_64_hexdigest(ascii([revisions, settings]).encode()) if all(revisions) else None
        )
        if self.padded_length:
            about["text_length"] = self.padded_length
        if self._family.repeats_padding:
            about["repeats_padding"] = True
        return about | {"settings": settings} | self._options_used()

    @property
    def padded_length(self) -> int | None:
        return self._settings[_LENGTH] if self._family.pads_to_length else None

    def _contents(self) -> list[Any]:
        encoders = [model_contents(self._parts[name]) for name in self._family.encoders]
        tokenizers = [tokenizer_contents(self._parts[name]) for name in self._family.tokenizers]
        return [self._family.name, self._settings, *encoders, *tokenizers]

    def __call__(self, captions: list[str]) -> tuple[Embeddings, list[bool]]:
        with self._without_padding():
            batch = self._embeddings(self._encode_prompt(captions, with_null=False))
        if self._only_mask_tells_cut:
            return batch, (batch["mask"].sum(dim=1) >= self._settings[_LENGTH]).tolist()
        return batch, list(map(self.cuts, captions))

    def cuts(self, caption: str) -> bool:
        if self._only_mask_tells_cut:
            return super().cuts(caption)
        if is_cut := self._family.is_cut:
            with quiet():
                return is_cut(self.loaded, caption, self._settings.get(_LENGTH, 0))
        if self.trims:  # and has no limit
            return False
        tokenizer = getattr(self.loaded, self._family.tokenizers[-1])
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # it may have a processor around it
        return exceeds(tokenizer, caption, self._settings.get(_LENGTH, tokenizer.model_max_length))

    @property
    def _only_mask_tells_cut(self) -> bool:
        """The pipeline wraps captions in a template, so a caption counts as cut if no position is free."""
        return self.trims and _LENGTH in self._settings and not self._family.is_cut

    def null(self) -> Embeddings:
        """What the pipeline gives the unconditional branch of CFG.

        That is not always the empty prompt's embedding: SDXL gives zeros, and Sana and Lumina 2 leave out
        the instruction that they put before a prompt.
        """
        with self._without_padding():
            output = self._encode_prompt([""], with_null=True)
        nulls = {key.removeprefix("null_"): value for key, value in output.items() if key.startswith("null_")}
        return self._embeddings(nulls or output)

    def _without_padding(self) -> AbstractContextManager[None]:
        """Padding that is not stored need not be computed."""
        return unpadded(getattr(self.loaded, self._family.encoders[-1])) if self.trims else nullcontext()

    def _encode_prompt(self, captions: list[str], with_null: bool, **further: Any) -> dict[str, Any]:
        pipeline = self.loaded
        arguments = (
            self._settings
            | further
            | {
                "prompt": list(captions),  # Z-Image overwrites the list
                "prompt_2": None,
                "prompt_3": None,
                "device": pipeline._execution_device,
                "num_images_per_prompt": 1,
                "do_classifier_free_guidance": with_null,
            }
        )
        if self._family.text_arguments:
            with quiet():
                arguments |= self._family.text_arguments(pipeline, captions, self._settings[_LENGTH])
        accepted = inspect.signature(pipeline.encode_prompt).parameters
        with quiet():  # it would log the lost words of every long caption
            output = pipeline.encode_prompt(**{key: arguments[key] for key in arguments if key in accepted})
        output = output if isinstance(output, tuple) else (output,)
        return dict(zip(self._family.outputs, output, strict=False))

    def _embeddings(self, output: dict[str, Any]) -> Embeddings:
        if self._family.finish_text:
            output = self._family.finish_text(self.loaded, output)
        text, mask = output["text"], output.get("mask")
        if isinstance(text, list):  # Z-Image gives a tensor for each caption
            mask = pad_sequence([torch.ones(len(tokens)) for tokens in text], batch_first=True)
            text = pad_sequence(text, batch_first=True)
        elif self._family.zeroes_padding:
            mask = (text != 0).any(dim=2)
        stored = {key: value for key, value in output.items() if not key.startswith("null_")}
        return self._checked(stored | {"text": text, "mask": mask}, len(text))

    @cached_property
    def loaded(self) -> Any:
        self._require_cleaners()
        pipeline = self._pipeline.text_side or self._assemble()
        for name in self._family.encoders:
            self.weights.borrow(getattr(pipeline, name).eval())
        return pipeline

    def _assemble(self) -> Any:
        """A pipeline that has None for every part but the text encoders and tokenizers."""
        arguments = self._loaded_parts()
        for name, parameter in inspect.signature(self._pipeline.kind).parameters.items():
            listed = self._pipeline.index.get(name)
            is_part = isinstance(listed, list | tuple) and bool(listed) and isinstance(listed[0], str | None)
            if is_part or parameter.default is parameter.empty:
                arguments.setdefault(name, None)
            elif name in self._pipeline.index:
                arguments[name] = listed
        with quiet():
            return self._pipeline.kind(**arguments)

    def _loaded_parts(self) -> dict[str, Any]:
        # Tokenizers first, so that a faulty tokenizer shows before gigabytes of weights are fetched.
        return {name: self._load_part(name) for name in self._family.tokenizers + self._family.encoders}

    def _load_part(self, name: str) -> Any:
        files = self._parts[name]
        if not isinstance(files, Pretrained):
            return files
        kind = self._pipeline.class_of(name)
        if name in self._family.tokenizers:
            return files.load_tokenizer(kind)
        return self.weights.add(self._readable(files).load_weights(kind, dtype=self.dtype), files)

    def _require_cleaners(self) -> None:
        # Without these packages the pipeline cleans less, so machines would embed a caption differently.
        packages = ("ftfy", "bs4") if self._settings.get("clean_caption") else self._family.cleans_with
        for name in packages:
            library(name)

    def _inference_settings(self) -> dict[str, Any]:
        """The defaults that a pipeline's `__call__` passes to `encode_prompt`, which has other defaults."""
        kind = self._pipeline.kind
        taken = inspect.signature(kind.encode_prompt).parameters
        return {
            name: parameter.default
            for name, parameter in inspect.signature(kind.__call__).parameters.items()
            if name in taken
            and name not in ("num_images_per_prompt", "num_videos_per_prompt")
            and parameter.default not in (None, parameter.empty)
        }
