"""Sana."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

SANA = Family(
    name="Sana",
    pipeline="SanaPipeline",
    outputs=("text", "mask", "null_text", "null_mask"),
    normalise=scaling.scale_only,
    ignores_padding=True,
    pads_to_length=True,
    patch=1,
)
