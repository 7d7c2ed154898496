"""HunyuanVideo."""

from wdsgen.encoding.models.families.family import Clip, Family
from wdsgen.encoding.models.vae import scaling

HUNYUAN_VIDEO = Family(
    name="HunyuanVideo",
    repository="hunyuanvideo-community/HunyuanVideo",
    pipeline="HunyuanVideoPipeline",
    outputs=("text", "pooled", "mask"),
    normalise=scaling.scale_only,
    encoders=("text_encoder_2", "text_encoder"),
    ignores_padding=True,
    pads_to_length=True,
    clip=Clip((1280, 720), 129, 24),
    text_dtype="float16",
    vae_dtype="float16",
)
