"""The conditions that Wan's image-to-video models get from a clip's first frame, and from its last."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from wdsgen.encoding.models.base import Model, identify
from wdsgen.encoding.models.contents import settings_of
from wdsgen.encoding.models.pipeline import Pipeline
from wdsgen.encoding.models.pretrained import Pretrained
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.errors import WdsgenError


def takes_last_frame(options: EncodeOptions) -> bool:
    """Whether a clip's last frame is a condition too. A choice that the model cannot follow is refused."""
    pipeline, is_asked_for = options.model, options.last_frame
    # Wan 2.1 FLF2V has a position embedding for the tokens of two pictures.
    if pipeline and pipeline.denoiser.get("pos_embed_seq_len"):
        if is_asked_for is False:
            raise WdsgenError(f"--model {pipeline} always takes a last frame too. Pass --last-frame.")
        return True
    if not is_asked_for:
        return False
    # The 5B model's pipeline ignores a last frame, and Wan 2.1's other denoisers fail on its embedding.
    is_image_to_video = pipeline and pipeline.family.takes_first_frame and not pipeline.is_wan_5b
    if not is_image_to_video or _has_image_encoder(pipeline):
        what = f"--model {pipeline}" if pipeline else "--vae alone"
        raise WdsgenError(
            f"{what} takes no last frame. Pass --no-last-frame, or give Wan 2.1 FLF2V or "
            "Wan 2.2 A14B image-to-video as --model."
        )
    return True


def _has_image_encoder(pipeline: Pipeline) -> bool:
    return bool(pipeline.denoiser.get("image_dim", pipeline.has("image_encoder")))


class Conditions:
    """Makes `condition`, and for Wan 2.1 `image_embeds`, as `WanImageToVideoPipeline` does."""

    def __init__(
        self, options: EncodeOptions, pipeline: Pipeline, frame_factor: int, has_last_frame: bool
    ) -> None:
        self._has_last_frame = has_last_frame
        self._is_single_frame = pipeline.is_wan_5b
        self._mask_channels = 0 if self._is_single_frame else frame_factor
        self._image_encoder = _ImageEncoder(options, pipeline) if _has_image_encoder(pipeline) else None

    def describe(self) -> dict[str, Any]:
        about: dict[str, Any] = {"condition": "first frame" if self._is_single_frame else "masked clip"}
        if self._has_last_frame:
            about["last_frame"] = True
        if self._image_encoder:
            about["image_encoder"] = self._image_encoder.describe()
        return about

    def contents(self) -> list[str | None]:
        """The identities of the models that it runs beside the VAE."""
        return [self._image_encoder.identity()] if self._image_encoder else []

    def values(self, channels: int, frames: int, cells: int) -> int:
        """Roughly how many numbers the conditions take, beside latents of this shape."""
        condition = (channels + self._mask_channels) * (1 if self._is_single_frame else frames) * cells
        pictures = 2 if self._has_last_frame else 1
        return condition + (pictures * self._image_encoder.values() if self._image_encoder else 0)

    def __call__(
        self, pixels: torch.Tensor, clips: torch.Tensor, encode: Callable[[torch.Tensor], torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The conditions of a batch, by batch key.

        Args:
            pixels: The clips as uint8 [B,3,T,H,W].
            clips: The same clips, scaled to -1..1.
            encode: Runs the VAE on clips, and returns the normalised mean of their latents.
        """
        if self._is_single_frame:
            condition = encode(clips[:, :, :1])
        else:
            # The VAE carries the first frame into the grey frames, so the target's latents cannot be reused.
            held = torch.zeros_like(clips)
            held[:, :, 0] = clips[:, :, 0]
            if self._has_last_frame:
                held[:, :, -1] = clips[:, :, -1]
            latents = encode(held)
            mask = latents.new_zeros(len(latents), self._mask_channels, *latents.shape[2:])
            mask[:, :, 0] = 1
            if self._has_last_frame:  # each channel stands for one of the frames that a latent frame covers
                mask[:, -1, -1] = 1
            condition = torch.cat([mask, latents], dim=1)
        conditions = {"condition": condition}
        if self._image_encoder:
            embeds = self._image_encoder(pixels[:, :, 0])
            if self._has_last_frame:
                embeds = torch.stack([embeds, self._image_encoder(pixels[:, :, -1])], dim=1)
            conditions["image_embeds"] = embeds
        return conditions


class _ImageEncoder(Model):
    """Wan 2.1's CLIP vision model, with its processor."""

    option = "image_encoder"

    def __init__(self, options: EncodeOptions, pipeline: Pipeline) -> None:
        super().__init__(options, pipeline.part(self.option))
        self._pipeline, self._given_processor = pipeline, pipeline.part("image_processor")

    def describe(self) -> dict[str, Any]:
        processor = self._given_processor
        about = identify(processor) if isinstance(processor, Pretrained) else processor.to_dict()
        return super().describe() | {"processor": about}

    def _contents(self) -> list[Any]:
        processor = self._given_processor
        config = processor.config if isinstance(processor, Pretrained) else processor.to_dict()
        return [*super()._contents(), settings_of(config)]

    def values(self) -> int:
        side = self.config.get("image_size", 224) // self.config.get("patch_size", 14)
        return (side**2 + 1) * self.config.get("hidden_size", 1280)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        pictures = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in frames]
        values = self._processor(images=pictures, return_tensors="pt")["pixel_values"].to(*self.placement)
        return self.loaded(pixel_values=values, output_hidden_states=True).hidden_states[-2]

    @cached_property
    def _processor(self) -> Any:
        given = self._given_processor
        return given.load(self._pipeline.class_of("image_processor")) if self.files else given

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        return files.load_weights(self._pipeline.class_of(self.option), dtype=dtype)
