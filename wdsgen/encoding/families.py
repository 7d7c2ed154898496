"""The model families that `--model` knows, and how each one's pipeline feeds its denoiser."""

from dataclasses import dataclass

from wdsgen.encoding import scaling

_CFG_WITH_POOLED = ("text", "null_text", "pooled", "null_pooled")
_CFG_WITH_MASK = ("text", "mask", "null_text", "null_mask")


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
    """The denoiser never sees padded text positions, so they need not be stored."""
    pads_to_length: bool = False
    """Its pipeline pads every caption to the longest allowed all the same, which `decode` does again."""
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
        return tuple(name.replace("text_encoder", "tokenizer") for name in self.encoders)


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
    Family(
        name="FLUX.1",
        pipeline="FluxPipeline",
        outputs=("text", "pooled"),
        normalise=scaling.scale_and_shift,
        encoders=("text_encoder", "text_encoder_2"),
    ),
    Family(
        name="FLUX.2",
        pipeline="Flux2Pipeline",
        outputs=("text",),
        normalise=scaling.batch_norm,
        folds_patches=True,
        stores_std=False,
    ),
    Family(
        name="FLUX.2 klein",
        pipeline="Flux2KleinPipeline",
        outputs=("text",),
        normalise=scaling.batch_norm,
        folds_patches=True,
        stores_std=False,
    ),
    Family(
        name="Qwen-Image",
        pipeline="QwenImagePipeline",
        outputs=("text", "mask"),
        normalise=scaling.channel_statistics,
        ignores_padding=True,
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
)

_FORMER_NAMES = {"Lumina2Text2ImgPipeline": "Lumina2Pipeline"}


def family_of(class_name: object) -> Family | None:
    """The family of a pipeline class. A subclass or a sibling, such as an editing pipeline, has none."""
    name = _FORMER_NAMES.get(str(class_name), class_name)
    return next((family for family in FAMILIES if family.pipeline == name), None)
