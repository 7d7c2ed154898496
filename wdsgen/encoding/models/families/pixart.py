"""PixArt-Σ."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

PIXART_SIGMA = Family(
    name="PixArt-Σ",
    repository="PixArt-alpha/PixArt-Sigma-XL-2-1024-MS",
    pipeline="PixArtSigmaPipeline",
    outputs=("text", "mask", "null_text", "null_mask"),
    normalise=scaling.scale_only,
    ignores_padding=True,
    pads_to_length=True,
    vae_dtype="float32",  # it is SDXL's VAE, which overflows in float16
)
