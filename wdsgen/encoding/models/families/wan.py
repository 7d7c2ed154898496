"""Wan 2.1 and 2.2, for text-to-video and image-to-video."""

from dataclasses import replace

from wdsgen.encoding.models.families.family import Clip, Family
from wdsgen.encoding.models.vae import scaling

WAN = Family(
    name="Wan",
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
    pipeline="WanImageToVideoPipeline",
    twins=("WanImage2VideoModularPipeline", "Wan22Image2VideoModularPipeline"),
    takes_first_frame=True,
)

WAN_5B_CLIP = Clip((1280, 704), 121, 24)
"""The default clip of Wan 2.2 5B, which has the same pipeline classes as the other Wan models."""
