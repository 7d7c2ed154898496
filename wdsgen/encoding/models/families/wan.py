"""Wan 2.1 and 2.2, for text-to-video and image-to-video."""

from dataclasses import replace

from wdsgen.encoding.models.families.family import Clip, Family
from wdsgen.encoding.models.vae import scaling

WAN = Family(
    name="Wan",
    repository="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    variants={"5b": "Wan-AI/Wan2.2-TI2V-5B-Diffusers", "a14b": "Wan-AI/Wan2.2-T2V-A14B-Diffusers"},
    pipeline="WanPipeline",
    twins=("WanModularPipeline", "Wan22ModularPipeline"),
    outputs=("text", "null_text"),
    normalise=scaling.channel_statistics,
    ignores_padding=True,
    pads_to_length=True,
    zeroes_padding=True,
    cleans_with=("ftfy",),
    clip=Clip((832, 480), 81, 16),
    vae_dtype="float32",  # as its authors and diffusers run it
)

WAN_IMAGE_TO_VIDEO = replace(
    WAN,
    name="Wan image-to-video",
    repository="",
    variants={"14b": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", "a14b": "Wan-AI/Wan2.2-I2V-A14B-Diffusers"},
    pipeline="WanImageToVideoPipeline",
    twins=("WanImage2VideoModularPipeline", "Wan22Image2VideoModularPipeline"),
    takes_first_frame=True,
)

WAN_5B_CLIP = Clip((1280, 704), 121, 24)
"""The default clip of Wan 2.2 5B, which has the same pipeline classes as the other Wan models."""
