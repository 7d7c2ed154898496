"""Krea 2."""

from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling


def _join_layers(pipeline: Any, output: dict[str, Any]) -> dict[str, Any]:
    """From [B,L,layers,D] to [B,L,layers·D], since a set's text has one row for each token."""
    return output | {"text": output["text"].flatten(2)}


KREA2 = Family(
    name="Krea 2",
    repository="krea/Krea-2-Raw",
    pipeline="Krea2Pipeline",
    twins=("Krea2ModularPipeline", "Krea2TurboModularPipeline"),
    outputs=("text", "mask"),
    finish_text=_join_layers,
    index_settings=("text_encoder_select_layers",),
    normalise=scaling.channel_statistics,
    # The padding lies before the closing tokens. All text has position 0, so the gap can be closed.
    ignores_padding=True,
)
