"""FLUX.2 and FLUX.2 klein."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    messages = import_module("diffusers.pipelines.flux2.pipeline_flux2").format_input([caption])
    tokens = pipeline.tokenizer.apply_chat_template(
        messages, add_generation_prompt=False, tokenize=True, return_dict=True
    )
    return len(tokens["input_ids"][0]) > length


def _is_cut_by_klein(pipeline: Any, caption: str, length: int) -> bool:
    text = pipeline.tokenizer.apply_chat_template(
        [{"role": "user", "content": caption}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    return len(pipeline.tokenizer(text)["input_ids"]) > length


FLUX2 = Family(
    name="FLUX.2",
    last_layer=30,
    repository="black-forest-labs/FLUX.2-dev",
    pipeline="Flux2Pipeline",
    # Flux2ModularPipeline is no twin: its system message has a space where this has a line break.
    outputs=("text",),
    is_cut=_is_cut,
    normalise=scaling.batch_norm,
    resize_reference=references.flux2,
    folds_patches=True,
    stores_std=False,
)

FLUX2_KLEIN = replace(
    FLUX2,
    name="FLUX.2 klein",
    last_layer=None,
    is_cut=_is_cut_by_klein,
    text_tells_variant=True,
    repository="",
    variants={"4b": "black-forest-labs/FLUX.2-klein-4B", "9b": "black-forest-labs/FLUX.2-klein-base-9B"},
    pipeline="Flux2KleinPipeline",
    twins=("Flux2KleinModularPipeline", "Flux2KleinBaseModularPipeline"),
)
