"""Pictures and clips to latents."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch

from wdsgen.encoding.models.base import Model
from wdsgen.encoding.models.pretrained import Pretrained, library
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.models.vae.audio import AudioVae
from wdsgen.encoding.models.vae.conditions import Conditions, takes_last_frame
from wdsgen.encoding.models.vae.folding import fold
from wdsgen.encoding.models.vae.strides import ClipRule, clip_rule, frame_factor, vae_factor
from wdsgen.encoding.models.vae.tiling import Tiles
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.references import SIDE
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError, cause_of


class Vae(Model):
    """The VAE that `--vae` names, or else the VAE of `--model`. Under `--model`, the family's rules apply."""

    option = "vae"
    replaces = ("latents", "latents_std")

    def __init__(self, options: EncodeOptions) -> None:
        self._family = None if options.model is None else options.model.family
        if self._family and (reason := self._family.why_no_latents):
            raise WdsgenError(f"wdsgen does not know {self._family.name}, and {reason}. {scaling.TEXT_ALONE}")
        if options.vae is None:
            super().__init__(options, options.model.part("vae"), options.model.family.vae_dtype)
        else:
            super().__init__(options, options.vae)
        if self.files:
            _require_diffusers(self.files)
        if self._family and not self.config and not self.absent:
            raise WdsgenError("With model=, vae must be a diffusers VAE, whose config gives its scaling.")
        self._fold = self._family.patch if self._family and self._family.folds_patches else 1
        self._stores_std = self._family is None or self._family.stores_std
        factor = self.absent.description.get("stride") if self.absent else vae_factor(self.config)
        self.stride = factor
        """How many times the VAE shrinks each side of a picture. None if the config does not give it."""
        self.cell_size = factor and factor * self._fold
        """The side in pixels of one cell of the stored latents. None if the config does not give it."""
        self.multiple = (factor or 1) * (self._family.patch if self._family else 1)
        """A picture's sides must be multiples of this number."""
        self._frame_factor = frame_factor(self.config)
        # A pipeline for pictures has latents without frames, whatever its VAE could do.
        if self._family:
            is_for_pictures = self._family.clip is None
        else:
            is_for_pictures = bool(self.config) and not self._frame_factor
        self._gives_clips = bool(options.frames) and not is_for_pictures
        for size in options.sizes:
            self._check_size(size, factor or 1)
        self._check_frames(options.frames or ())
        has_last_frame = not self.absent and takes_last_frame(options)
        self.tiles = Tiles()
        self._conditions = None
        if self._family and (self._family.takes_first_frame or options.model.is_wan_5b) and not self.absent:
            self._conditions = Conditions(options, options.model, self._frame_factor or 1, has_last_frame)
        self.audio = None
        """The pipeline's audio VAE, which counts as a part of this model."""
        if self._family and self._family.audio and not self.absent:
            self.audio = AudioVae(options, options.model)

    def _check_frames(self, lengths: Sequence[int]) -> None:
        if self._gives_clips and self.config and not self._frame_factor:
            raise WdsgenError(
                "--vae takes pictures, and --model needs a VAE that takes clips. Leave out --vae."
            )
        if not self._gives_clips and max(lengths, default=1) > 1:
            raise WdsgenError(
                f"{self._family.name if self._family else 'The VAE'} takes pictures, and no clips. "
                "Give a video model, or --frames 1 to encode each video's first frame."
            )
        step, first = (clip_rule(self.config) or ClipRule(1))[:2]
        for length in lengths:
            if length > 1 and (over := (length - first) % step):
                raise WdsgenError(
                    f"The VAE takes clips of {step}k+{first} frames, and {length} is no such number. "
                    f"Give --frames {max(length - over, 1)} or {length - over + step}."
                )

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

    def values(self, size: Size, frames: int | None = None) -> int:
        """Roughly how many numbers are stored for a target of this size, by default of the longest clip."""
        frames = frames or max(self.options.frames or [1])
        shape = self._channels, self._latent_frames(frames), math.prod(self.grid(size))
        return self.latent_values(size, frames) + (self._conditions.values(*shape) if self._conditions else 0)

    @property
    def arrays(self) -> int:
        """About how many arrays are stored for a target."""
        has_rate = bool(self._family and self._family.takes_frame_rate)
        return sum((1, self._has_std, bool(self._conditions), has_rate))

    def latent_values(self, size: Size, frames: int) -> int:
        """How many numbers the latents of a picture or clip have, without any conditions."""
        if side := self.config.get("encoder_input_size"):  # an RAE resizes every image to it
            return (side // self.config["encoder_patch_size"]) ** 2 * self.config["encoder_hidden_size"]
        return self._values(self._latent_frames(frames) * math.prod(self.grid(size)))

    def further_values(self, size: Size) -> int:
        """Roughly how many numbers are stored for a reference or aligned image of a target of this size."""
        side = self.options.reference_size
        if not side and self._family and self._family.resize_reference:
            side = SIDE
        return self._values(math.prod(self.grid((side, side) if side else size)))

    @property
    def _channels(self) -> int:
        return (latent_channels(self.config) or 4) * self._fold**2

    @property
    def _has_std(self) -> bool:
        kind = self.config.get("_class_name") or (type(self.given).__name__ if self.config else "KL")
        return self._stores_std and "KL" in kind

    def _values(self, cells: int) -> int:
        return cells * self._channels * (2 if self._has_std else 1)

    def _latent_frames(self, frames: int) -> int:
        return (clip_rule(self.config) or ClipRule(4)).latent_frames(frames)

    def describe(self) -> dict[str, Any]:
        about = super().describe()
        if self._family:
            about["family"] = self._family.name
        given = {
            name: getattr(self.options, name) for name in ("frames", "fps", "reference_size", "last_frame")
        }
        about |= self.options.describe_crops() | {name: value for name, value in given.items() if value}
        if self._conditions:
            about |= self._conditions.describe()
        if self.audio:
            about[self.audio.option] = self.audio.describe()
        if scaling.takes_imagenet_pixels(self.config):
            about["pixels"] = "ImageNet"
        return about

    def _contents(self) -> list[Any]:
        contents = super()._contents() + (self._conditions.contents() if self._conditions else [])
        return contents + ([self.audio.identity()] if self.audio else [])

    def scaling(self) -> tuple[scaling.Factor, scaling.Factor]:
        """The scale and shift with which (latents − shift) × scale is what the denoiser takes."""
        if not self.config:
            return None, None
        if self._fold > 1 and not hasattr(self.loaded, "bn"):
            raise WdsgenError("--vae has none of FLUX.2's statistics. Name a FLUX.2 VAE, or leave it out.")
        rule = self._family.normalise if self._family else scaling.from_config
        if rule is scaling.stored_statistics and not scaling.has_stored_statistics(self.loaded):
            raise WdsgenError("--vae has none of LTX's statistics. Name an LTX VAE, or leave it out.")
        # The loaded config has the defaults that older files leave out.
        return rule(self.loaded)

    def __call__(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        """The latents of targets given as uint8 [B,3,H,W] or [B,3,T,H,W], and the family's conditions."""
        pixels = self._shaped(pixels)
        images = self._scaled(pixels)
        output = self._latents(images)
        if self._conditions:
            output |= self._conditions(pixels, images, self._normalised_mean)
        if self._family and self._family.takes_frame_rate:
            output["frame_rate"] = torch.full((len(pixels),), self.options.fps or 0, dtype=torch.float32)
        return output

    def further_latents(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        """The latents of reference or aligned images. Unlike targets, they get no conditions."""
        self._check_size((pixels.shape[-1], pixels.shape[-2]), vae_factor(self.config) or 1)
        return self._latents(self._scaled(self._shaped(pixels)))

    def use_smaller_tiles(self) -> bool:
        return self.tiles.shrink()

    def _shaped(self, pixels: torch.Tensor) -> torch.Tensor:
        """Add or remove the frame axis, so that the pixels have one exactly if the set's latents do."""
        if self._gives_clips:
            return pixels if pixels.ndim == 5 else pixels[:, :, None]
        return pixels if pixels.ndim == 4 else pixels[:, :, 0]

    def _scaled(self, pixels: torch.Tensor) -> torch.Tensor:
        device, dtype = self.placement
        pixels = pixels.to(device, non_blocking=True)
        if scaling.takes_imagenet_pixels(self.config):
            values = pixels / 255
            values.sub_(by_channel(scaling.IMAGENET_MEAN, values))
            return values.div_(by_channel(scaling.IMAGENET_STD, values)).to(dtype)
        return (pixels / 255 if scaling.is_rae(self.loaded) else (pixels / 127.5).sub_(1)).to(dtype)

    def _latents(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        output = self._encode(images) if self.config else self.loaded(images)
        return self._named(output, self.replaces, len(images))

    def _normalised_mean(self, clips: torch.Tensor) -> torch.Tensor:
        mean, (scale, shift) = self._encode(clips)[0], self.scaling()
        values = mean.float()
        return ((values - by_channel(shift or 0, values)) * by_channel(scale or 1, values)).to(mean.dtype)

    def _encode(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        adds_frame = images.ndim == 4 and is_video_vae(self.loaded)
        if self.config.get("in_channels") == 4:  # it takes RGBA, and pictures are opaque
            images = torch.cat([images, torch.ones_like(images[:, :1])], dim=1)
        images = images[:, :, None] if adds_frame else images
        try:
            with self.tiles.applied(self.loaded, images.shape[1:]) as vae:
                output = vae.encode(images)[0]
        except (RuntimeError, ValueError, NotImplementedError) as error:  # a Fitter looks at the cause
            raise WdsgenError(
                f"The VAE, a {type(self.loaded).__name__}, cannot encode pixels of shape "
                f"{list(images.shape[1:])}: {cause_of(error)}. Change the size or --frames, or pass a "
                "function in Python."
            ) from error
        if isinstance(output, torch.Tensor):
            moments = [output]
        elif self._stores_std and hasattr(output, "std"):
            moments = [output.mean, output.std]
        else:
            moments = [output.mode()]
        if images.ndim == 5 and moments[0].shape[2] != self._latent_frames(images.shape[2]):
            raise WdsgenError(
                f"The VAE, a {type(self.loaded).__name__}, made {moments[0].shape[2]} latent frames of "
                f"{images.shape[2]}, so it has padded or cut the clip. Pass a function in Python."
            )
        if adds_frame:
            moments = [moment[:, :, 0] for moment in moments]
        if self._family and self._fold > 1:
            moments = [fold(moment, self._fold, self._family.folds_channels_last) for moment in moments]
        return tuple(moments)

    @cached_property
    def loaded(self) -> Any:
        vae = super().loaded
        # An SDXL pipeline that was loaded in float16 still runs its VAE in float32.
        overflows = self._family is not None and self._family.vae_dtype == "float32" and not self.files
        if overflows and vae.dtype == torch.float16 and self.config.get("force_upcast"):
            self.weights.borrow(vae := deepcopy(vae).float())
        return vae

    def _load(self, files: Pretrained, dtype: torch.dtype) -> Any:
        return load_vae(files, dtype)


def load_vae(files: Pretrained, dtype: torch.dtype) -> Any:
    _require_diffusers(files)
    name = files.config["_class_name"]
    kind = getattr(library("diffusers"), name, None)
    if not hasattr(kind, "encode"):
        raise WdsgenError(
            f"{files.flag} {files} is a {name}, which is not a VAE that this diffusers knows. "
            "Name a VAE, upgrade diffusers, or pass a callable in Python."
        )
    return files.load_weights(kind, torch_dtype=dtype)


def is_video_vae(vae: Any) -> bool:
    """Whether the VAE takes clips. Qwen-Image's VAE does, so it gets an image as a clip of one frame."""
    return frame_factor(vae.config) is not None


def by_channel(factor: Any, values: torch.Tensor) -> torch.Tensor:
    """A scale or a shift, in a shape that applies to each channel of a batch."""
    return values.new_tensor(factor).view(-1, *[1] * (values.ndim - 2))


def latent_channels(config: Mapping[str, Any]) -> int | None:
    return config.get("latent_channels") or config.get("z_dim")


def _require_diffusers(files: Pretrained) -> None:
    if "_class_name" not in files.config:
        raise WdsgenError(
            f"{files.flag} {files} is not a diffusers model. Give a VAE, or a pipeline with a VAE."
        )
