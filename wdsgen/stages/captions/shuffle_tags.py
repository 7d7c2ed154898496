"""Shuffling and dropping the tags of a caption."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from wdsgen.plan.hashing import bits, derive, permutation, uniform
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_int, check_probability
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.stages.base import BatchStage, Context, embedding_keys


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
    """Shuffles the tags of `caption` and drops some, anew each epoch. Stored text embeddings do not change.

    Args:
        keep: How many leading tags, such as a trigger word, stay in place. It is kohya's `keep_tokens`.
        dropout: The probability that each other tag is dropped. It is kohya's `caption_tag_dropout_rate`.
        separator: The text between tags.
    """

    stored_name = "shuffle_tags"
    _precedes: ClassVar = {"dropped": "cfg_dropout", "text_valid": "tokenize"}

    def __init__(self, *, keep: int = 1, dropout: float = 0.1, separator: str = ",", seed: int = 0) -> None:
        super().__init__(seed)
        if not isinstance(separator, str) or not separator:
            raise WdsgenError(f'separator must be the text between tags, such as ",", not {separator!r}.')
        self._keep = check_int("keep", keep, 0)
        self._dropout = check_probability("dropout", dropout)
        self._separator = separator
        self._has_warned = False

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        self._require("caption", keys)
        fields = tables[0].schema.fields
        self._warn_of_embeddings([key for key in keys if key in fields and fields[key].dtype])

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        self._require("caption", batch)
        self._warn_of_embeddings([key for key in embedding_keys(batch) if isinstance(batch[key], np.ndarray)])
        keys = bits(derive(context.key, self._salt), context.slots).tolist()
        return {
            "caption": [
                shuffled_caption(text, key, keep=self._keep, dropout=self._dropout, separator=self._separator)
                for text, key in zip(batch["caption"], keys, strict=True)
            ]
        }

    def _warn_of_embeddings(self, tensors: Collection[str]) -> None:
        if not self._has_warned and (cached := embedding_keys(tensors)):
            self._has_warned = True
            warn(
                f"shuffle_tags changes only the caption, and the batches' cached {' and '.join(cached)} stay "
                "as they were encoded. Encode the captions in the trainer and leave the cached fields out "
                "with decode(fields=...), or use `encode --caption-variants` with pick_caption."
            )
