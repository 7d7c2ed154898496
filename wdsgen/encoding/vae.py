"""Images to latents."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch.nn.functional import pixel_unshuffle

from wdsgen.encoding import scaling
from wdsgen.encoding.model import Model
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.pretrained import Pretrained, library, vae_factor
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError


class Vae(Model):
    """The VAE that `--vae` names, or else that of `--model`. Under `--model`, the family's rules apply."""

    option = "vae"
    replaces = ("latents", "latents_std")

    def __init__(self, options: EncodeOptions) -> None:
        self._family = None if options.model is None else options.model.family
        if options.vae is None:
            super().__init__(options, options.model.part("vae"), options.model.family.vae_dtype)
        else:
            super().__init__(options, options.vae)
        if self.files:
            _require_diffusers(self.files)
        if self._family and not self.config:
            raise WdsgenError("With model=, vae must be a diffusers VAE, whose config gives its scaling.")
        self._fold = self._family.patch if self._family and self._family.folds_patches else 1
        self._stores_std = self._family is None or self._family.stores_std
        factor = vae_factor(self.config)
        self.cell_size = factor and factor * self._fold
        """The side in pixels of one cell of the stored latents. None where the config does not tell."""
        for size in options.sizes:
            self._check_size(size, factor or 1)

    def _check_size(self, size: Size, factor: int) -> None:
        if "encoder_input_size" in self.config and size[0] != size[1]:
            raise WdsgenError(
                f"An RAE would squash {size[0]}×{size[1]} to a square. Give one side as --size."
            )
        patch = self._family.patch if self._family else 1
        if size[0] % (factor * patch) or size[1] % (factor * patch):
            patches = f", the denoiser takes patches of {patch}×{patch} cells" if patch > 1 else ""
            raise WdsgenError(
                f"The VAE shrinks images {factor} times{patches}, and {size[0]}×{size[1]} does not divide by "
                f"that. Choose sides that are multiples of {factor * patch}."
            )

    def grid(self, size: Size) -> Size:
        """The latent grid to expect, for sizing shards."""
        return size[0] // (self.cell_size or 8), size[1] // (self.cell_size or 8)

    def values(self, size: Size) -> int:
        """About how many numbers a sample takes."""
        if side := self.config.get("encoder_input_size"):  # an RAE resizes every image to it
            return (side // self.config["encoder_patch_size"]) ** 2 * self.config["encoder_hidden_size"]
        width, height = self.grid(size)
        channels = (latent_channels(self.config) or 4) * self._fold**2
        has_std = self._stores_std and "KL" in self.config.get("_class_name", "KL")
        return width * height * channels * (2 if has_std else 1)

    def describe(self) -> dict[str, Any]:
        family = {"family": self._family.name} if self._family else {}
        return super().describe() | family | self.options.describe_crops()

    def scaling(self) -> tuple[scaling.Factor, scaling.Factor]:
        """The scale and shift with which (latents − shift) × scale is what the denoiser takes."""
        if not self.config:
            return None, None
        if self._fold > 1 and not hasattr(self.loaded, "bn"):
            raise WdsgenError("--vae has none of FLUX.2's statistics. Name a FLUX.2 VAE, or leave it out.")
        # The loaded config has the defaults that older files leave out.
        return (self._family.normalise if self._family else scaling.from_config)(self.loaded)

    def __call__(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        device, dtype = self.placement
        pixels = pixels.to(device, non_blocking=True)
        images = (pixels / 255 if scaling.is_rae(self.loaded) else pixels / 127.5 - 1).to(dtype)
        output = self._encode(images) if self.config else self.loaded(images)
        return self._named(output, self.replaces, len(images))

    def _encode(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        is_video = is_video_vae(self.loaded)
        output = self.loaded.encode(images[:, :, None] if is_video else images)[0]
        if isinstance(output, torch.Tensor):
            moments = [output]
        else:
            moments = [output.mean, output.std] if self._stores_std else [output.mean]
        if is_video:
            moments = [moment[:, :, 0] for moment in moments]
        if self._fold > 1:
            moments = [pixel_unshuffle(moment, self._fold) for moment in moments]
        return tuple(moments)

    @cached_property
    def loaded(self) -> Any:
        vae = super().loaded
        # An SDXL pipeline that was loaded in float16 runs its VAE in float32 all the same.
        overflows = self._family is not None and self._family.vae_dtype == "float32" and not self.files
        if overflows and vae.dtype == torch.float16 and self.config.get("force_upcast"):
            return deepcopy(vae).float()
        return vae

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        return load_vae(files, dtype)


def load_vae(files: Pretrained, dtype: torch.dtype) -> Any:
    _require_diffusers(files)
    name = files.config["_class_name"]
    kind = getattr(library("diffusers"), name, None)
    if not hasattr(kind, "encode"):
        raise WdsgenError(
            f"{files.flag} {files} is a {name}, which is no VAE that this diffusers knows. "
            "Name a VAE, upgrade diffusers, or pass a callable in Python."
        )
    return files.load_weights(kind, torch_dtype=dtype)


def is_video_vae(vae: Any) -> bool:
    """Such a VAE, as Qwen-Image has, takes an image as a clip of one frame."""
    return isinstance(getattr(vae.encoder, "conv_in", None), torch.nn.Conv3d)


def latent_channels(config: Mapping[str, Any]) -> int | None:
    return config.get("latent_channels") or config.get("z_dim")


def _require_diffusers(files: Pretrained) -> None:
    if "_class_name" not in files.config:
        raise WdsgenError(
            f"{files.flag} {files} is not a diffusers model. Give a VAE, or a pipeline with one."
        )
