"""Finding out how a modular pipeline normalises latents, by watching its VAE block encode a picture."""

import copy
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsgen.encoding.models.pretrained import library, quiet
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.models.vae.folding import fold
from wdsgen.runtime.errors import WdsgenError, cause_of

_SIDE = 128
_COLOUR = (230, 40, 150)
_RULES = (scaling.from_config, scaling.scale_and_shift, scaling.channel_statistics, scaling.scale_only)


def checked_scaling(class_name: str, is_folded: bool, vae: Any) -> tuple[scaling.Factor, scaling.Factor]:
    """The scale and shift that give what the pipeline's own VAE block gives. Without any, it is an error."""
    try:
        pixels, raw, expected = _watch(class_name, vae)
    except Exception as error:  # a block that we have never seen may raise anything
        raise _refusal(class_name, f"its VAE block fails on a lone picture ({cause_of(error)})") from None
    colour = torch.tensor(_COLOUR) / 127.5 - 1
    if not torch.allclose(pixels[0, :3].flatten(1), colour[:, None], atol=0.02):
        raise _refusal(class_name, "its VAE block does not scale pixels to -1..1")
    raw = fold(raw, 2, channels_last=False) if is_folded else raw
    # In 16 bits, the block's own arithmetic is only this exact.
    tolerance = 1e-4 if vae.dtype == torch.float32 else 0.02
    for rule in [scaling.batch_norm] if is_folded else _RULES:
        scale, shift = rule(vae)
        found = (raw[0].flatten(1).numpy().T - np.array(shift or 0)) * np.array(scale or 1)
        if expected.shape[:2] == raw.shape[:2] and expected.numel() == raw.numel():
            wanted = expected[0].flatten(1).numpy().T
            if np.allclose(found, wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).mean()):
                return scale, shift
    raise _refusal(class_name, "its VAE block normalises latents by an unknown rule")


def _watch(class_name: str, vae: Any) -> list[torch.Tensor]:
    """The pixels that the block hands its VAE, the VAE's latents, and what the block makes of those."""
    seen: list[torch.Tensor] = []

    def encode(pixels: torch.Tensor, *others: Any, **named: Any) -> Any:
        output = vae.encode(pixels, *others, **named)
        latents = output[0]
        if not isinstance(latents, torch.Tensor):
            latents.std = torch.zeros_like(latents.std)  # so that a block that samples gets the mean too
            latents = latents.mean
        seen[:] = pixels.clone(), latents.clone()
        return output

    watched = copy.copy(vae)
    watched.encode = encode
    kind = getattr(library("diffusers"), class_name)
    with quiet():
        block = getattr(library("diffusers"), kind.default_blocks_name)().sub_blocks["vae_encoder"]
        pipeline = kind(blocks=block)
        pipeline.update_components(vae=watched)
        vars(pipeline).setdefault("transformer", None)  # some pipelines' properties look at it
        given = {"image": Image.new("RGB", (_SIDE, _SIDE), _COLOUR), "height": _SIDE, "width": _SIDE}
        state = pipeline(**{one.name: given[one.name] for one in block.inputs if one.name in given})
    outputs = [state.get(one.name) for one in block.intermediate_outputs if one.name.endswith("latents")]
    output = next(one for one in outputs if one is not None)
    pixels, raw = seen
    return [one.float().cpu() for one in (pixels, raw, output[0] if isinstance(output, list) else output)]


def _refusal(class_name: str, fault: str) -> WdsgenError:
    return WdsgenError(f"wdsgen does not know {class_name}, and {fault}. {scaling.TEXT_ALONE}")
