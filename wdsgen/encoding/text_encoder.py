"""Captions to embeddings."""

import posixpath
from functools import cached_property
from typing import Any

import torch

from wdsgen.encoding.model import Model, is_name
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.pretrained import Pretrained, library
from wdsgen.runtime.errors import WdsgenError

_LONGEST_BY_DEFAULT = 512


class TextEncoder(Model):
    option = "text_encoder"
    replaces = ("text", "mask", "pooled")

    def __init__(self, options: EncodeOptions) -> None:
        super().__init__(options)
        if self.files and "model_type" not in self.config:
            raise WdsgenError(
                f"--text-encoder {self.files} is not a transformers model. Give one such as T5 or CLIP."
            )
        self._is_clip = self.config.get("model_type") in ("clip", "clip_text_model")
        self._text_config = self.config.get("text_config") or self.config
        # Stable Diffusion shows CLIP its padding, and was trained on what CLIP makes of that.
        self._masks = not self._is_clip if options.mask_padding is None else options.mask_padding
        self._tokenizer_files = self._find_tokenizer() if self.config else None

        most = self._text_config.get("max_position_embeddings") or (77 if self._is_clip else None)
        if most and (options.text_length or 0) > most:
            raise WdsgenError(f"The text encoder takes at most {most} tokens. Lower --text-length.")
        told = self._tokenizer_files.config if self._tokenizer_files else {}
        usual = told.get("model_max_length") or getattr(options.tokenizer, "model_max_length", None)
        self._length = options.text_length or int(min(filter(None, (most, usual, _LONGEST_BY_DEFAULT))))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_tokenizer"}

    def values(self) -> int:
        """About how many numbers a sample takes."""
        width = self._text_config.get("d_model") or self._text_config.get("hidden_size") or 768
        length = self._length if self.config else 77
        return (min(length, 32) if self.options.trim_text else length) * width

    def describe(self) -> dict[str, Any]:
        about = super().describe()
        if self.config:
            about |= {"text_length": self._length, "mask_padding": self._masks}
        if files := self._tokenizer_files:
            about |= {"tokenizer": str(files), "tokenizer_revision": files.revision}
        return about

    def __call__(self, captions: list[str]) -> tuple[dict[str, torch.Tensor], list[bool]]:
        """The batch, and which captions were cut."""
        output, cut = (
            self._encode(captions) if self.config else (self.loaded(captions), [False] * len(captions))
        )
        batch = self._named(output, ("text", "mask", "pooled"), len(captions))
        shape = batch["text"].shape
        mask = batch["mask"] = batch.get("mask", torch.ones(shape[:2])) != 0
        if len(shape) != 3 or mask.shape != shape[:2]:
            raise WdsgenError(
                f"The text_encoder gave text of shape {list(shape)} and a mask of {list(mask.shape)}. "
                "They must be [B, L, D] and [B, L]."
            )
        mask[:, 0] |= ~mask.any(dim=1)  # attention over no token at all gives NaN
        return batch, cut

    def _encode(self, captions: list[str]) -> tuple[tuple[Any, ...], list[bool]]:
        # Padding that is hidden and then dropped need not be computed.
        padding = "longest" if self.options.trim_text and self._masks else "max_length"
        tokens = self._tokenizer(
            captions,
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=self._length,
            return_tensors="pt",
        ).to(self.placement[0])
        longer = self._tokenizer(captions, truncation=True, max_length=self._length + 1)["input_ids"]
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        output = self._encoder(input_ids=ids, attention_mask=mask if self._masks else None)
        pooled = output.get("text_embeds", output.get("pooler_output"))
        return (output["last_hidden_state"], mask, pooled), [len(row) > self._length for row in longer]

    @property
    def _encoder(self) -> Any:
        """The text side of a model that has another too."""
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
            tokenizer = files.load(getattr(transformers, name, transformers.AutoTokenizer))
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def _find_tokenizer(self) -> Pretrained | None:
        given = self.options.tokenizer
        if given is not None and not is_name(given):
            return None
        own = str(self.files or self.config.get("_name_or_path") or "")
        # In a pipeline, tokenizer_2 goes with text_encoder_2.
        beside = "../" + posixpath.basename(own).replace("text_encoder", "tokenizer")
        name, places = (own, [".", beside]) if given is None else (given, ["tokenizer", "."])
        try:
            return Pretrained.find("--tokenizer", name, places, "tokenizer_config.json")
        except WdsgenError:
            if given is not None:
                raise
        raise WdsgenError(
            f"No tokenizer lies in or beside the text encoder {own}. Name one with --tokenizer."
        )

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        transformers = library("transformers")
        if self._is_clip:
            projects = "CLIPTextModelWithProjection" in self.config.get("architectures", ())
            kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
        elif self.config["model_type"] in ("t5", "mt5", "umt5"):
            kind = transformers.AutoModelForTextEncoding  # without the decoder
        else:
            kind = transformers.AutoModel
        model = files.load_weights(kind, dtype=dtype)
        if model.main_input_name != "input_ids":
            raise WdsgenError(f"--text-encoder {files} does not take text. Give a model such as T5 or CLIP.")
        return model
