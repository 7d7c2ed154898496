"""Stable Diffusion XL."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

SDXL = Family(
    name="SDXL",
    repository="stabilityai/stable-diffusion-xl-base-1.0",
    pipeline="StableDiffusionXLPipeline",
    twins=("StableDiffusionXLModularPipeline",),
    outputs=("text", "null_text", "pooled", "null_pooled"),
    normalise=scaling.channel_statistics,
    encoders=("text_encoder", "text_encoder_2"),
    patch=1,
    text_dtype="float16",
    vae_dtype="float32",  # it overflows in float16
)
