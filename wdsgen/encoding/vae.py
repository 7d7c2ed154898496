"""Images to latents."""

from typing import Any

import numpy as np
import torch

from wdsgen.encoding.model import Model
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.pretrained import Pretrained, library
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

_LEVELS = ("block_out_channels", "encoder_block_out_channels", "dim_mult")


class Vae(Model):
    option = "vae"
    replaces = ("latents", "latents_std", "teacher")

    def __init__(self, options: EncodeOptions) -> None:
        super().__init__(options)
        if self.files and "_class_name" not in self.config:
            raise WdsgenError(
                f"--vae {self.files} is not a diffusers model. Give a VAE, or a pipeline with one."
            )
        levels = next((self.config[name] for name in _LEVELS if self.config.get(name)), None)
        self._factor = 2 ** (len(levels) - 1) if levels else 8
        for width, height in options.sizes if levels else ():
            if width % self._factor or height % self._factor:
                raise WdsgenError(
                    f"The VAE shrinks images {self._factor} times, and {width}×{height} does not divide by "
                    f"that. Choose sides that are multiples of {self._factor}."
                )

    def grid(self, size: Size) -> Size:
        """The latent grid to expect, for sizing shards."""
        return size[0] // self._factor, size[1] // self._factor

    def values(self, size: Size) -> int:
        """About how many numbers a sample takes."""
        width, height = self.grid(size)
        channels = self.config.get("latent_channels") or self.config.get("z_dim") or 4
        return width * height * channels * (2 if "KL" in self.config.get("_class_name", "KL") else 1)

    def scaling(self) -> tuple[Any, Any]:
        """The scale and shift with which (latents − shift) × scale is what the diffusion model takes."""
        config = self.loaded.config if self.config else {}  # with the defaults that older files leave out
        scale, shift = config.get("scaling_factor"), config.get("shift_factor")
        # Pipelines whose VAE has these use them in place of the shift, and together with any scaling factor.
        if config.get("latents_mean") is not None and config.get("latents_std") is not None:
            scale = ((scale or 1) / np.ravel(config["latents_std"])).tolist()
            shift = np.ravel(config["latents_mean"]).tolist()
        return scale, shift

    def __call__(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        device, dtype = self.placement
        images = (pixels.to(device, non_blocking=True) / 127.5 - 1).to(dtype)
        output = self._encode(images) if self.config else self.loaded(images)
        return self._named(output, ("latents", "latents_std"), len(images))

    def _encode(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # A video VAE, such as Qwen-Image's, takes an image as one frame.
        is_video = isinstance(getattr(self.loaded.encoder, "conv_in", None), torch.nn.Conv3d)
        output = self.loaded.encode(images[:, :, None] if is_video else images)[0]
        moments = (output,) if isinstance(output, torch.Tensor) else (output.mean, output.std)
        return tuple(moment[:, :, 0] if is_video else moment for moment in moments)

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        name = self.config["_class_name"]
        kind = getattr(library("diffusers"), name, None)
        if not hasattr(kind, "encode"):
            raise WdsgenError(
                f"--vae {files} is a {name}, which is no VAE that this diffusers knows. "
                "Name a VAE, upgrade diffusers, or pass a callable in Python."
            )
        return files.load_weights(kind, torch_dtype=dtype)
