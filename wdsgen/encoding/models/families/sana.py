"""Sana."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

SANA = Family(
    name="Sana",
    repository="Efficient-Large-Model/Sana_1600M_1024px_BF16_diffusers",
    pipeline="SanaPipeline",
    outputs=("text", "mask", "null_text", "null_mask"),
    normalise=scaling.scale_only,
    ignores_padding=True,
    pads_to_length=True,
    patch=1,
)
