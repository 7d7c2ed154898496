"""Lumina 2."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

LUMINA2 = Family(
    name="Lumina 2",
    repository="Alpha-VLLM/Lumina-Image-2.0",
    pipeline="Lumina2Pipeline",
    twins=("Lumina2Text2ImgPipeline",),
    outputs=("text", "mask", "null_text", "null_mask"),
    normalise=scaling.scale_and_shift,
    ignores_padding=True,
    pads_to_length=True,
)
