"""Classifier-free guidance dropout as a stage."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import T5_KEYS, embedding_keys, repeat_padding
from wdsgen.codecs.tensor.packs import edges_key
from wdsgen.format.null import Null, check_null, make_null
from wdsgen.plan.hashing import derive
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_choice, check_probability
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, Inputs, has_live_text, is_per_group
from wdsgen.stages.captions.nulls import (
    cast_null,
    check_null_shape,
    stored_class,
    stored_embeddings,
    with_null,
)
from wdsgen.stages.order import Place
from wdsgen.stages.samples import FACTS

_NEVER_DROPPED = frozenset(("latents", "valid", "group", "__key__", "dataset"))
DROPPED_CAPTIONS = "__dropped_captions__"
"""The batch key that tells `encode_text` what was dropped: a `DroppedCaption` or False for each sample."""


@dataclass(frozen=True)
class DroppedCaption:
    caption: str
    null: Null | str | None = field(compare=False)
    """The null embeddings that the user gave to `cfg_dropout`, if any."""


class cfg_dropout(BatchStage):
    """Swaps a sample's conditioning for the null at random, and marks the sample in `dropped`.

    Its text, mask and pooled embedding become the null's, its caption empty, and its class the null class.

    Args:
        p: The probability that a sample is dropped.
        null: The encoded empty prompt: a tensor [L,D], or a dict by batch key such as `Dataset.null`. "zeros"
            gives zero embeddings under a mask that is all true, as SDXL expects. A Loader takes the set's
            null, or each sample's own `null_text`. Embeddings without a null are an error.
        keys: Drop only these batch keys, independently of any other `cfg_dropout`, and mark each in
            `dropped_KEY` too. A mask goes with its text, and further references with the first. A picture or
            its latents become zeros.
        per: With "group", the samples of a group are dropped together.
    """

    stored_name = "cfg_dropout"
    place = Place.CFG_DROPOUT

    def __init__(
        self,
        p: float,
        *,
        null: Any = None,
        keys: Iterable[str] | None = None,
        per: str = "sample",
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        self._keys: list[str] | None = None
        if keys is not None:
            self._keys = [keys] if isinstance(keys, str) else sorted(map(str, keys))
            if not self._keys or _NEVER_DROPPED.intersection(self._keys):
                raise WdsgenError(f"keys must list conditions, such as ['text'], not {keys!r}.")
            self._salt = derive(self._salt, *self._keys)
        self.draws_by_group = is_per_group(per)
        self._is_null_given = null is not None
        self._p = check_probability("p", p)
        self._zeros = isinstance(null, str)
        if self._zeros:
            check_choice("A null given as text", null, ("zeros",))
        self._null: Null = {} if null is None or self._zeros else make_null(null)
        self._cast_nulls: dict[tuple[str, np.dtype], np.ndarray] = {}
        self._repeats_padding = False
        self._given_embeddings = (
            "zeros" if self._zeros else self._null if embedding_keys(self._null) else None
        )
        # A plain pipeline cannot see its later stages, but there only encode_text could use a given null.
        self._notes_captions = self._given_embeddings is not None

    def among(self, stages: Sequence[Any], tables: Sequence[Table]) -> Self:
        stage = copy.copy(self)
        stage._notes_captions = has_live_text(stages)
        if stage._notes_captions and (embeddings := embedding_keys(self._keys or ())):
            raise WdsgenError(
                f"cfg_dropout runs before encode_text, so it cannot drop {embeddings[0]}. "
                'List "caption" in keys instead, and the embeddings follow.'
            )
        return stage

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        has_embeddings = self._zeros or bool(self._null.keys() - {"cls"})
        stored = {} if has_embeddings else stored_embeddings(tables, keys)
        self._null = stored_class(tables) | stored | self._null
        self._cast_nulls = {}
        self._repeats_padding = any(table.schema.repeats_padding for table in tables)
        if "text" in keys and (shape := tables[0].schema.fields["text"].shape):
            check_null(self._null, shape[1])

    def _check(self, inputs: Inputs) -> None:
        for key in self._keys or ():
            self._require(key, inputs.keys)
        keys = self._conditions(inputs)
        if "caption" in keys and not embedding_keys(keys):
            self._refuse_cached_text(inputs, "List those in keys too")
        known = {*self._null, *self._sample_nulls(inputs.keys)}
        lacking = [key for key in inputs.embeddings if key in keys and key not in known]
        if lacking and not self._zeros:
            raise WdsgenError(
                f"cfg_dropout has no null for {', '.join(lacking)}. Store the encoded empty prompt with "
                "`wdsgen convert --null FILE`, or pass null=: a tensor, a dict such as dataset.null, "
                'or "zeros". With encode_text, put cfg_dropout before it.'
            )
        if "cls" in keys and "cls" not in self._null:
            raise WdsgenError(
                'cfg_dropout has no null class. Pass null=dataset.null, or null={"cls": number}.'
            )
        if not keys:
            raise WdsgenError(
                "cfg_dropout has nothing to drop: the batches have no text, caption, class or label."
            )

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        dropped = self._draw(context) < self._p
        changes: dict[str, Any] = {}
        for mark in ("dropped", *(f"dropped_{key}" for key in self._keys or ())):
            changes[mark] = dropped | batch.get(mark, False)
        inputs = Inputs.of_batch(batch)
        if self._notes_captions and "caption" in self._conditions(inputs) and not inputs.embeddings:
            earlier = batch.get(DROPPED_CAPTIONS) or [False] * len(dropped)
            changes[DROPPED_CAPTIONS] = [
                DroppedCaption(note.caption if note else caption, self._given_embeddings)
                if is_dropped
                else note
                for caption, note, is_dropped in zip(batch["caption"], earlier, dropped, strict=True)
            ]
        return changes | self.swapped(batch, dropped, context)

    def swapped(self, batch: Mapping[str, Any], dropped: np.ndarray, context: Context) -> dict[str, Any]:
        """The batch keys that change if the samples that are true in `dropped` get the null."""
        changes: dict[str, Any] = {}
        keys, sample_nulls = self._conditions(Inputs.of_batch(batch)), self._sample_nulls(batch)
        # Fitted before any sample is dropped, so that a wrong null fails at the first step on every rank.
        nulls = {
            key: self._null_like(key, batch[key])
            for key in keys
            if key in self._null and key not in sample_nulls
        }
        rows = np.flatnonzero(dropped)
        if not len(rows):
            return changes
        for key in keys:
            values = batch[key]
            if isinstance(values, list | tuple):
                changes[key] = [
                    _emptied(key, value) if is_dropped else value
                    for value, is_dropped in zip(values, dropped, strict=True)
                ]
            elif key in sample_nulls:
                changes[key] = values if context.owned else values.copy()
                changes[key][rows] = batch[sample_nulls[key]][rows]
            elif key in nulls:
                changes[key] = with_null(values, rows, nulls[key], context)
            else:
                is_packed = key.endswith(("_latents", "_latents_std")) and edges_key(key) in batch
                places = np.repeat(dropped, np.diff(batch[edges_key(key)])) if is_packed else rows
                fill = np.ones if key in ("mask", "text_t5_mask") else np.zeros
                changes[key] = values if context.owned else values.copy()
                changes[key][places] = fill((), values.dtype)
        repeats = self._repeats_padding or any(facts.repeats_padding for facts in batch.get(FACTS, ()))
        if repeats and "text" in changes and "mask" in changes:
            repeat_padding(changes["text"], changes["mask"])
        return changes

    def _conditions(self, inputs: Inputs) -> list[str]:
        """The batch keys that change in a dropped sample."""
        if self._keys is not None:
            return _with_companions(self._keys, inputs.keys)
        conditions = {"caption", "label", "cls", *inputs.embeddings, *self._null} - {"mask"}
        if "text" in inputs.keys:
            conditions.update(("mask", *T5_KEYS))
        return [key for key in inputs.keys if key in conditions]

    def _sample_nulls(self, present: Collection[str]) -> dict[str, str]:
        """Where each sample brings a null: the batch keys that hold the null of `text` and of `mask`."""
        if "null_text" in present and not self._is_null_given:
            return {"text": "null_text", "mask": "null_mask"}
        return {}

    def _null_like(self, key: str, values: np.ndarray) -> np.ndarray:
        """The null of a batch key, checked against its values and in their dtype."""
        if (key, values.dtype) not in self._cast_nulls:
            self._cast_nulls[key, values.dtype] = cast_null(key, self._null[key], values.dtype)
        check_null_shape(key, self._null[key], values)
        return self._cast_nulls[key, values.dtype]


def _with_companions(keys: Sequence[str], present: Collection[str]) -> list[str]:
    """The named batch keys with the masks, stds and further references that go with them."""
    named = set(keys)
    named.update("mask" if key == "text" else f"{key}_mask" for key in embedding_keys(keys))
    if "text" in keys:
        named.update(T5_KEYS)
    named.update(f"{key}_std" for key in keys if key.endswith("_latents"))
    # text_2 is numbered like a second reference, but it comes from another encoder.
    return [key for key in present if key in named or (first_of(key) in named and not embedding_keys([key]))]


def _emptied(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return ""
    if not hasattr(value, "shape"):
        raise WdsgenError(f"cfg_dropout cannot drop {key}, which is neither text nor a tensor.")
    return value * 0 if npy.is_tensor(value) else np.zeros_like(value)
