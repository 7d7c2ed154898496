"""Qwen-Image 2.1, for text-to-image."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references

QWEN_IMAGE_21 = Family(
    name="Qwen-Image 2.1",
    repository="Qwen/Qwen-Image-2.1",
    pipeline="QwenImage21Pipeline",
    twins=("QwenImage21ModularPipeline", "QwenImage21TurboModularPipeline"),
    outputs=("text", "mask"),
    normalise=scaling.channel_statistics,
    other_tokenizers=("processor",),
    has_named_tokenizers=False,
    ignores_padding=True,
    resize_reference=references.qwen,
    text_needs_references=True,
)
