"""Writes tiny models' weights in the layouts that ComfyUI's files and llama.cpp's GGUF files have."""

import re

import gguf
import numpy as np
import torch
from safetensors.torch import save_file


def save(path, tensors, **metadata):
    save_file({name: value.clone().contiguous() for name, value in tensors.items()}, path, metadata or None)
    return path


def under(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


def _replaced(name, *pairs):
    for pattern, replacement in pairs:
        name = re.sub(pattern, replacement, name)
    return name


def ldm_vae(vae):
    last = len(vae.config.block_out_channels) - 1
    rules = (
        (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
        (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
        (r"up_blocks\.(\d)\.resnets", lambda m: f"up.{last - int(m[1])}.block"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"up.{last - int(m[1])}.upsample"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        ("to_", ""),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    )
    return {
        _replaced(name, *rules): value[..., None, None] if value.ndim == 2 else value
        for name, value in vae.state_dict().items()
    }


def wan_vae(vae):
    blocks = vae.config.num_res_blocks
    nested = (
        (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
        (r"down_blocks\.(\d)\.downsampler", rf"downsamples.\1.downsamples.{blocks}"),
        (r"up_blocks\.(\d)\.upsampler", rf"upsamples.\1.upsamples.{blocks + 1}"),
    )
    flat = (
        ("down_blocks", "downsamples"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + int(m[2])}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + blocks + 1}"),
    )
    layers = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    rules = (
        *(nested if vae.config.get("is_residual") else flat),
        (r"\.((norm|conv)[12])", lambda m: f".residual.{layers[m[1]]}"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        ("conv_shortcut", "shortcut"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("post_quant_conv", "conv2"),
        ("conv_in|quant_conv", "conv1"),
    )
    return {_replaced(name, *rules): value for name, value in vae.state_dict().items()}


def ltx2_vae(vae):
    rules = (
        (r"down_blocks\.(\d)(\.downsamplers\.0)?", lambda m: f"down_blocks.{2 * int(m[1]) + bool(m[2])}"),
        (r"up_blocks\.(\d)(\.upsamplers\.0)?", lambda m: f"up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}"),
        ("encoder.mid_block", "encoder.down_blocks.8"),
        ("decoder.mid_block", "decoder.up_blocks.0"),
        ("resnets", "res_blocks"),
        ("latents_(mean|std)", r"per_channel_statistics.\1-of-means"),
    )
    return {_replaced(name, *rules): value for name, value in vae.state_dict().items()}


def text(model):
    """transformers' older names, without a head."""
    tensors = {name: value for name, value in model.state_dict().items() if name != "lm_head.weight"}
    if "clip" in model.config.model_type:
        return {_replaced(name, ("^(?!text_)", "text_model.")): value for name, value in tensors.items()}
    if "t5" in model.config.model_type:
        del tensors["encoder.embed_tokens.weight"]
        return tensors | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}
    rules = (r"^model\.(language_model\.)?", ""), ("^(?!vis|multi)", "model.")
    return {_replaced(name, *rules): value for name, value in tensors.items()}


def open_clip(model):
    own = {name.removeprefix("text_model."): value for name, value in model.state_dict().items()}
    tensors = {"text_projection": own.pop("text_projection.weight").T, "logit_scale": torch.tensor(4.6)}
    for name in [name for name in own if "q_proj" in name]:
        parts = [own.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        own[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    rules = (
        ("embeddings.position_embedding.weight", "positional_embedding"),
        (r"embeddings\.", ""),
        ("final_layer_norm", "ln_final"),
        ("encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        ("self_attn", "attn"),
    )
    return tensors | {_replaced(name, *rules): value for name, value in own.items()}


def in_8_bits(model, scale_name, dtype=torch.float8_e4m3fn, by_row=False):
    """The tensors of a scaled file, and its scaled layers. The model gets the values that they stand for."""
    tensors, layers = text(model), []
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and not re.search("embed|shared|relative", name):
            scale = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / top
            small = ((weight / scale).round() if dtype == torch.int8 else weight / scale).to(dtype)
            weight.copy_(small.float() * scale)
            layers.append(name.removesuffix(".weight"))
            tensors |= {name: small, f"{layers[-1]}.{scale_name}": scale}
    return tensors, layers


def save_gguf(path, architecture, tensors, heads=None):
    writer = gguf.GGUFWriter(path, architecture)
    if heads:
        writer.add_head_count(heads[0])
        writer.add_head_count_kv(heads[1])
    for name, value in tensors.items():
        is_packed = isinstance(value, np.ndarray)
        kind = gguf.GGMLQuantizationType.Q8_0 if is_packed else None
        writer.add_tensor(name, value if is_packed else value.contiguous().numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_names(tensors, architecture):
    """By gguf's own table, which llama.cpp's converter uses."""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, 40)
    return {
        names.get_name(name, (".weight", ".bias")): value
        for name, value in tensors.items()
        if not name.startswith(("visual.", "spiece"))
    }


def mmproj(model):
    """Qwen2.5-VL's vision tower, as llama.cpp's converter splits it."""
    own = {name: value for name, value in text(model).items() if name.startswith("visual.")}
    first, second = own.pop("visual.patch_embed.proj.weight").unbind(2)
    for name in [name for name in own if ".qkv." in name]:
        own |= {
            name.replace("qkv", part): one for part, one in zip("qkv", own.pop(name).chunk(3), strict=True)
        }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4)
    tensors = {names.get_name(name, (".weight", ".bias")): value for name, value in own.items()}
    return tensors | {"v.patch_embd.weight": first, "v.patch_embd.weight.1": second}
