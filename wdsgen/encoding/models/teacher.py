"""Images to a teacher's features, with a token for each cell or patch of the latent grid."""

from typing import Any

import torch
from torch.nn.functional import interpolate

from wdsgen.encoding.models.base import Model
from wdsgen.encoding.models.pretrained import Pretrained, library
from wdsgen.encoding.models.vae.encoder import Vae
from wdsgen.encoding.models.vae.scaling import IMAGENET_MEAN, IMAGENET_STD
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

# ImageNet's statistics, for a model that has no image processor beside it.
_KINDS = ("dinov2", "dinov2_with_registers", "dinov3_vit")


class Teacher(Model):
    """The model that `--teacher` names, whose features a denoiser learns to match, as in REPA."""

    option = "teacher"
    replaces = ("teacher",)

    def __init__(self, options: EncodeOptions, vae: Vae | None = None) -> None:
        super().__init__(options, options.teacher)
        if self.config and self.config.get("model_type") not in _KINDS:
            raise WdsgenError(
                f"--teacher {self.files or type(self.given).__name__} is not a DINOv2 model. "
                "Give a model such as facebook/dinov2-base, or pass a function in Python."
            )
        self._patch = self.config.get("patch_size", 14)
        self._vae = vae
        self._mean, self._std = self._pixel_statistics()

    def _pixel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and std with which the model's image processor normalises pixels."""
        name = str(self.files or self.config.get("_name_or_path") or "")
        files = (
            Pretrained.find_or_none("--teacher", name, ["."], "preprocessor_config.json") if name else None
        )
        processor = files.config if files else {}
        if not processor.get("do_normalize", True):
            return [0.0], [1.0]
        return processor.get("image_mean", list(IMAGENET_MEAN)), processor.get(
            "image_std", list(IMAGENET_STD)
        )

    def grid(self, size: Size, latent_grid: Size | None) -> Size:
        """The width and height in tokens, for an image of `size`. Without latents, a token is a patch."""
        width, height = latent_grid or (max(round(side / self._patch), 1) for side in size)
        patch = self.options.teacher_patch
        if width % patch or height % patch:
            raise WdsgenError(
                f"A grid of {width}×{height} does not divide into patches of {patch}×{patch}. "
                "Change --teacher-patch, or the images' size."
            )
        return width // patch, height // patch

    def values(self, size: Size) -> int:
        """Roughly how many numbers are stored for an image of this size."""
        width, height = self._vae.grid(size) if self._vae else (side // self._patch for side in size)
        return width * height // self.options.teacher_patch**2 * self.config.get("hidden_size", 768)

    def describe(self) -> dict[str, Any]:
        about = super().describe() | self.options.describe_crops()
        about["teacher_patch"] = self.options.teacher_patch
        if self.config:
            about |= {"image_mean": self._mean, "image_std": self._std}
        if self._vae:
            # Only the VAE's grid matters. If its config does not give that, describe the whole VAE.
            about["latent_cell"] = self._vae.cell_size or self._vae.describe()
        return about

    def _contents(self) -> list[Any]:
        contents = super()._contents()
        if self._vae and not self._vae.cell_size:  # the grid is whatever that VAE makes it
            contents.append(self._vae.identity())
        return contents

    def __call__(self, pixels: torch.Tensor, latent_grid: Size | None) -> dict[str, torch.Tensor]:
        device, dtype = self.placement
        images = pixels.to(device, non_blocking=True) / 255
        size = images.shape[3], images.shape[2]
        if self.config:
            return {"teacher": self._encode(images, self.grid(size, latent_grid))}
        # Without latents, a callable's features stay on whatever grid it gives them.
        grid = self.grid(size, latent_grid) if latent_grid or self.options.teacher_patch > 1 else None
        features = self._named(self.loaded(images.to(dtype)), ("teacher",), len(images))["teacher"]
        if features.ndim == 4:
            if grid and features.shape[2:] != grid[::-1]:
                features = _resized(features.float(), grid).to(features.dtype)
            features = features.flatten(2).transpose(1, 2)
        if features.ndim != 3 or (grid and features.shape[1] != grid[0] * grid[1]):
            cells = f" for a latent grid of {grid[0]}×{grid[1]}" if grid else ""
            raise WdsgenError(
                f"The teacher gave shape {list(features.shape)}{cells}. "
                "It must give [B, H·W, F], or a map [B, F, h, w] of any size."
            )
        return {"teacher": features}

    def _encode(self, images: torch.Tensor, grid: Size) -> torch.Tensor:
        # With a patch for each cell, no feature has to be interpolated.
        images = _resized(images, (grid[0] * self._patch, grid[1] * self._patch))
        mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in (self._mean, self._std))
        tokens = self.loaded(pixel_values=((images - mean) / std).to(self.placement[1]))["last_hidden_state"]
        return tokens[:, -grid[0] * grid[1] :]  # the class token and any registers come first

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        return files.load_weights(library("transformers").AutoModel, dtype=dtype)


def _resized(maps: torch.Tensor, size: Size) -> torch.Tensor:
    source = maps.cpu() if maps.is_mps else maps  # Apple's GPU lacks this filter in most versions of torch
    return interpolate(source, (size[1], size[0]), mode="bicubic", antialias=True).to(maps.device)
