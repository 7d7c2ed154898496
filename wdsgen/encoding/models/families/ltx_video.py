"""LTX-Video."""

from wdsgen.encoding.models.families.family import Clip, Family
from wdsgen.encoding.models.vae import scaling

LTX_VIDEO = Family(
    name="LTX-Video",
    repository="Lightricks/LTX-Video",
    pipeline="LTXPipeline",
    twins=("LTXModularPipeline",),
    outputs=("text", "mask", "null_text", "null_mask"),
    normalise=scaling.stored_statistics,
    ignores_padding=True,
    pads_to_length=True,
    clip=Clip((704, 512), 161, 25),
    takes_frame_rate=True,
    patch=1,
)
