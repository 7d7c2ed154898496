"""A family for a modular pipeline that has no file here, worked out from the blocks that diffusers has."""

from functools import cache, partial
from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.pretrained import library, quiet
from wdsgen.runtime.errors import WdsgenError

_KEYS = {
    "prompt_embeds": "text",
    "prompt_embeds_mask": "mask",
    "prompt_attention_mask": "mask",
    "pooled_prompt_embeds": "pooled",
}
"""The batch key for each output of a text block whose meaning is the same in all families."""


@cache
def unlisted_family(class_name: str) -> Family | None:
    """None if diffusers has no such modular pipeline. One whose text cannot be understood is an error."""
    from wdsgen.encoding.models.vae.block_scaling import checked_scaling  # it needs torch

    if not class_name.endswith("ModularPipeline"):
        return None
    with quiet():
        kind = getattr(library("diffusers"), class_name, None)
        if not getattr(kind, "default_blocks_name", None):
            return None
        blocks = getattr(library("diffusers"), kind.default_blocks_name)()  # type: ignore[union-attr]
    if fault := _text_fault(blocks):
        raise WdsgenError(fault)
    text, vae = blocks.sub_blocks["text_encoder"], blocks.sub_blocks.get("vae_encoder")
    is_folded = bool(vae) and any("Flux2" in str(part.type_hint) for part in vae.expected_components)
    encoders = tuple(name for name in _loaded_parts(text) if name.startswith("text_encoder"))
    return Family(
        name=class_name,
        pipeline=class_name,
        is_listed=False,
        block_outputs={_KEYS[name]: name for name in _outputs(text)},
        is_cut=_is_cut,
        encoders=encoders,
        other_tokenizers=tuple(name for name in _loaded_parts(text) if name not in encoders),
        has_named_tokenizers=False,
        ignores_padding=True,  # only what its own mask hides
        normalise=partial(checked_scaling, class_name, is_folded),
        why_no_latents=_latents_fault(blocks),
        folds_patches=is_folded,
        stores_std=not is_folded,
    )


def _text_fault(blocks: Any) -> str | None:
    block = blocks.sub_blocks.get("text_encoder")
    if block is None:
        return "it has no text block"
    if needed := [one.name for one in block.inputs if one.required and one.name != "prompt"]:
        return f"its text block needs {', '.join(needed)} beside the caption"
    outputs, parts = _outputs(block), _loaded_parts(block)
    if "prompt_embeds" not in outputs or not set(outputs) <= _KEYS.keys():
        unknown = ", ".join(name for name in outputs if name not in _KEYS) or "no prompt_embeds"
        return f"its text block gives {unknown}, so what its denoiser takes cannot be told"
    if others := [name for name in parts if not name.startswith(("text_encoder", "tokenizer", "processor"))]:
        return f"its text block runs {', '.join(others)}"
    return None


def _latents_fault(blocks: Any) -> str | None:
    if any(one.name == "num_frames" for one in blocks.inputs):
        return "it makes videos, and its rules for frames are unknown"
    if "vae_encoder" not in blocks.sub_blocks:
        return "it has no VAE block to check their normalisation against"
    return None


def _outputs(block: Any) -> list[str]:
    return [one.name for one in block.intermediate_outputs if not one.name.startswith("negative_")]


def _loaded_parts(block: Any) -> list[str]:
    parts = block.expected_components
    return [part.name for part in parts if part.default_creation_method == "from_pretrained"]


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    """It may miss a caption that is too long only with the pipeline's template."""
    tokenizer = getattr(pipeline, "tokenizer", None) or pipeline.processor
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    return 0 < length < len(tokenizer(caption)["input_ids"])
