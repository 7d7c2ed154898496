"""Captions to embeddings, with one text encoder or a user's function."""

import posixpath
from functools import cached_property
from typing import Any

import torch

from wdsgen.encoding.models.base import identify
from wdsgen.encoding.models.contents import tokenizer_contents
from wdsgen.encoding.models.families.registry import family_of
from wdsgen.encoding.models.families.stable_diffusion import STABLE_DIFFUSION
from wdsgen.encoding.models.pipeline import INDEX
from wdsgen.encoding.models.pretrained import Pretrained, is_name, library
from wdsgen.encoding.models.text.base import Embeddings, TextModel, exceeds, hidden_size
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.errors import WdsgenError, warn

_LONGEST_BY_DEFAULT = 512
_T5_KINDS = ("t5", "mt5", "umt5")


class TextEncoder(TextModel):
    """The model that `--text-encoder` names. It runs on the bare caption, with no pipeline around it."""

    def __init__(self, options: EncodeOptions) -> None:
        super().__init__(options, options.text_encoder)
        self.trims = options.trim_text
        if self.files and "model_type" not in self.config:
            raise WdsgenError(
                f"--text-encoder {self.files} is not a transformers model. Give a model such as T5 or CLIP."
            )
        self._is_clip = self.config.get("model_type") in ("clip", "clip_text_model")
        self._text_config = self.config.get("text_config") or self.config
        # Stable Diffusion shows CLIP its padding, and was trained on what CLIP makes of that.
        self._masks = not self._is_clip if options.mask_padding is None else options.mask_padding
        # Wan, which UMT5 is used with, takes no mask, and was trained with zeros in the padded positions.
        self._zeroes_padding = self._masks and self.config.get("model_type") == "umt5"
        self._tokenizer_files = self._find_tokenizer() if self.config else None

        most = self._text_config.get("max_position_embeddings") or (77 if self._is_clip else None)
        if most and (options.text_length or 0) > most:
            raise WdsgenError(f"The text encoder takes at most {most} tokens. Lower --text-length.")
        tokenizer_config = self._tokenizer_files.config if self._tokenizer_files else {}
        usual = tokenizer_config.get("model_max_length") or getattr(
            options.tokenizer, "model_max_length", None
        )
        limits = [limit for limit in (most, usual, _LONGEST_BY_DEFAULT) if limit]
        self._length = options.text_length or int(min(limits))
        if self.files:
            self._warn_if_pipeline_does_more()

    def _warn_if_pipeline_does_more(self) -> None:
        name = self.options.text_encoder
        is_subfolder = posixpath.basename(str(self.files)) == self.option
        index = Pretrained.find_or_none("--text-encoder", name, ["."], INDEX) if is_subfolder else None
        if index is None:
            return
        family = family_of(index.config.get("_class_name"))
        if "text_encoder_2" in index.config:
            fault = "has several text encoders"
        elif not self._is_clip and self.config["model_type"] not in _T5_KINDS:
            fault = "puts captions into a prompt template"
        elif family and family.cleans_with:
            fault = "cleans captions"
        elif family not in (None, STABLE_DIFFUSION) and not family.clip:
            fault = "cleans and lower-cases captions"
        else:
            return
        cure = f"Pass --model {name}" if family else "--model does not know it, so pass a function in Python"
        warn(
            f"--text-encoder {name} runs only that pipeline's first text encoder, on the bare caption. The "
            f"pipeline {fault}, so this is not the text that its denoiser takes. {cure}."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tokenizer"}

    def values(self) -> int:
        length = self._length if self.config else 77
        return (min(length, 32) if self.trims else length) * hidden_size(self.config)

    def describe(self) -> dict[str, Any]:
        about = super().describe()
        if not self.config:
            return about
        tokenizer = identify(self._tokenizer_files or self.options.tokenizer)
        about |= {"max_tokens": self._length, "mask_padding": self._masks}
        about["tokenizer"] = tokenizer.get("name") or tokenizer["callable"]
        about["tokenizer_revision"] = tokenizer.get("revision")
        if self.padded_length:
            about["text_length"] = self.padded_length
        return about

    @property
    def padded_length(self) -> int | None:
        return self._length if self.trims and self._zeroes_padding else None

    def _contents(self) -> list[Any]:
        contents = super()._contents()
        if self.config:
            contents.append(tokenizer_contents(self._tokenizer_files or self.options.tokenizer))
        return contents

    def __call__(self, captions: list[str]) -> tuple[Embeddings, list[bool]]:
        if not self.config:
            return self._checked(self.loaded(captions), len(captions)), [False] * len(captions)
        return self._checked(self._encode(captions), len(captions)), list(map(self.cuts, captions))

    def cuts(self, caption: str) -> bool:
        return exceeds(self._tokenizer, caption, self._length) if self.config else False

    def _encode(self, captions: list[str]) -> tuple[Any, ...]:
        # Padding that is hidden and then dropped need not be computed.
        padding = "longest" if self.trims and self._masks else "max_length"
        tokens = self._tokenizer(
            captions,
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=self._length,
            return_tensors="pt",
        ).to(self.placement[0])
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        output = self._encoder(input_ids=ids, attention_mask=mask if self._masks else None)
        pooled = output.get("text_embeds", output.get("pooler_output"))
        text = output["last_hidden_state"]
        if self._zeroes_padding:
            text = text.masked_fill(mask[..., None] == 0, 0)
        return text, mask, pooled

    @property
    def _encoder(self) -> Any:
        """The model without any vision tower or decoder."""
        model = self.loaded
        if hasattr(model, "vision_model"):
            return model.text_model
        return model.get_encoder() if hasattr(model, "decoder") else model

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self.options.tokenizer
        if files := self._tokenizer_files:
            # AutoTokenizer asks the hub for a config.json that a pipeline's folder lacks, and fails offline.
            name = files.config.get("tokenizer_class", "") if files.subfolder else ""
            transformers = library("transformers")
            tokenizer = files.load_tokenizer(getattr(transformers, name, transformers.AutoTokenizer))
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _find_tokenizer(self) -> Pretrained | None:
        given = self.options.tokenizer
        if given is not None and not is_name(given):
            return None
        encoder = str(self.files or self.config.get("_name_or_path") or "")
        # In a pipeline, tokenizer_2 goes with text_encoder_2.
        beside = "../" + posixpath.basename(encoder).replace("text_encoder", "tokenizer")
        name, places = (encoder, [".", beside]) if given is None else (given, ["tokenizer", "."])
        try:
            return Pretrained.find("--tokenizer", name, places, "tokenizer_config.json")
        except WdsgenError:
            if given is not None:
                raise
        raise WdsgenError(
            f"No tokenizer lies in or beside the text encoder {encoder}. Name one with --tokenizer."
        )

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        transformers = library("transformers")
        if self._is_clip:
            projects = "CLIPTextModelWithProjection" in self.config.get("architectures", ())
            kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
        elif self.config["model_type"] in _T5_KINDS:
            kind = transformers.AutoModelForTextEncoding  # without the decoder
        else:
            kind = transformers.AutoModel
        model = files.load_weights(kind, dtype=dtype)
        if model.main_input_name != "input_ids":
            raise WdsgenError(f"--text-encoder {files} does not take text. Give a model such as T5 or CLIP.")
        return model
