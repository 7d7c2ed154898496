"""From the names that files give their tensors to those of diffusers and transformers."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from wdsgen.encoding.models.files.stored import Tensors, renamed
from wdsgen.encoding.models.pretrained import library

_OPEN_CLIP = (
    (r"^positional_embedding", "embeddings.position_embedding.weight"),
    (r"^token_embedding", "embeddings.token_embedding"),
    (r"^ln_final", "final_layer_norm"),
    (r"^transformer\.resblocks", "encoder.layers"),
    (r"\.ln_([12])", r".layer_norm\1"),
    (r"\.c_fc", ".fc1"),
    (r"\.c_proj", ".fc2"),
    (r"\.attn\.", ".self_attn."),
)
_LDM = (
    (r"^(en|de)coder\.((post_)?quant_conv)", r"\2"),
    (r"\.down\.(\d+)", r".down_blocks.\1"),
    (r"\.block\.", ".resnets."),
    (r"\.(down|up)sample\.", r".\1samplers.0."),
    (r"\.mid\.block_(\d)", lambda found: f".mid_block.resnets.{int(found[1]) - 1}"),
    (r"\.mid\.attn_1", ".mid_block.attentions.0"),
    (r"(attentions\.0)\.norm\.", r"\1.group_norm."),
    (r"(attentions\.0)\.([qkv])(uery|ey|alue)?\.", r"\1.to_\2."),
    (r"(attentions\.0)\.proj_(out|attn)", r"\1.to_out.0"),
    (r"\.nin_shortcut", ".conv_shortcut"),
    (r"coder\.norm_out", "coder.conv_norm_out"),
)
_WAN = (
    (r"^conv1", "quant_conv"),
    (r"^conv2", "post_quant_conv"),
    (r"coder\.conv1", "coder.conv_in"),
    (r"\.head\.0", ".norm_out"),
    (r"\.head\.2", ".conv_out"),
    (r"\.middle\.0", ".mid_block.resnets.0"),
    (r"\.middle\.1", ".mid_block.attentions.0"),
    (r"\.middle\.2", ".mid_block.resnets.1"),
    (r"\.residual\.0", ".norm1"),
    (r"\.residual\.2", ".conv1"),
    (r"\.residual\.3", ".norm2"),
    (r"\.residual\.6", ".conv2"),
    (r"\.shortcut", ".conv_shortcut"),
    # Wan 2.2 nests the layers of each level.
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)", r".\1_blocks.\2.\1sampler.\3"),
    (r"\.(down|up)samples\.(\d+)\.\1samples", r".\1_blocks.\2.resnets"),
    (r"\.downsamples", ".down_blocks"),
)
_LTX_CONVERTERS = {
    "AutoencoderKLLTXVideo": "convert_ltx_vae_checkpoint_to_diffusers",
    "AutoencoderKLLTX2Video": "convert_ltx2_vae_to_diffusers",
}


def plain_name(name: str) -> str:
    """A text encoder's name for a tensor, without what differs by class or by transformers' version."""
    name = re.sub(r"^((model|language_model|text_model)\.)+", "", name)
    return name.replace("vision_tower.vision_model.", "vision_tower.").replace(
        "encoder.embed_tokens", "shared"
    )


def text_layout(tensors: Tensors) -> Tensors:
    tensors = {plain_name(name): tensor for name, tensor in tensors.items()}
    if (projection := tensors.pop("text_projection", None)) is not None:  # OpenCLIP multiplies from the right
        tensors["text_projection.weight"] = projection.changed(lambda x: x.T, projection.shape[::-1])
    if "positional_embedding" not in tensors:
        return tensors
    for name in [name for name in tensors if ".in_proj_" in name]:
        fused = tensors.pop(name)
        for i, part in enumerate("qkv"):
            shape = (fused.shape[0] // 3, *fused.shape[1:])
            tensors[name.replace("in_proj_", f"{part}_proj.")] = fused.changed(partial(_third, i), shape)
    return renamed(tensors, _OPEN_CLIP)


def _third(which: int, fused: Any) -> Any:
    return fused.chunk(3)[which]


def vae_layout(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    if any(".middle." in name for name in tensors):
        level = partial(_wan_level, config.get("num_res_blocks", 2) + 2)
        return renamed(tensors, [*_WAN, (r"\.upsamples\.(\d+)", level)])
    converter = _LTX_CONVERTERS.get(config["_class_name"])
    if (
        converter
        and {"per_channel_statistics.std-of-means", "encoder.conv_out.conv.weight"} <= tensors.keys()
    ):
        convert = getattr(library("diffusers.loaders.single_file_utils"), converter)
        return dict(convert({f"vae.{name}": tensor for name, tensor in tensors.items()}))
    if config["_class_name"] not in ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderKLHunyuanVideo"):
        return tensors
    last = len(config.get("block_out_channels", ())) - 1
    return renamed(tensors, [*_LDM, (r"\.up\.(\d+)", lambda found: f".up_blocks.{last - int(found[1])}")])


def _wan_level(layers: int, found: re.Match[str]) -> str:
    """Wan 2.1 numbers the decoder's layers through all its levels, of which each ends in an upsampler."""
    level, layer = divmod(int(found[1]), layers)
    return f".up_blocks.{level}." + ("upsamplers.0" if layer == layers - 1 else f"resnets.{layer}")
