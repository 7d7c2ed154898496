"""Shuffling and dropping the tags of a caption."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wdsgen.plan.hashing import bits, derive, permutation, uniform
from wdsgen.runtime.arguments import check_int, check_probability
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, Inputs
from wdsgen.stages.order import Place


def shuffled_caption(caption: str, key: int, *, keep: int, dropout: float, separator: str = ",") -> str:
    """The caption with its tags after the first `keep` shuffled, and each dropped with probability `dropout`.

    The same `key` always gives the same result.
    """
    tags = [tag for part in caption.split(separator) if (tag := part.strip())]
    fixed, free = tags[:keep], tags[keep:]
    stays = uniform(derive(key, "dropout"), np.arange(len(free))) >= dropout
    order = permutation(derive(key, "order"), len(free))
    joiner = ", " if separator == "," else separator
    return joiner.join([*fixed, *(free[i] for i in order if stays[i])])


class shuffle_tags(BatchStage):
    """Shuffles the tags of `caption` and drops some, anew each epoch.

    It refuses batches with cached text embeddings. For those, use `encode --caption-variants`.

    Args:
        keep: How many leading tags, such as a trigger word, stay in place. It is kohya's `keep_tokens`.
        dropout: The probability that each other tag is dropped. It is kohya's `caption_tag_dropout_rate`.
        separator: The text between tags.
    """

    stored_name = "shuffle_tags"
    place = Place.SHUFFLE_TAGS
    requires = ("caption",)

    def __init__(self, *, keep: int = 1, dropout: float = 0.1, separator: str = ",", seed: int = 0) -> None:
        super().__init__(seed)
        if not isinstance(separator, str) or not separator:
            raise WdsgenError(f'separator must be the text between tags, such as ",", not {separator!r}.')
        self._keep = check_int("keep", keep, 0)
        self._dropout = check_probability("dropout", dropout)
        self._separator = separator

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        self._refuse_cached_text(inputs, "Use `wdsgen encode --caption-variants` and pick_caption instead")

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        keys = bits(derive(context.key, self._salt), context.slots).tolist()
        return {
            "caption": [
                shuffled_caption(text, key, keep=self._keep, dropout=self._dropout, separator=self._separator)
                for text, key in zip(batch["caption"], keys, strict=True)
            ]
        }
