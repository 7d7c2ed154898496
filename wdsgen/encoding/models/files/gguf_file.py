"""The tensors of a GGUF file, under transformers' names and without llama.cpp's changes to their values."""

from functools import partial
from typing import Any

import numpy as np

from wdsgen.encoding.models.files.stored import (
    CUT,
    Span,
    Stored,
    Tensors,
    UnusableError,
    combined,
    in_rows,
    renamed,
)
from wdsgen.encoding.models.pretrained import library

_T5 = (
    (r"^token_embd", "shared"),
    (r"^dec\.", "decoder."),
    (r"^output\.", "lm_head."),
    (r"^enc\.output_norm", "encoder.final_layer_norm"),
    (r"^enc\.blk", "encoder.block"),
    (r"\.attn_([qkvo])\.", r".layer.0.SelfAttention.\1."),
    (r"\.attn_rel_b", ".layer.0.SelfAttention.relative_attention_bias"),
    (r"\.attn_norm", ".layer.0.layer_norm"),
    (r"\.ffn_norm", ".layer.1.layer_norm"),
    (r"\.ffn_gate", ".layer.1.DenseReluDense.wi_0"),
    (r"\.ffn_down", ".layer.1.DenseReluDense.wo"),
)
_LANGUAGE = (
    (r"^token_embd", "embed_tokens"),
    (r"^output_norm", "norm"),
    (r"^output\.", "lm_head."),
    (r"^blk", "layers"),
    (r"\.attn_([qkv])\.", r".self_attn.\1_proj."),
    (r"\.attn_([qk])_norm", r".self_attn.\1_norm"),
    (r"\.attn_output", ".self_attn.o_proj"),
    (r"\.attn_norm", ".input_layernorm"),
    (r"\.ffn_(gate|up|down)\.", r".mlp.\1_proj."),
    (r"\.ffn_norm", ".post_attention_layernorm"),
)
_GEMMA = (
    (r"\.ffn_norm", ".pre_feedforward_layernorm"),
    (r"\.post_attention_norm", ".post_attention_layernorm"),
    (r"\.post_ffw_norm", ".post_feedforward_layernorm"),
)
_VISION = (
    (r"^v\.blk", "visual.blocks"),
    (r"^v\.patch_embd", "visual.patch_embed.proj"),
    (r"\.attn_qkv", ".attn.qkv"),
    (r"\.attn_out", ".attn.proj"),
    (r"\.ln([12])", r".norm\1"),
    (r"^mm\.", "visual.merger.mlp."),
    (r"^v\.post_ln", "visual.merger.ln_q"),
    (r"\.ffn_(gate|up|down)\.", r".mlp.\1_proj."),
)
_INTERLEAVED = ("llama", "mistral3")
_PLAIN = ("qwen2", "qwen3", "qwen2vl", "qwen3vl")


def read_gguf(path: str) -> tuple[Tensors, str]:
    """The tensors, and llama.cpp's name for the model's architecture."""
    try:
        reader = library("gguf").GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError):
        raise UnusableError(f"{CUT}, or upgrade gguf if it has a new type of values") from None

    def setting(name: str) -> Any:
        return reader.fields[name].contents() if name in reader.fields else None

    tensors = {}
    for one in reader.tensors:
        shape = setting(f"comfy.gguf.orig_shape.{one.name}") or one.shape[::-1]
        tensors[one.name] = _tensor(
            Span(path, int(one.data_offset), int(one.n_bytes)), one, tuple(map(int, shape))
        )
    kind = str(setting("general.architecture"))
    if "v.patch_embd.weight" in tensors:
        return _vision(tensors), kind
    if "enc.output_norm.weight" in tensors:
        up = "wi_1" if "enc.blk.0.ffn_gate.weight" in tensors else "wi"
        return renamed(tensors, [*_T5, (r"\.ffn_up", f".layer.1.DenseReluDense.{up}")]), kind
    if "token_embd.weight" not in tensors:
        return tensors, kind  # it was not made by llama.cpp, and has the original names
    if kind in ("gemma2", "gemma3"):  # llama.cpp stores its norms with their 1 added
        tensors |= {name: one.changed(lambda x: x - 1) for name, one in tensors.items() if "norm." in name}
        tensors = renamed(tensors, _GEMMA)
    elif kind in _INTERLEAVED:
        heads = setting(f"{kind}.attention.head_count")
        for part, number in (("q", heads), ("k", setting(f"{kind}.attention.head_count_kv") or heads)):
            change = partial(_in_halves, heads=number)
            tensors |= {
                name: one.changed(change) for name, one in tensors.items() if f".attn_{part}." in name
            }
    elif kind not in _PLAIN:
        raise UnusableError(f"is a GGUF of a {kind}, which wdsgen cannot read. Give a .safetensors file")
    tensors.pop("rope_freqs.weight", None)
    return renamed(tensors, _LANGUAGE), kind


def _tensor(span: Span, about: Any, shape: tuple[int, ...]) -> Stored:
    gguf, kind, stored_shape = library("gguf"), about.tensor_type, tuple(map(int, about.shape[::-1]))

    def expand(piece: np.ndarray, _: slice) -> Any:
        return library("torch").from_numpy(gguf.dequantize(piece, kind))

    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return Stored(shape, kind.name, (span,), packing=f"values of type {kind.name}")
    tensor = in_rows(span, stored_shape, kind.name, expand)
    return tensor if shape == stored_shape else tensor.changed(lambda values: values, shape)


def _in_halves(weight: Any, heads: int) -> Any:
    """llama.cpp puts the two rows of each rotary pair side by side. transformers has them in two halves."""
    return weight.unflatten(0, (heads, -1, 2)).transpose(1, 2)


def _vision(tensors: Tensors) -> Tensors:
    """Qwen2.5-VL's vision tower from an mmproj file, in which llama.cpp has split some tensors."""
    torch = library("torch")
    if second := tensors.pop("v.patch_embd.weight.1", None):
        frames, shape = [tensors["v.patch_embd.weight"], second], (*second.shape[:2], 2, *second.shape[2:])
        tensors["v.patch_embd.weight"] = combined(frames, lambda *both: torch.stack(both, 2), shape)
    for name in [name for name in tensors if ".attn_q." in name]:
        names = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        if all(one in tensors for one in names):
            parts = [tensors.pop(one) for one in names]
            shape = (3 * parts[0].shape[0], *parts[0].shape[1:])
            tensors[name.replace("attn_q", "attn_qkv")] = combined(parts, lambda *qkv: torch.cat(qkv), shape)
    return renamed(tensors, _VISION)
