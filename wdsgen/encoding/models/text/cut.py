"""Where a text model cuts a caption. It needs the model's tokenizers and configs, and none of its weights."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch

from wdsgen.encoding.models.hollow import WithoutProducts
from wdsgen.encoding.models.text.embedder import Embedder
from wdsgen.encoding.options import EncodeOptions

_WORD = re.compile(r"[0-9A-Za-z\u00c0-\u06ff]+|\S")
"""A word of an alphabet, or any other character. A part of a word can take more tokens than all of it."""


class CaptionCut:
    """Finds the cut by the test with which `encode` counts cut captions.

    Args:
        options: Those of `encode` that name the text model, and its length.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        own = EncodeOptions(**options)
        self._has_limit = not own.shows_pictures
        self._model = Embedder(own, "cpu").model
        self._model.is_hollow = True

    @torch.inference_mode()
    def __call__(self, caption: str) -> int | None:
        """How many characters the model reads, to the end of its last whole word. None if it reads all."""
        with WithoutProducts():
            if not self._has_limit or not self._model.cuts(caption):
                return None
            ends = [word.end() for word in _WORD.finditer(caption)]
            kept = bisect_left(ends, True, key=lambda end: self._model.cuts(caption[:end]))
        return ends[kept - 1] if kept else 0
