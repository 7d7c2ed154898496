"""Stable Diffusion 1.5."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

STABLE_DIFFUSION = Family(
    name="SD 1.5",
    repository="stable-diffusion-v1-5/stable-diffusion-v1-5",
    pipeline="StableDiffusionPipeline",
    outputs=("text", "null_text"),
    normalise=scaling.scale_only,
    patch=1,
    resolution=512,
    text_dtype="float16",
    vae_dtype="float16",
)
