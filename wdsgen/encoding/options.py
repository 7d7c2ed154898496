"""The options of `encode`, beside those of every conversion. The command line reads them without torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from wdsgen.codecs.spatial.telling import parse_spatial
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import resolution_tag
from wdsgen.conversion.settings import Settings
from wdsgen.editing.captioning.options import CaptionOptions
from wdsgen.encoding.models.files.checkpoints import listed, spelled_out
from wdsgen.encoding.models.files.opening import open_pipeline
from wdsgen.encoding.models.files.sections import is_file
from wdsgen.encoding.prepare import references
from wdsgen.runtime.arguments import Size, check_choice, check_int, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import Repeatable, declared, flag, option
from wdsgen.stages.batching.aspect_buckets import aspect_buckets

OWN_VAE = "own_vae"
"""In a manifest: the VAE was given beside a pipeline, and is not the pipeline's."""
_BATCH_SIZE = 16
_BATCH_PIXELS = 4 * 1024 * 1024
_LONE_ENCODER_OPTIONS = ("tokenizer", "trim_text", "mask_padding")


@dataclass
class EncodeOptions:
    model: Any = option(
        None,
        "A family such as sdxl or flux, a diffusers folder or hub name, or a checkpoint. Stores what its "
        "denoiser takes.",
    )
    only: str | None = option(None, "With --model: store only its text, or only its latents.")
    vae: Any = option(
        None,
        "A diffusers VAE or a pipeline: a folder, or a hub name as OWNER/NAME[/SUBFOLDER]. With --model, "
        "also a single file.",
    )
    text_encoder: Repeatable = option(
        None,
        "A transformers text model, such as T5 or CLIP, or a pipeline with one. With --model it may repeat, "
        "and may be a .safetensors or GGUF file.",
    )
    tokenizer: Any = option(None, "The text encoder's tokenizer. Default: the one in or beside its folder.")
    teacher: Any = option(None, "A DINOv2 model, whose features are stored on the latent grid.")
    teacher_patch: int = option(1, "Store a teacher token for each square of this many latent cells a side.")
    size: Any = option(None, "Crop and resize images to this side, or to WIDTHxHEIGHT.")
    aspect_buckets: Any = option(
        None, "In place of --size: buckets with the area of 1024 or 768x512, or a list as 512x512,640x384."
    )
    resolutions: Any = option(
        None, "In place of --size: store latents in aspect buckets at each of these sides, such as 512,1024."
    )
    reference_size: int | None = option(
        None, "Resize references to the area of this square. Default: as --model does, or the target's area."
    )
    frames: Any = option(
        None,
        "Clip lengths, such as 1,17,33. A video takes the longest that it fills. Default: the --model's.",
    )
    fps: float | None = option(
        None, "The clips' frames a second. Default: the --model's, or each video's own."
    )
    last_frame: bool | None = option(
        None, "Condition on each clip's last frame as well as its first. Default: if the --model needs it."
    )
    flip: bool = option(False, "Also encode the mirrored picture, for decode(flip=True) to draw between.")
    spatial: Sequence[str] | None = option(
        None,
        "A field of your own that lies over the picture, and gets its crop. NAME=no says that it does not.",
    )
    caption_variants: int = option(1, "Embed this many orders of each caption's tags, its own among them.")
    keep_tags: int = option(1, "How many tags at a caption's start stay in place in those orders.")
    batch_size: int | None = option(
        None,
        "How many pictures or frames the models take at once. Default: 16, or fewer above 512×512.",
        affects="placement",
    )
    model_dtype: Any = option(
        None, "float32, float16 or bfloat16. Default: float32, or what suits --model on a GPU."
    )
    text_length: int | None = option(None, "Cut and pad captions to this many tokens. Default: the model's.")
    trim_text: bool = option(False, "Store text embeddings without their padding.")
    text_dtype: str | None = option(
        None,
        "int8 stores text in 8 bits a value, with a small error. It is read as floats. Default: as --dtype.",
    )
    mask_padding: bool | None = option(
        None, "Hide the padding from the text encoder's attention. Default: yes, except for CLIP."
    )
    lower: bool = option(False, "Lower-case the captions first.")
    replace: Sequence[str] = option((), "Replace a whole word in the captions first, given as WORD=TEXT.")
    keep_images: bool | None = option(None, "Store the cropped images too. Default: only without latents.")

    def __post_init__(self) -> None:
        encoders = listed(self.text_encoder)
        self.text_encoder = encoders if len(encoders) > 1 else next(iter(encoders), None)
        if self.model is not None:
            self._open_pipeline()
        else:
            self._check_lone_models()
        if not (self.runs_vae or self.runs_text or self.teacher is not None):
            raise WdsgenError("encode has no model to run. Give --model, --vae, --text-encoder or --teacher.")
        if not self.runs_text and (self.tokenizer is not None or self.text_length or self.trim_text):
            raise WdsgenError("--tokenizer, --text-length and --trim-text need a --text-encoder. Give one.")
        if self.text_dtype is not None:
            self.text_dtype = check_choice(
                "text_dtype", str(self.text_dtype).removeprefix("torch."), ("int8",)
            )
            if not self.runs_text:
                raise WdsgenError("--text-dtype needs a text model. Give one, or leave it out.")
        self.teacher_patch = check_int("teacher_patch", self.teacher_patch)
        if self.teacher is None and self.teacher_patch != 1:
            raise WdsgenError("--teacher-patch needs a --teacher. Give one.")
        self._settle_sizes()
        self._settle_clips()
        self._settle_references()
        self.batch_size = check_int(
            "batch_size", self._default_batch_size() if self.batch_size is None else self.batch_size
        )
        self.caption_variants = check_int("caption_variants", self.caption_variants)
        self.keep_tags = check_int("keep_tags", self.keep_tags, 0)
        if self.caption_variants > 1 and not self.runs_text:
            raise WdsgenError(
                "--caption-variants needs a text model. Without one, use the shuffle_tags stage."
            )
        self.spatial = parse_spatial(self.spatial) or None  # type: ignore[assignment]
        self.flip = bool(self.flip)
        if self.flip and not self.runs_vae:
            raise WdsgenError(
                "--flip stores mirrored latents, so it needs a VAE. decode(flip=True) mirrors pictures."
            )
        self.text_length = None if self.text_length is None else check_int("text_length", self.text_length, 2)
        self.model_dtype = None if self.model_dtype is None else npy.float_name(self.model_dtype)
        self.keep_images = not self.runs_vae if self.keep_images is None else self.keep_images
        if len(self.targets) > 1 and (self.keep_images or not self.runs_vae):
            raise WdsgenError(
                "Several --resolutions are for latents alone, since a set has one picture for each sample. "
                "Give a VAE and leave out --keep-images, or give one resolution."
            )

    def _open_pipeline(self) -> None:
        for name in _LONE_ENCODER_OPTIONS:
            if getattr(self, name) is not getattr(EncodeOptions, name):
                raise WdsgenError(f"--model encodes text as its pipeline does. Leave out {flag(name)}.")
        if self.only is not None:
            check_choice("only", self.only, ("text", "latents"))
        if self.only == "text" and self.vae is not None:
            raise WdsgenError("--only text stores no latents. Leave out --vae.")
        if self.only == "latents" and self.text_encoder is not None:
            raise WdsgenError("--only latents stores no text. Leave out --text-encoder.")
        given = spelled_out(vars(self))
        self.text_encoder = given["text_encoder"]
        self.model, self.vae = open_pipeline(given["model"], given["vae"], self.text_encoder)

    def _check_lone_models(self) -> None:
        if self.only is not None:
            raise WdsgenError("--only chooses among the parts of a --model. Give one, or leave it out.")
        if isinstance(self.text_encoder, list):
            raise WdsgenError("Several text encoders need a pipeline that joins them. Give --model too.")
        for name in ("vae", "text_encoder"):
            if is_file(getattr(self, name)):
                raise WdsgenError(
                    f"{flag(name)} {getattr(self, name)} is not a folder, and a single file has no config. "
                    "Name its family too, as in --model flux."
                )

    def _settle_sizes(self) -> None:
        if self.size is not None and self.aspect_buckets is not None:
            raise WdsgenError("--aspect-buckets takes the place of --size. Give only one of them.")
        self.size = None if self.size is None else parse_size("size", self.size)
        self.aspect_buckets = parse_buckets(self.aspect_buckets)
        if self.resolutions is not None and (self.size or self.aspect_buckets):
            raise WdsgenError(
                "--resolutions takes the place of --size and --aspect-buckets. Give only one of them."
            )
        self.resolutions = _parse_numbers("A resolution", self.resolutions, 16)
        if self.sizes or not (self.runs_vae or self.teacher is not None):
            return
        if self.model is None:
            raise WdsgenError(
                "The models need a size. Give --size, such as 512 or 768x512, or --aspect-buckets."
            )
        self.aspect_buckets = self.model.default_buckets(self.vae)

    def _settle_clips(self) -> None:
        usual = self.model.clip if self.model and self.runs_vae else None
        self.frames = _parse_numbers("A clip length", self.frames, 1) or (usual and [usual.frames])
        if not self.runs_vae and (self.frames or self.fps is not None):
            raise WdsgenError("--frames and --fps choose the clips for a VAE, and none runs. Leave them out.")
        if self.last_frame and not self.runs_vae:
            raise WdsgenError("--last-frame is for the VAE of a video --model, and none runs. Leave it out.")
        if self.fps is None:
            self.fps = usual and float(usual.fps)
        elif isinstance(self.fps, bool) or not isinstance(self.fps, Real) or not 0 < self.fps < math.inf:
            raise WdsgenError(f"fps must be a number above 0, not {self.fps!r}.")
        elif not self.frames:
            raise WdsgenError(
                "--fps is the rate of clips. Give their lengths with --frames, such as 1,17,33."
            )
        else:
            self.fps = float(self.fps)
        if self.frames and self.teacher is not None:
            raise WdsgenError(
                "A --teacher takes pictures, and no clips. Leave it out, or encode pictures alone."
            )

    def _settle_references(self) -> None:
        if self.reference_size is None:
            return
        self.reference_size = check_int("reference_size", self.reference_size, 16)
        if not (self.runs_vae or self.shows_pictures):
            raise WdsgenError(
                "--reference-size is for a model that takes references. Give one, or leave it out."
            )

    def _default_batch_size(self) -> int:
        """A VAE's activations take gigabytes for each image of 1024×1024."""
        pixels = max((width * height for width, height in self.sizes), default=1)
        return max(min(_BATCH_PIXELS // pixels, _BATCH_SIZE), 1)

    @property
    def runs_vae(self) -> bool:
        return self.vae is not None or (self.model is not None and self.only != "text")

    @property
    def runs_text(self) -> bool:
        return self.text_encoder is not None or (self.model is not None and self.only != "latents")

    @property
    def shows_pictures(self) -> bool:
        """Whether the text model looks at a sample's further images."""
        return self.model is not None and self.runs_text and self.model.family.shows is not None

    @property
    def shown_side(self) -> int:
        """The side of the square whose area the pictures have that the text model looks at."""
        return self.model.family.shown_side or self.reference_size or references.SIDE

    @property
    def sizes(self) -> Sequence[tuple[int, int]]:
        """Every (width, height) that an image may be cropped to."""
        return [size for sizes in self.sizes_by_tag.values() for size in sizes]

    @property
    def sizes_by_tag(self) -> dict[str, Sequence[Size]]:
        return {tag: [one] if isinstance(one, tuple) else one for tag, one in self.targets.items()}

    @property
    def targets(self) -> dict[str, Any]:
        """The size or the aspect buckets of each resolution, by its tag. The largest has the plain fields."""
        if not self.resolutions:
            return {"": self.aspect_buckets or self.size} if self.aspect_buckets or self.size else {}
        targets = {}
        for side in self.resolutions:
            tag = "" if side == self.resolutions[0] else resolution_tag(side)
            targets[tag] = self.model.default_buckets(self.vae, side) if self.model else _buckets(side)
        return targets

    @property
    def samples_at_once(self) -> int:
        return self.batch_size or _BATCH_SIZE

    def describe_crops(self) -> dict[str, Any]:
        """For the description of a model that takes pictures."""
        about: dict[str, Any] = {"sizes": [list(size) for size in self.sizes]}
        return about | {name: getattr(self, name) for name in ("resolutions", "flip") if getattr(self, name)}

    def describe_shown(self) -> dict[str, Any]:
        """For the description of a text model that looks at pictures."""
        crops = [list(size) for size in self.sizes_by_tag.get("", ())]
        return {"side": self.shown_side, "crops": crops, "flip": self.flip}

    @property
    def replacements(self) -> Mapping[str, str]:
        if isinstance(self.replace, Mapping):
            return self.replace
        pairs = [self.replace] if isinstance(self.replace, str) else self.replace or ()
        if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
            raise WdsgenError(f"replace takes WORD=TEXT, such as 'TOK=<s0><s1>', not {self.replace!r}.")
        return dict(pair.split("=", 1) for pair in pairs)


def _parse_numbers(what: str, given: Any, least: int) -> list[int] | None:
    """The distinct numbers in a list or a comma-separated text, from the largest down."""
    if given is None:
        return None
    if isinstance(given, str):
        parts: Sequence[Any] = given.split(",")
    elif isinstance(given, list | tuple | range):
        parts = given
    else:
        parts = [given]
    numbers = [int(part) if isinstance(part, str) and part.strip().isdecimal() else part for part in parts]
    return sorted({check_int(what, number, least) for number in numbers or [given]}, reverse=True)


def _buckets(side: int) -> aspect_buckets:
    """Ratios from 1:4 to 4:1 with the area of this square, for a VAE that no pipeline gives a patch size."""
    step = math.gcd(side, 64 if side >= 256 else 16)
    return aspect_buckets(area=side * side, step=step, min_side=side // 2, max_side=2 * side)


def parse_buckets(given: Any) -> aspect_buckets | None:
    """The buckets for a value of `--aspect-buckets`: an area, a list of sizes, or True for the usual."""
    if given is None or given is False or isinstance(given, aspect_buckets):
        return given or None
    if given is True:
        return aspect_buckets()
    if isinstance(given, str) and "," in given:
        return aspect_buckets([size for size in given.split(",") if size.strip()])
    if not isinstance(given, str | int):
        return aspect_buckets(given)
    width, height = parse_size("aspect_buckets", given)
    # The usual shortest side would leave a small area with one bucket, or none.
    return aspect_buckets(area=width * height, min_side=max(min(256, width // 2, height // 2), 1))


IN_PLACE = declared(
    Settings,
    "dtype",
    "on_error",
    "dry_run",
    "part",
    "workers",
    "ray",
    "ray_gpus",
    "max_pixels",
    "max_array_size",
)
"""The common options that `encode` takes without a DEST."""
UPDATE_MODELS = declared(EncodeOptions, "model", "vae", "text_encoder", "tokenizer", "teacher", "model_dtype")
UPDATE_CAPTIONS = declared(CaptionOptions, "endpoint", "concurrency", "timeout")
UPDATE = [
    *UPDATE_MODELS,
    *UPDATE_CAPTIONS,
    *declared(
        Settings, "allow_shrink", "restore_removed", "on_error", "dry_run", "workers", "ray", "ray_gpus"
    ),
]
