"""The options of `encode`, beside those of every conversion. The command line reads them without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsgen.codecs import npy
from wdsgen.runtime.arguments import check_int, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.stages.aspect_buckets import aspect_buckets


@dataclass
class EncodeOptions:
    vae: Any = option(
        None, "A diffusers VAE or a pipeline: a folder, or a hub name as OWNER/NAME[/SUBFOLDER]."
    )
    text_encoder: Any = option(None, "A transformers text model, such as T5 or CLIP, or a pipeline with one.")
    tokenizer: Any = option(None, "The text encoder's tokenizer. Default: the one in or beside its folder.")
    teacher: Any = option(None, "A DINOv2 model, whose features are stored on the latent grid.")
    size: Any = option(None, "Crop and resize images to this side, or to WIDTHxHEIGHT.")
    aspect_buckets: Any = option(
        None, "In place of --size: buckets with the area of 1024 or 768x512, or a list as 512x512,640x384."
    )
    batch_size: int = option(16, "How many samples the models take at once.")
    model_dtype: Any = option(None, "Run the models in float16 or bfloat16. Default: float32.")
    text_length: int | None = option(None, "Cut and pad captions to this many tokens. Default: the model's.")
    trim_text: bool = option(False, "Store text embeddings without their padding.")
    mask_padding: bool | None = option(
        None, "Hide the padding from the text encoder's attention. Default: yes, except for CLIP."
    )
    lower: bool = option(False, "Lower-case the captions first.")
    replace: Sequence[str] = option((), "Replace a whole word in the captions first, given as WORD=TEXT.")
    keep_images: bool | None = option(None, "Store the cropped images too. Default: only without --vae.")

    def __post_init__(self) -> None:
        if self.vae is None and self.text_encoder is None and self.teacher is None:
            raise WdsgenError("encode has no model to run. Give --vae, --text-encoder or --teacher.")
        if self.size is not None and self.aspect_buckets is not None:
            raise WdsgenError("--aspect-buckets takes the place of --size. Give only one of them.")
        self.size = None if self.size is None else parse_size("size", self.size)
        self.aspect_buckets = parse_buckets(self.aspect_buckets)
        if (self.vae is not None or self.teacher is not None) and not self.sizes:
            raise WdsgenError(
                "The models need a size. Give --size, such as 512 or 768x512, or --aspect-buckets."
            )
        if self.text_encoder is None and (self.tokenizer is not None or self.text_length or self.trim_text):
            raise WdsgenError("--tokenizer, --text-length and --trim-text need a --text-encoder. Give one.")
        self.batch_size = check_int("batch_size", self.batch_size)
        self.text_length = None if self.text_length is None else check_int("text_length", self.text_length, 2)
        self.model_dtype = None if self.model_dtype is None else npy.float_name(self.model_dtype)
        self.keep_images = self.vae is None if self.keep_images is None else self.keep_images

    @property
    def sizes(self) -> Sequence[tuple[int, int]]:
        """Every (width, height) that an image may be cropped to."""
        return self.aspect_buckets or ([self.size] if self.size else [])

    @property
    def replacements(self) -> Mapping[str, str]:
        if isinstance(self.replace, Mapping):
            return self.replace
        pairs = [self.replace] if isinstance(self.replace, str) else self.replace or ()
        if not all(isinstance(pair, str) and "=" in pair for pair in pairs):
            raise WdsgenError(f"replace takes WORD=TEXT, such as 'TOK=<s0><s1>', not {self.replace!r}.")
        return dict(pair.split("=", 1) for pair in pairs)


def parse_buckets(given: Any) -> aspect_buckets | None:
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
