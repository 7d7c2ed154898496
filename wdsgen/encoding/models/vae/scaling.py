"""The rules by which pipelines normalise a VAE's latents.

Each rule takes a loaded VAE and returns a scale and a shift, where the denoiser takes
(latents − shift) × scale. Both can be a number, a list with a number for each channel, or None.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wdsgen.runtime.errors import warn

Factor = float | list[float] | None
Scaling = Callable[[Any], tuple[Factor, Factor]]

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TEXT_ALONE = "Pass --only text, and make the latents in another run with --vae and no --model."


def scale_only(vae: Any) -> tuple[Factor, Factor]:
    return vae.config.get("scaling_factor"), None


def scale_and_shift(vae: Any) -> tuple[Factor, Factor]:
    return vae.config.get("scaling_factor"), vae.config.get("shift_factor")


def channel_statistics(vae: Any) -> tuple[Factor, Factor]:
    """Use the config's mean and std for each channel, if it has them, and its scaling factor."""
    if not _has_statistics(vae):
        return scale_only(vae)
    scale = (vae.config.get("scaling_factor") or 1) / np.ravel(vae.config["latents_std"])
    return scale.tolist(), np.ravel(vae.config["latents_mean"]).tolist()


def stored_statistics(vae: Any) -> tuple[Factor, Factor]:
    """LTX's mean and std for each channel, which are stored in the weights."""
    scale = (vae.config.get("scaling_factor") or 1) / vae.latents_std.cpu().double()
    return scale.tolist(), vae.latents_mean.tolist()


def batch_norm(vae: Any, eps: float | None = None) -> tuple[Factor, Factor]:
    """FLUX.2's statistics. They are in the weights, and apply after 2×2 cells are folded into channels."""
    std = (vae.bn.running_var.cpu().double() + (eps or vae.config["batch_norm_eps"])).sqrt()
    return (1 / std).tolist(), vae.bn.running_mean.tolist()


def from_config(vae: Any) -> tuple[Factor, Factor]:
    """The rule for a VAE of an unknown pipeline: use whatever statistics its config or weights have."""
    if is_rae(vae):
        return None, None
    if has_stored_statistics(vae):
        return stored_statistics(vae)
    channels = vae.config.get("latent_channels")
    if _has_statistics(vae) and channels and np.size(vae.config["latents_mean"]) > channels:
        warn(
            f"{type(vae).__name__} has statistics for each frame and channel, which sample_latents cannot "
            "apply. The set records no scaling, so normalise the latents in the trainer."
        )
        return None, None
    return channel_statistics(vae) if _has_statistics(vae) else scale_and_shift(vae)


def is_rae(vae: Any) -> bool:
    """Whether it is an `AutoencoderRAE`, which works on pixels in 0..1 and normalises its own latents."""
    return type(vae).__name__ == "AutoencoderRAE"


def takes_imagenet_pixels(config: Mapping[str, Any]) -> bool:
    """Whether it is MiniMax-H3's VAE, which works on pixels normalised by ImageNet's statistics."""
    return "token_drop" in config


def has_stored_statistics(vae: Any) -> bool:
    return {"latents_mean", "latents_std"} <= dict(vae.named_buffers(recurse=False)).keys()


def _has_statistics(vae: Any) -> bool:
    return vae.config.get("latents_mean") is not None and vae.config.get("latents_std") is not None
