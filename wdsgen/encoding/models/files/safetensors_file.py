"""The tensors of a .safetensors file, with the scales of its 8-bit weights applied."""

import json
import math
import os
import re
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.encoding.models.files.stored import CUT, Span, Stored, Tensors, UnusableError, count, in_rows
from wdsgen.encoding.models.pretrained import library

_FLOATS = {"F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_SMALL = {"F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1), "I8": ("int8", 1)}
_TYPES = _FLOATS | _SMALL | {"I64": ("int64", 8)}
_FORMATS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8_tensorwise": "I8"}
_HARMLESS_SETTINGS = {"format", "full_precision_matrix_mult", "orig_dtype", "per_row", "convrot_groupsize"}
_SCALES = ("scale_weight", "weight_scale")
_BOOKKEEPING = {*_SCALES, "scale_input", "input_scale", "comfy_quant", "scaled_fp8"}
"""Input scales serve only arithmetic in 8 bits."""
_OTHER_PACKINGS = {
    "nvfp4": r"\.(weight_scale_2|pre_quant_scale)$",
    "bitsandbytes": r"\.(weight\.(absmax|quant_map|quant_state\..*)|SCB)$",
    "GPTQ or AWQ": r"\.qweight$",
    "blocks or zero points": r"\.(weight_scale_inv|weight_zero_point|weight_packed)$",
}
_NEVER_SCALED = re.compile("embed|shared|relative_attention_bias|lm_head|text_projection")
_LONGEST_HEADER = 100_000_000


def read_safetensors(path: str) -> tuple[Tensors, dict[str, Any]]:
    """The tensors as they are stored, and by layer what the header says of their packing."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(min(length, _LONGEST_HEADER))
    try:
        header = json.loads(text)
        about = json.loads((header.pop("__metadata__", None) or {}).get("_quantization_metadata", "{}"))
        tensors = {name: _tensor(path, 8 + length, entry) for name, entry in header.items()}
        return tensors, dict(about.get("layers", {}))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UnusableError(CUT) from None


def _tensor(path: str, start: int, entry: dict[str, Any]) -> Stored:
    (first, last), kind, shape = entry["data_offsets"], entry["dtype"], tuple(map(int, entry["shape"]))
    span = Span(path, start + first, last - first)
    if not 0 <= first <= last <= os.path.getsize(path) - start:
        raise UnusableError(CUT)
    if kind not in _TYPES:
        return Stored(shape, kind, (span,), packing=f"values of type {kind}")
    if span.size != math.prod(shape) * _TYPES[kind][1]:
        raise UnusableError(CUT)
    return in_rows(span, shape, kind, lambda piece, _: _values(piece, kind))


def _values(piece: np.ndarray, kind: str) -> Any:
    torch = library("torch")
    return torch.from_numpy(piece).view(getattr(torch, _TYPES[kind][0]))


def with_scales(tensors: Tensors, layers: dict[str, Any]) -> Tensors:
    """One model's true weights, without the tensors that only say how they are packed."""
    endings = {name: name.rpartition(".")[2] for name in tensors}
    for packing, pattern in _OTHER_PACKINGS.items():
        if any(re.search(pattern, name) for name in tensors):
            return {name: replace(tensor, packing=packing) for name, tensor in tensors.items()}
    has_scales = not {*_SCALES, "scaled_fp8"}.isdisjoint(endings.values())
    true = {name: tensor for name, tensor in tensors.items() if endings[name] not in _BOOKKEEPING}
    for name, tensor in true.items():
        layer = name.removesuffix(".weight")
        scale = next((tensors[key] for one in _SCALES if (key := f"{layer}.{one}") in tensors), None)
        settings = _settings(tensors.get(f"{layer}.comfy_quant")) or layers.get(layer)
        is_matrix = len(tensor.shape) == 2 and not _NEVER_SCALED.search(name)
        needs_scale = tensor.kind == "I8" or bool(
            settings or (tensor.kind in _SMALL and has_scales and is_matrix)
        )
        if packing := _unknown_packing(tensor, scale, settings) or tensor.packing or "":
            true[name] = replace(tensor, packing=packing)
        elif scale:
            true[name] = _scaled(tensor, scale)
        elif needs_scale:
            true[name] = replace(tensor, packing=f"8 bits, without the scale of {layer}")
    return true


def _settings(stored: Stored | None) -> Any:
    if stored is None:
        return None
    try:
        return json.loads(b"".join(piece.tobytes() for piece in stored.spans[0].pieces()))
    except ValueError:
        raise UnusableError(CUT) from None


def _unknown_packing(weight: Stored, scale: Stored | None, settings: Any) -> str | None:
    if settings:
        settings = settings if isinstance(settings, dict) else {"format": settings}
        if _FORMATS.get(str(settings.get("format"))) != weight.kind:
            return str(settings.get("format"))
        if unknown := [name for name in settings if settings[name] and name not in _HARMLESS_SETTINGS]:
            return str(unknown[0])
    if scale is None:
        return None
    is_by_row = len(weight.shape) > 1 and scale.shape[:1] == weight.shape[:1] == (count(scale),)
    return None if scale.kind in _FLOATS and (count(scale) == 1 or is_by_row) else "scaled blocks"


def _scaled(weight: Stored, scale: Stored) -> Stored:
    def expand(piece: np.ndarray, rows: slice) -> Any:
        factors = scale.read(library("torch").float32).view(-1, 1)
        factors = factors[rows] if len(factors) > 1 else factors
        return _values(piece, weight.kind).float().view(len(factors), -1) * factors

    scaled = in_rows(weight.spans[0], weight.shape, weight.kind, expand)
    return replace(scaled, spans=weight.spans + scale.spans)
