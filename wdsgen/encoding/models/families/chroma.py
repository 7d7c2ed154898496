"""Chroma."""

from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling


def _without_positions(pipeline: Any, output: dict[str, Any]) -> dict[str, Any]:
    return {"text": output["text"], "mask": output["mask"]}


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    return len(pipeline.tokenizer(caption)["input_ids"]) > length


CHROMA = Family(
    name="Chroma",
    repository="lodestones/Chroma1-HD",
    pipeline="ChromaPipeline",
    # The mask keeps the first padding token, whose row is therefore stored.
    outputs=("text", "positions", "mask"),
    finish_text=_without_positions,
    is_cut=_is_cut,
    normalise=scaling.scale_and_shift,
    ignores_padding=True,
    pads_to_length=True,
)
