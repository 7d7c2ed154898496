"""One of several captions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wdsgen.codecs.caption_lists import listed_captions
from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import embedding_keys
from wdsgen.read.choices import Choices, with_drawn_captions
from wdsgen.read.collate import DecodeOptions, collate
from wdsgen.read.table import Table
from wdsgen.stages.base import BatchStage, Context, Inputs, is_floating_array
from wdsgen.stages.order import Place
from wdsgen.stages.samples import CAPTIONS, sample_facts


class pick_caption(BatchStage):
    """Sets `caption` to one of each sample's captions, drawn anew each epoch.

    If `encode` has embedded the captions, the embeddings follow the drawn caption. In any other set it draws
    among the texts under "captions" in `meta`, and a sample without that list keeps its caption.
    So does a sample with only one cached embedding, with a warning.
    """

    stored_name = "pick_caption"
    place = Place.PICK_CAPTION
    chooses_variants = True

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__(seed)
        self._is_embedded = [False]
        """For each of a Loader's sets, whether its captions are variants, which the Loader reads as drawn."""
        self._needs_meta = False

    def choices(self, contexts: Sequence[Context], so_far: Choices) -> Choices:
        if not any(self._is_embedded):
            return so_far
        return so_far._replace(captions=np.concatenate([self._draw(context) for context in contexts]))

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        self._is_embedded = [table.schema.has_caption_variants for table in tables]
        self._needs_meta = any(
            "meta" in table.schema.fields and not table.schema.has_caption_variants for table in tables
        )

    def _check(self, inputs: Inputs) -> None:
        draws_embeddings = CAPTIONS in inputs.keys or (all(self._is_embedded) and embedding_keys(inputs.keys))
        if not draws_embeddings:
            self._require("caption", inputs.keys)
        if self._needs_meta:
            self._require("meta", inputs.keys)

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        if all(self._is_embedded):
            return {}  # the Loader has read the drawn variants
        if CAPTIONS in batch:
            return _drawn_variants(batch, self._draw(context))
        captions = list(batch["caption"])
        sets = batch["dataset"] if any(self._is_embedded) else [0] * len(captions)
        had_a_choice = False
        for i, (meta, draw) in enumerate(zip(batch.get("meta", ()), self._draw(context), strict=False)):
            if not self._is_embedded[sets[i]] and (texts := listed_captions(meta)):
                captions[i] = texts[int(draw * len(texts))]
                had_a_choice = had_a_choice or set(texts) != {batch["caption"][i]}
        cached = Inputs.of_batch(batch).embeddings
        if cached and had_a_choice:
            self._warn_once(
                f"pick_caption keeps a sample's first caption, since the set has only the first one's cached "
                f"{' and '.join(cached)}. Run `wdsgen encode` again, which embeds every caption, or leave "
                "the cached fields out with decode(fields=...)."
            )
        return {} if cached else {"caption": captions}


def _drawn_variants(batch: Mapping[str, Any], draws: np.ndarray) -> dict[str, Any]:
    """The batch keys that differ by caption, decoded anew from the members of each drawn caption."""
    samples = with_drawn_captions(batch[CAPTIONS], draws)
    keys = frozenset(parse_field_name(name)[0] for sample in samples for name in sample).intersection(batch)
    facts = sample_facts(samples[0])
    options = DecodeOptions(
        keys=keys, text_length=facts.text_length or None, repeats_padding=facts.repeats_padding
    )
    drawn = collate(samples, options)
    for key, values in drawn.items():
        if is_floating_array(values):
            drawn[key] = npy.cast(values, npy.dtype_name(batch[key].dtype))
    return drawn | {CAPTIONS: None}
