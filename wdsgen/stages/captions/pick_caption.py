"""One of several captions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import caption_tag
from wdsgen.read.choices import Choices
from wdsgen.read.collate import DecodeOptions, collate
from wdsgen.read.table import Table
from wdsgen.runtime.errors import warn
from wdsgen.stages.base import CAPTIONS, TEXT_LENGTH, BatchStage, Context, embedding_keys


def listed_captions(meta: Any) -> list[str]:
    """The texts under "captions" in a sample's metadata."""
    listed = meta.get("captions") if isinstance(meta, Mapping) else None
    return [text for text in listed if isinstance(text, str) and text] if isinstance(listed, list) else []


class pick_caption(BatchStage):
    """Sets `caption` to one of each sample's captions, drawn anew each epoch.

    Where `encode` has embedded them, the embeddings are those of the drawn caption. In any other set it draws
    among the texts under "captions" in `meta`, and a sample without that list keeps its caption.
    """

    stored_name = "pick_caption"
    _precedes: ClassVar = {"dropped": "cfg_dropout", "text_valid": "tokenize"}

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__(seed)
        self._is_embedded = [False]
        """For each of a Loader's sets, whether its captions are variants, which the Loader reads as drawn."""
        self._has_warned = False

    def choices(self, contexts: Sequence[Context], so_far: Choices) -> Choices:
        if not any(self._is_embedded):
            return so_far
        return so_far._replace(captions=np.concatenate([self._draw(context) for context in contexts]))

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        self._is_embedded = [table.schema.has_caption_variants for table in tables]
        if not (all(self._is_embedded) and embedding_keys(keys)):
            self._require("caption", keys)
        if any("meta" in table.schema.fields and not table.schema.has_caption_variants for table in tables):
            self._require("meta", keys)

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        if all(self._is_embedded):
            return {}
        if CAPTIONS in batch:
            return _drawn_variants(batch, self._draw(context))
        self._require("caption", batch)
        captions = list(batch["caption"])
        sets = batch["dataset"] if any(self._is_embedded) else [0] * len(captions)
        for i, (meta, draw) in enumerate(zip(batch.get("meta", ()), self._draw(context), strict=False)):
            if not self._is_embedded[sets[i]] and (texts := listed_captions(meta)):
                captions[i] = texts[int(draw * len(texts))]
                if len(set(texts)) > 1:
                    self._warn_of_embeddings(batch)
        return {"caption": captions}

    def _warn_of_embeddings(self, batch: Mapping[str, Any]) -> None:
        cached = [key for key in embedding_keys(batch) if isinstance(batch[key], np.ndarray)]
        if cached and not self._has_warned:
            self._has_warned, names = True, " and ".join(cached)
            warn(
                f"pick_caption changes only the caption here, and leaves the first one's cached {names}. "
                "Run `wdsgen encode` again, which embeds every caption, or remove the stage."
            )


def _drawn_variants(batch: Mapping[str, Any], draws: np.ndarray) -> dict[str, Any]:
    """Collate the drawn caption's members in the place of the first's."""
    samples = []
    for members, draw in zip(batch[CAPTIONS], draws, strict=True):
        count = sum(name.startswith("caption@") for name in members) + 1
        tag = caption_tag(int(draw * count))
        samples.append(
            members | {name.replace(f"{tag}.", "."): members[name] for name in members if f"{tag}." in name}
        )
    keys = frozenset(parse_field_name(name)[0] for sample in samples for name in sample).intersection(batch)
    drawn = collate(samples, DecodeOptions(keys=keys, text_length=samples[0].get(TEXT_LENGTH)))
    for key, values in drawn.items():
        if isinstance(values, np.ndarray) and npy.is_floating(values.dtype):
            drawn[key] = npy.cast(values, npy.dtype_name(batch[key].dtype))
    return drawn | {CAPTIONS: None}
