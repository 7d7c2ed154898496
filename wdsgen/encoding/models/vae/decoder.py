"""Normalised latents back to pictures and clips, for the `--vae` of `preview` and `browse`."""

from contextlib import suppress

import numpy as np
import torch

from wdsgen.encoding.models.devices import default_device, free_memory, is_out_of_memory
from wdsgen.encoding.models.families.registry import family_named, family_of
from wdsgen.encoding.models.files.opening import open_pipeline
from wdsgen.encoding.models.files.sections import is_file
from wdsgen.encoding.models.pipeline import find_index
from wdsgen.encoding.models.pretrained import Pretrained
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.models.vae.encoder import by_channel, is_video_vae, latent_channels, load_vae
from wdsgen.encoding.models.vae.folding import unfold
from wdsgen.encoding.models.vae.strides import clip_rule, vae_factor
from wdsgen.encoding.models.vae.tiling import Tiles
from wdsgen.encoding.models.weights import Weights
from wdsgen.encoding.remembered import pipeline_of
from wdsgen.format.manifest import Manifest
from wdsgen.runtime.errors import WdsgenError, cause_of, warn


class LatentDecoder:
    """Decodes a denoiser's input as the VAE's pipeline would.

    It undoes the VAE's normalisation and not the set's, so that a set with a wrong scale looks wrong.

    Args:
        name: A VAE or a pipeline, as a folder or a hub name.
        channels: The number of channels of the latents to be decoded.
        made_by: The name of the family that made the set. Families that share a VAE fold it differently.
        model: The pipeline that made the set. A single file as `name` takes its config.
    """

    def __init__(
        self, name: str, channels: int, made_by: str | None = None, model: str | None = None
    ) -> None:
        if not is_file(name):
            self._files = Pretrained.find("--vae", name, ["vae", "."])
        elif made_by:
            self._files = open_pipeline(model or made_by, name)[1]
        else:
            raise WdsgenError(
                f"--vae {name} is a single file, and the set names no family whose config it could take. "
                "Give the VAE's diffusers folder or hub name."
            )
        self._device, self._tiles = default_device(), Tiles()
        self._vae = Weights(self._device).add(load_vae(self._files, torch.float32), self._files).eval()
        self._is_folded = hasattr(self._vae, "bn") and channels == self._vae.bn.num_features
        vae_channels = latent_channels(self._vae.config)
        if not self._is_folded and vae_channels not in (None, channels):
            raise WdsgenError(
                f"--vae {self._files} has latents of {vae_channels} channels, and the set's have {channels}. "
                "Name the VAE that made the set."
            )
        self._family = family_named(made_by) if self._is_folded or is_file(name) else None
        with suppress(WdsgenError):  # a VAE may come without a pipeline
            self._family = self._family or family_of(find_index("--vae", name).config.get("_class_name"))
        self.scale, self.shift = self._rule()(self._vae)

    def _rule(self) -> scaling.Scaling:
        family = self._family
        if self._is_folded:
            return family.normalise if family and family.folds_patches else scaling.batch_norm
        if hasattr(self._vae, "bn"):
            # `encode --vae` stores FLUX.2's latents as the VAE gives them, and `--model` folds them.
            return scaling.from_config
        return family.normalise if family else scaling.from_config

    def agrees_with(self, scale: scaling.Factor, shift: scaling.Factor) -> bool:
        """Whether a set's scale and shift are this VAE's, up to the rounding of 16-bit weights."""
        pairs = ((scale or 1, self.scale or 1), (shift or 0, self.shift or 0))
        return all(np.allclose(given, expected, rtol=0.01, atol=1e-4) for given, expected in pairs)

    @torch.inference_mode()
    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        """From one sample's latents [C,h,w] to uint8 pixels [3,H,W], or from [C,t,h,w] to [3,T,H,W]."""
        values = latents[None].float().to(self._device)
        values = values / by_channel(self.scale or 1, values) + by_channel(self.shift or 0, values)
        if self._is_folded:
            values = unfold(values, 2, bool(self._family and self._family.folds_channels_last))
        adds_frame = is_video_vae(self._vae) and values.ndim == 4
        # The later LTX decoders take a noise level, which their pipeline sets to 0.
        level = [values.new_zeros(1)] if self._vae.config.get("timestep_conditioning") else []
        try:
            image = self._decode_clip(values[:, :, None] if adds_frame else values, level)
        except (RuntimeError, ValueError) as error:
            raise WdsgenError(
                f"--vae {self._files} cannot decode latents of shape {list(latents.shape)}: "
                f"{cause_of(error)}. Name the VAE that made the set."
            ) from None
        image = image[:, 0] if adds_frame else image
        if scaling.takes_imagenet_pixels(self._vae.config):
            std, mean = (
                by_channel(one, image[None]) for one in (scaling.IMAGENET_STD, scaling.IMAGENET_MEAN)
            )
            image = image * std + mean
        elif not scaling.is_rae(self._vae):
            image = (image + 1) / 2
        if len(image) == 4:  # RGBA is shown on white, like any transparent picture
            image = torch.lerp(torch.ones_like(image[:3]), image[:3].clamp(0, 1), image[3:].clamp(0, 1))
        return (image.nan_to_num().clamp(0, 1) * 255).round().to("cpu", torch.uint8)

    def _decode_clip(self, values: torch.Tensor, level: list[torch.Tensor]) -> torch.Tensor:
        rule = clip_rule(self._vae.config)
        if rule and rule.first > 1 and values.shape[2] <= rule.latent_first:
            # A VAE of chunks decodes no less than a whole chunk, so the last latent frame is held.
            held = torch.arange(rule.latent_step + rule.latent_first).clamp(max=values.shape[2] - 1)
            return self._decode(values[:, :, held], level)[:, : rule.frames(values.shape[2])]
        return self._decode(values, level)

    def _decode(self, values: torch.Tensor, level: list[torch.Tensor]) -> torch.Tensor:
        """Whole if that fits the GPU, and otherwise in tiles."""
        stride = vae_factor(self._vae.config) or 1
        shape = (*values.shape[1:-2], values.shape[-2] * stride, values.shape[-1] * stride)
        while True:
            try:
                with self._tiles.applied(self._vae, shape) as vae:
                    return vae.decode(values, *level)[0][0].cpu()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if not self._tiles.shrink():
                raise WdsgenError(
                    f"The GPU has no room to decode a sample with --vae {self._files}. "
                    'Free its memory, or run on the CPU with CUDA_VISIBLE_DEVICES="".'
                )
            free_memory(self._device)


def decoder_for(name: str, manifest: Manifest, channels: int) -> LatentDecoder:
    """The named VAE as the decoder of a set's latents. It warns if the set has another scale or shift."""
    decoder = LatentDecoder(
        name, channels, manifest.models.get("vae", {}).get("family"), pipeline_of(manifest)
    )
    scale, shift = manifest.latent_scale, manifest.latent_shift
    if not decoder.agrees_with(scale, shift):
        warn(
            f"The set has latent scale {_brief(scale)} and shift {_brief(shift)}, and {name} has "
            f"{_brief(decoder.scale)} and {_brief(decoder.shift)}. Unless the latents were stored "
            "normalised, pass the VAE's scale and shift to sample_latents, or encode the set again."
        )
    return decoder


def _brief(factor: float | list[float] | None) -> str:
    if isinstance(factor, list):
        return f"[{factor[0]:.5g}, …]"
    return "none" if factor is None else f"{factor:.5g}"
