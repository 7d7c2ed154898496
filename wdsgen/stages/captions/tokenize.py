"""Captions to token ids in whole blocks."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.stages.base import BatchStage, Context
from wdsgen.stages.order import Place
from wdsgen.storage.location import Location

_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_loading = threading.Lock()


class tokenize(BatchStage):
    """Adds `text_ids`, a list of int64 tensors in whole blocks, and `text_valid`, bool [B, longest].

    A caption is cut to leave room for the end-of-text token, which is appended. `text_valid` is true on the
    fill of the last block, and false after it. A caption that spells out a special token stays text.

    Args:
        tokenizer: A tokenizer.json, its folder, or an object from `tokenizers` or `transformers`.
        block_size: Each sample's length is a multiple of this.
        max_tokens: The most tokens of a sample. It is rounded down to whole blocks.
        append_eos: Whether to append the end-of-text token.
        eos_id: The end-of-text token. By default, the token that the tokenizer names.
        fill_id: The token that fills the last block. By default, `eos_id`.
    """

    stored_name = "tokenize"
    place = Place.TOKENIZE
    requires = ("caption",)

    def __init__(
        self,
        tokenizer: Any,
        *,
        block_size: int = 16,
        max_tokens: int = 256,
        append_eos: bool = True,
        eos_id: int | None = None,
        fill_id: int | None = None,
    ) -> None:
        super().__init__()
        self._block = check_int("block_size", block_size)
        longest = check_int("max_tokens", max_tokens, block_size) // block_size * block_size
        self._room = longest - 1 if append_eos else longest
        # Kept as text, so that the stage pickles and the user's object keeps its settings.
        self._definition, end_token = _read(tokenizer)
        vocabulary, self._encode = _load(self._definition)
        if eos_id is None:
            found = (vocabulary.token_to_id(token) for token in ([end_token] if end_token else _END_TOKENS))
            eos_id = next((number for number in found if number is not None), None)
        if eos_id is None and (append_eos or fill_id is None):
            raise WdsgenError("The tokenizer has no end-of-text token that wdsgen recognises. Pass eos_id.")
        for name, number in (("eos_id", eos_id), ("fill_id", fill_id)):
            if number is not None and (
                check_int(name, number, 0) >= 2**32 or vocabulary.id_to_token(number) is None
            ):
                raise WdsgenError(
                    f"{name} {number} is not in the tokenizer's vocabulary of "
                    f"{vocabulary.get_vocab_size():,}. Pass an id that it has."
                )
        self._end = [eos_id] if append_eos else []
        self._fill = eos_id if fill_id is None else fill_id

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_encode"}

    def __copy__(self) -> "tokenize":
        # The default would go through __getstate__, and the copy would load the tokenizer again.
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        with _loading:
            if "_encode" not in vars(self):
                self._encode = _load(self._definition)[1]
        sequences = []
        for caption in batch["caption"]:
            ids = [*self._encode(caption)[: self._room], *self._end]
            fill = -len(ids) % self._block if ids else self._block
            sequences.append(np.array(ids + [self._fill] * fill, np.int64))
        lengths = np.array([len(ids) for ids in sequences])
        return {"text_ids": sequences, "text_valid": np.arange(lengths.max()) < lengths[:, None]}


def _read(tokenizer: Any) -> tuple[str, str | None]:
    """The tokenizer's JSON, and its end-of-text token where that is stated."""
    if not isinstance(tokenizer, str | os.PathLike):
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "to_str"):
            raise WdsgenError(
                f"tokenize needs a tokenizers.Tokenizer, a fast tokenizer or a tokenizer.json, "
                f"not {type(tokenizer)}."
            )
        return backend.to_str(), getattr(tokenizer, "eos_token", None)
    file = Location(tokenizer)
    if not file.entry() and not file.name.endswith(".json"):
        file = file / "tokenizer.json"
    token = None
    with suppress(WdsgenError, ValueError, KeyError, TypeError):
        token = json.loads((file.parent / "tokenizer_config.json").read())["eos_token"]
    if isinstance(token, dict):
        token = token.get("content")
    return file.read().decode("utf-8-sig", "replace"), token


def _load(definition: str) -> tuple[Any, Callable[[str], list[int]]]:
    """The tokenizer, and a function that encodes a text with no padding, cut or special token."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(definition)
    except Exception as error:
        raise WdsgenError(
            f"The tokenizer is not a tokenizer.json that can be read: {cause_of(error)}."
        ) from None
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x
        compiled = tokenizer.compile()
        options = {
            "add_special_tokens": False,
            "encode_special_tokens": True,
            "padding": None,
            "truncation": None,
        }
        return compiled, lambda text: compiled.encode(text, **options).ids
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer, lambda text: tokenizer.encode(text, add_special_tokens=False).ids
