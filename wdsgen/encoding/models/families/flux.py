"""FLUX.1, and its editing model Kontext."""

from dataclasses import replace

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references

FLUX = Family(
    name="FLUX.1",
    repository="black-forest-labs/FLUX.1-schnell",
    variants={"dev": "black-forest-labs/FLUX.1-dev", "schnell": "black-forest-labs/FLUX.1-schnell"},
    pipeline="FluxPipeline",
    twins=("FluxModularPipeline",),
    outputs=("text", "pooled"),
    normalise=scaling.scale_and_shift,
    encoders=("text_encoder", "text_encoder_2"),
)

FLUX_KONTEXT = replace(
    FLUX,
    name="FLUX.1 Kontext",
    repository="black-forest-labs/FLUX.1-Kontext-dev",
    variants={},
    pipeline="FluxKontextPipeline",
    twins=("FluxKontextModularPipeline",),
    resize_reference=references.kontext,
)
