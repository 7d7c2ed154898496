"""How much a diffusers VAE shrinks pictures and clips, read from its config so that no weights are needed."""

import math
from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any, NamedTuple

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


class ClipRule(NamedTuple):
    """A VAE makes `latent_step`·k + `latent_first` latent frames of `step`·k + `first` frames.

    It also takes a single frame.
    """

    step: int
    first: int = 1
    latent_step: int = 1
    latent_first: int = 1

    def latent_frames(self, frames: int) -> int:
        return 1 if frames == 1 else (frames - self.first) // self.step * self.latent_step + self.latent_first

    def frames(self, latent_frames: int) -> int:
        chunks = (latent_frames - self.latent_first) // self.latent_step
        return 1 if latent_frames == 1 else chunks * self.step + self.first


def clip_rule(config: Mapping[str, Any]) -> ClipRule | None:
    """The lengths of the clips that the VAE takes. None for a VAE of still pictures."""
    factor = frame_factor(config)
    if factor and "token_drop" in config:  # MiniMax-H3 encodes chunks, and drops the end of the last
        in_a_chunk = math.ceil(config["clip_length"] / factor)
        kept = in_a_chunk - config["token_drop"]
        return ClipRule(config["clip_length"], (kept - 1) * factor + 1, in_a_chunk, kept)
    return ClipRule(factor) if factor else None


def _ltx_halvings(config: Mapping[str, Any], ignoring: str) -> int:
    """How many of the VAE's levels halve their input, not counting levels of the kind `ignoring`."""
    kinds = chain(config.get("downsample_type") or (), repeat("conv"))
    return sum(
        shrinks and kind != ignoring
        for shrinks, kind in zip(config["spatio_temporal_scaling"], kinds, strict=False)
    )
