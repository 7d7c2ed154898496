"""The record that says how a family's pipeline feeds its denoiser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references
from wdsgen.runtime.arguments import Size


class Clip(NamedTuple):
    """The clip that a video pipeline generates by default."""

    size: Size
    frames: int
    fps: int


class AudioLayout(NamedTuple):
    rate: int
    """The sound's samples a second."""
    hop: int
    """The samples in one latent step."""
    values: int
    """The numbers in one latent step."""


class Audio(NamedTuple):
    """How a pipeline's `audio_vae` encodes sound."""

    layout: Callable[[Mapping[str, Any]], AudioLayout]
    """Takes the VAE's config."""
    tokens: Callable[[Any, Any, int], Any]
    """Takes the loaded VAE, float32 sound [B,2,N] and the steps to keep. Gives normalised tokens [B,A,C]."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """A pipeline class of diffusers, and what `encode` must store to train its denoiser."""

    name: str
    """Shown in messages. It also goes into stored hashes, so changing it would re-encode users' sets."""
    pipeline: str
    """The name of the pipeline's class in diffusers."""
    repository: str = ""
    """The diffusers repository on the hub that the family's short name stands for."""
    variants: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The repositories of sizes with other parts, by what follows the short name. If `repository` is empty,
    none is the usual one."""
    text_tells_variant: bool = False
    """The variants' text encoders differ in shape, so a file of one says which variant is meant."""
    twins: tuple[str, ...] = ()
    """Other pipeline classes with the same parts and the same denoiser's input, such as the modular one."""
    is_listed: bool = True
    """False for a family that was worked out from a modular pipeline's blocks, and is checked as it runs."""
    why_no_latents: str | None = None
    """For such a family, why only its text can be encoded."""
    outputs: tuple[str, ...] = ()
    """What the pipeline's `encode_prompt` returns, in order: batch keys, with null_ in front for the
    unconditional branch. Anything after these is ignored."""
    block_outputs: Mapping[str, str] = field(default_factory=dict, hash=False)
    """For a modular `pipeline`, in place of `outputs`: by batch key, the name of its text block's output."""
    finish_text: Callable[[Any, dict[str, Any]], dict[str, Any]] | None = None
    """Takes the pipeline and those outputs, and gives what is stored, by batch key."""
    text_arguments: Callable[[Any, list[str], int], dict[str, Any]] | None = None
    """Takes the pipeline, captions and the text's length, and gives arguments for `encode_prompt`."""
    is_cut: Callable[[Any, str, int], bool] | None = None
    """Takes the pipeline, a caption and the text's length, where the mask does not tell what was cut."""
    index_settings: tuple[str, ...] = ()
    """The settings in the pipeline's index that change its text."""
    takes_one_caption: bool = False
    """The pipeline takes no list of captions, or would give a caption other values in a list."""
    empty_caption: str = ""
    """What is embedded for an empty caption, and so for the null, where that would have no tokens."""
    normalise: scaling.Scaling
    """Gives the scale and shift that the pipeline applies to its VAE's latents."""
    encoders: tuple[str, ...] = ("text_encoder",)
    """The pipeline's text encoders. The encoder that reads the most tokens of a caption comes last."""
    last_layer: int | None = None
    """The last of the encoder's layers whose output the pipeline reads, if single files may end there."""
    other_tokenizers: tuple[str, ...] = ()
    """The tokenizers and processors that belong to none of the encoders by name."""
    has_named_tokenizers: bool = True
    """Each text_encoder has a tokenizer with the same ending."""
    repeats_padding: bool = False
    """Texts differ in length and the denoiser takes no mask, but a text's padding rows are all equal."""
    ignores_padding: bool = False
    """The denoiser never sees padded text positions, or sees zeros there, so they need not be stored."""
    pads_to_length: bool = False
    """The pipeline pads every caption to the full length, so `decode` restores that padding."""
    zeroes_padding: bool = False
    """`encode_prompt` returns no mask, and puts zeros in the padded positions."""
    cleans_with: tuple[str, ...] = ()
    """The packages that the pipeline cleans captions with. Without them it would clean differently."""
    shows: Literal["one", "all"] | None = None
    """Which of a sample's further images the text encoder looks at."""
    shown_side: int | None = None
    """Images for the text encoder get the area of a square of this side. Default: the references' area."""
    resize_reference: references.Resizing | None = None
    """Gives the size at which the VAE encodes a reference image. Default: the area of its target."""
    text_needs_references: bool = False
    """The pipeline's text encoder would look at reference images, and `encode` cannot show it any."""
    clip: Clip | None = None
    """The default clip of a video model. None for an image model."""
    audio: Audio | None = None
    """For a model that makes a clip's sound too."""
    takes_first_frame: bool = False
    """The denoiser is conditioned on a clip's first frame."""
    takes_frame_rate: bool = False
    """The denoiser is conditioned on a clip's frame rate."""
    patch: int = 2
    """The latents' sides must be multiples of this."""
    folds_patches: bool = False
    """Patches are folded into channels before the latents are normalised."""
    folds_channels_last: bool = False
    """In a folded patch the channels of each cell stay together, and not the cells of each channel."""
    stores_std: bool = True
    """False where the model is trained on the posterior's mean, and not on samples of it."""
    resolution: int = 1024
    """The side of the square pictures that it was trained on, where the denoiser's config does not say."""
    text_dtype: str = "bfloat16"
    """The text encoders' default dtype on a GPU."""
    vae_dtype: str = "bfloat16"
    """The VAE's default dtype on a GPU."""

    @property
    def tokenizers(self) -> tuple[str, ...]:
        names = tuple(name.replace("text_encoder", "tokenizer") for name in self.encoders)
        names = names if self.has_named_tokenizers else ()
        return (*self.other_tokenizers, *(["processor"] if self.shows else []), *names)
