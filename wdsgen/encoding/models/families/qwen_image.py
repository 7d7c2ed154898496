"""Qwen-Image, and its editing models."""

from dataclasses import replace

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references

QWEN_IMAGE = Family(
    name="Qwen-Image",
    repository="Qwen/Qwen-Image",
    pipeline="QwenImagePipeline",
    twins=("QwenImageModularPipeline",),
    outputs=("text", "mask"),
    normalise=scaling.channel_statistics,
    ignores_padding=True,
)

QWEN_IMAGE_EDIT = replace(
    QWEN_IMAGE,
    name="Qwen-Image-Edit",
    repository="Qwen/Qwen-Image-Edit",
    pipeline="QwenImageEditPipeline",
    twins=(),
    resize_reference=references.qwen,
    shows="one",
)

QWEN_IMAGE_EDIT_PLUS = replace(
    QWEN_IMAGE,
    name="Qwen-Image-Edit-Plus",
    repository="Qwen/Qwen-Image-Edit-2509",
    pipeline="QwenImageEditPlusPipeline",
    twins=(),
    resize_reference=references.qwen,
    shows="all",
    shown_side=384,
)
