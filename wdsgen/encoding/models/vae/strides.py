"""How much a diffusers VAE shrinks pictures and clips, read from its config so that no weights are needed."""

import math
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

_LEVELS = ("block_out_channels", "encoder_block_out_channels")
_FRAME_RATIOS = ("temporal_compression_ratio", "temporal_compress_times")


def vae_factor(config: Mapping[str, Any]) -> int | None:
    """How many times the VAE shrinks each side of a picture. None if the config does not say."""
    if ratio := config.get("spatial_compression_ratio"):
        return int(ratio)
    if steps := config.get("spatial_expansions") or config.get("spatial_downsample_factors"):
        return int(math.prod(steps))
    # LTX and Wan 2.2 fold patches of pixels into channels before their first level.
    if config.get("spatio_temporal_scaling"):
        return int(config.get("patch_size", 4) * 2 ** _ltx_halvings(config, ignoring="temporal"))
    if levels := config.get("dim_mult"):
        return int((config.get("patch_size") or 1) * 2 ** (len(levels) - 1))
    levels = next((config[name] for name in _LEVELS if config.get(name)), None)
    return 2 ** (len(levels) - 1) if levels else None


def frame_factor(config: Mapping[str, Any]) -> int | None:
    """How many frames after a clip's first make one latent frame. None for a VAE of still pictures."""
    if ratio := next((config[name] for name in _FRAME_RATIOS if config.get(name)), None):
        return int(ratio)
    if steps := config.get("temporal_expansions") or config.get("temporal_downsample_factors"):
        return int(math.prod(steps))
    if config.get("spatio_temporal_scaling"):
        return int(config.get("patch_size_t", 1) * 2 ** _ltx_halvings(config, ignoring="spatial"))
    if halvings := config.get("temperal_downsample"):  # diffusers spells it so
        return int(2 ** sum(halvings))
    if "spatial_group_norm" in config:  # Magvit
        return int(2 ** (len(config["block_out_channels"]) - 2))
    return None


def _ltx_halvings(config: Mapping[str, Any], ignoring: str) -> int:
    """How many of the VAE's levels halve their input, not counting levels of the kind `ignoring`."""
    kinds = chain(config.get("downsample_type") or (), repeat("conv"))
    return sum(
        shrinks and kind != ignoring
        for shrinks, kind in zip(config["spatio_temporal_scaling"], kinds, strict=False)
    )
