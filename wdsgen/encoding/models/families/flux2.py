"""FLUX.2 and FLUX.2 klein."""

from dataclasses import replace

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references

FLUX2 = Family(
    name="FLUX.2",
    last_layer=30,
    repository="black-forest-labs/FLUX.2-dev",
    pipeline="Flux2Pipeline",
    # Flux2ModularPipeline is no twin: its system message has a space where this has a line break.
    outputs=("text",),
    normalise=scaling.batch_norm,
    resize_reference=references.flux2,
    folds_patches=True,
    stores_std=False,
)

FLUX2_KLEIN = replace(
    FLUX2,
    name="FLUX.2 klein",
    last_layer=None,
    text_tells_variant=True,
    repository="",
    variants={"4b": "black-forest-labs/FLUX.2-klein-4B", "9b": "black-forest-labs/FLUX.2-klein-base-9B"},
    pipeline="Flux2KleinPipeline",
    twins=("Flux2KleinModularPipeline", "Flux2KleinBaseModularPipeline"),
)
