"""The model families that `--model` knows, and how each one's pipeline feeds its denoiser."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references
from wdsgen.runtime.arguments import Size

_CFG_WITH_POOLED = ("text", "null_text", "pooled", "null_pooled")
_CFG_WITH_MASK = ("text", "mask", "null_text", "null_mask")


class Clip(NamedTuple):
    """What a video pipeline makes by default."""

    size: Size
    frames: int
    fps: int


WAN_5B_CLIP = Clip((1280, 704), 121, 24)


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    pipeline: str
    """The class in diffusers."""
    outputs: tuple[str, ...]
    """What its `encode_prompt` returns, in order: batch keys, with null_ in front for the unconditional
    branch. Anything after these is ignored."""
    normalise: scaling.Scaling
    encoders: tuple[str, ...] = ("text_encoder",)
    """The last one reads the most of a caption."""
    ignores_padding: bool = False
    """The denoiser never sees padded text positions, or sees zeros there, so they need not be stored."""
    pads_to_length: bool = False
    """Its pipeline pads every caption to the longest allowed all the same, which `decode` does again."""
    zeroes_padding: bool = False
    """It gives no mask, and has zeros in the padded positions."""
    cleans_with: tuple[str, ...] = ()
    """The packages without which its pipeline would clean captions in another way."""
    shows: Literal["one", "all"] | None = None
    """Which of a sample's further images the text encoder looks at."""
    shown_side: int | None = None
    """They have this square's area then. By default they are as large as the VAE's references."""
    resize_reference: references.Resizing | None = None
    """By default a reference gets its target's area."""
    clip: Clip | None = None
    """Only a video model has one."""
    takes_first_frame: bool = False
    takes_frame_rate: bool = False
    patch: int = 2
    """The latents' sides must be multiples of this."""
    folds_patches: bool = False
    """Patches are folded into channels before the latents are normalised."""
    stores_std: bool = True
    """False where the model is trained on the posterior's mean, and not on samples of it."""
    resolution: int = 1024
    """The side of a square picture, unless the denoiser's config gives one."""
    text_dtype: str = "bfloat16"
    vae_dtype: str = "bfloat16"
    """These two are the defaults on a GPU."""

    @property
    def tokenizers(self) -> tuple[str, ...]:
        names = tuple(name.replace("text_encoder", "tokenizer") for name in self.encoders)
        return ("processor", *names) if self.shows else names


STABLE_DIFFUSION = Family(
    name="SD 1.5",
    pipeline="StableDiffusionPipeline",
    outputs=("text", "null_text"),
    normalise=scaling.scale_only,
    patch=1,
    resolution=512,
    text_dtype="float16",
    vae_dtype="float16",
)

_FLUX = Family(
    name="FLUX.1",
    pipeline="FluxPipeline",
    outputs=("text", "pooled"),
    normalise=scaling.scale_and_shift,
    encoders=("text_encoder", "text_encoder_2"),
)

_FLUX2 = Family(
    name="FLUX.2",
    pipeline="Flux2Pipeline",
    outputs=("text",),
    normalise=scaling.batch_norm,
    resize_reference=references.flux2,
    folds_patches=True,
    stores_std=False,
)

_QWEN = Family(
    name="Qwen-Image",
    pipeline="QwenImagePipeline",
    outputs=("text", "mask"),
    normalise=scaling.channel_statistics,
    ignores_padding=True,
)

_WAN = Family(
    name="Wan",
    pipeline="WanPipeline",
    outputs=("text", "null_text"),
    normalise=scaling.channel_statistics,
    ignores_padding=True,
    pads_to_length=True,
    zeroes_padding=True,
    cleans_with=("ftfy",),
    clip=Clip((832, 480), 81, 16),
    vae_dtype="float32",  # as its authors and diffusers run it
)

FAMILIES = (
    STABLE_DIFFUSION,
    Family(
        name="SDXL",
        pipeline="StableDiffusionXLPipeline",
        outputs=_CFG_WITH_POOLED,
        normalise=scaling.channel_statistics,
        encoders=("text_encoder", "text_encoder_2"),
        patch=1,
        text_dtype="float16",
        vae_dtype="float32",  # it overflows in float16
    ),
    Family(
        name="SD3",
        pipeline="StableDiffusion3Pipeline",
        outputs=_CFG_WITH_POOLED,
        normalise=scaling.scale_and_shift,
        encoders=("text_encoder", "text_encoder_2", "text_encoder_3"),
    ),
    _FLUX,
    replace(
        _FLUX, name="FLUX.1 Kontext", pipeline="FluxKontextPipeline", resize_reference=references.kontext
    ),
    _FLUX2,
    replace(_FLUX2, name="FLUX.2 klein", pipeline="Flux2KleinPipeline"),
    _QWEN,
    replace(
        _QWEN,
        name="Qwen-Image-Edit",
        pipeline="QwenImageEditPipeline",
        resize_reference=references.qwen,
        shows="one",
    ),
    replace(
        _QWEN,
        name="Qwen-Image-Edit-Plus",
        pipeline="QwenImageEditPlusPipeline",
        resize_reference=references.qwen,
        shows="all",
        shown_side=384,
    ),
    Family(
        name="Sana",
        pipeline="SanaPipeline",
        outputs=_CFG_WITH_MASK,
        normalise=scaling.scale_only,
        ignores_padding=True,
        pads_to_length=True,
        patch=1,
    ),
    Family(
        name="PixArt-Σ",
        pipeline="PixArtSigmaPipeline",
        outputs=_CFG_WITH_MASK,
        normalise=scaling.scale_only,
        ignores_padding=True,
        pads_to_length=True,
        vae_dtype="float32",  # it is SDXL's
    ),
    Family(
        name="Z-Image",
        pipeline="ZImagePipeline",
        outputs=("text", "null_text"),
        normalise=scaling.scale_and_shift,
        ignores_padding=True,
        stores_std=False,
    ),
    Family(
        name="Lumina 2",
        pipeline="Lumina2Pipeline",
        outputs=_CFG_WITH_MASK,
        normalise=scaling.scale_and_shift,
        ignores_padding=True,
        pads_to_length=True,
    ),
    _WAN,
    replace(_WAN, name="Wan image-to-video", pipeline="WanImageToVideoPipeline", takes_first_frame=True),
    Family(
        name="HunyuanVideo",
        pipeline="HunyuanVideoPipeline",
        outputs=("text", "pooled", "mask"),
        normalise=scaling.scale_only,
        encoders=("text_encoder_2", "text_encoder"),
        ignores_padding=True,
        pads_to_length=True,
        clip=Clip((1280, 720), 129, 24),
        text_dtype="float16",
        vae_dtype="float16",
    ),
    Family(
        name="LTX-Video",
        pipeline="LTXPipeline",
        outputs=_CFG_WITH_MASK,
        normalise=scaling.stored_statistics,
        ignores_padding=True,
        pads_to_length=True,
        clip=Clip((704, 512), 161, 25),
        takes_frame_rate=True,
        patch=1,
    ),
)

_FORMER_NAMES = {"Lumina2Text2ImgPipeline": "Lumina2Pipeline"}


def family_of(class_name: object) -> Family | None:
    """The family of a pipeline class. A subclass or a sibling, such as an inpainting pipeline, has none."""
    name = _FORMER_NAMES.get(str(class_name), class_name)
    return next((family for family in FAMILIES if family.pipeline == name), None)
