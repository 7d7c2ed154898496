"""Stable Diffusion 3."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

SD3 = Family(
    name="SD3",
    repository="stabilityai/stable-diffusion-3-medium-diffusers",
    pipeline="StableDiffusion3Pipeline",
    twins=("StableDiffusion3ModularPipeline",),
    outputs=("text", "null_text", "pooled", "null_pooled"),
    normalise=scaling.scale_and_shift,
    encoders=("text_encoder", "text_encoder_2", "text_encoder_3"),
)
