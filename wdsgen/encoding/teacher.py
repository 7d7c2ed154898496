"""Images to a teacher's features, one for each cell of the latent grid."""

from typing import Any

import torch
from torch.nn.functional import interpolate

from wdsgen.encoding.model import Model
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.pretrained import Pretrained, library
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

# ImageNet's, which every DINO was trained with.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_KINDS = ("dinov2", "dinov2_with_registers", "dinov3_vit")


class Teacher(Model):
    option = "teacher"
    replaces = ("teacher",)

    def __init__(self, options: EncodeOptions) -> None:
        super().__init__(options)
        if self.config and self.config.get("model_type") not in _KINDS:
            raise WdsgenError(
                f"--teacher {self.files or type(self.given).__name__} is not a DINOv2 model. "
                "Give one such as facebook/dinov2-base, or pass a function in Python."
            )
        self._patch = self.config.get("patch_size", 14)

    def grid(self, size: Size) -> Size:
        """Its own grid, for a set without latents."""
        return max(round(size[0] / self._patch), 1), max(round(size[1] / self._patch), 1)

    def values(self, grid: Size) -> int:
        """About how many numbers a sample takes."""
        return grid[0] * grid[1] * self.config.get("hidden_size", 768)

    def __call__(self, pixels: torch.Tensor, grid: Size | None) -> dict[str, torch.Tensor]:
        device, dtype = self.placement
        images = pixels.to(device, non_blocking=True) / 255
        if self.config:
            return {"teacher": self._encode(images, grid or self.grid((images.shape[3], images.shape[2])))}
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
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))
        tokens = self.loaded(pixel_values=((images - mean) / std).to(self.placement[1]))["last_hidden_state"]
        return tokens[:, -grid[0] * grid[1] :]  # the class token and any registers lead

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        return files.load_weights(library("transformers").AutoModel, dtype=dtype)


def _resized(maps: torch.Tensor, size: Size) -> torch.Tensor:
    return interpolate(maps, (size[1], size[0]), mode="bicubic", antialias=True)
