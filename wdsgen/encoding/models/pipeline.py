"""The diffusers pipeline that `--model` names: its family, its parts and its resolution."""

import copy
import math
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.families.family import Clip, Family
from wdsgen.encoding.models.families.names import short_name
from wdsgen.encoding.models.families.registry import FAMILIES, family_named, family_of
from wdsgen.encoding.models.families.stable_diffusion import STABLE_DIFFUSION
from wdsgen.encoding.models.families.unlisted import unlisted_family
from wdsgen.encoding.models.families.wan import WAN_5B_CLIP
from wdsgen.encoding.models.pretrained import Pretrained, config_of, is_name, library
from wdsgen.encoding.models.vae.strides import vae_factor
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.aspect_buckets import aspect_buckets

INDEX = "model_index.json"
_MODULAR_INDEX = "modular_model_index.json"

_DENOISERS = ("transformer", "unet", "transformer_2")
_PICTURE_PARTS = ("vae", "audio_vae", "image_encoder", "image_processor")
_BUCKET_STEP = 64


class Pipeline:
    """A pipeline in a folder, on the hub or in memory. Opening it reads only configs."""

    def __init__(self, given: Any) -> None:
        self._replacements: Mapping[str, Pretrained] = {}
        self.text_side: Any = None
        """A shallow copy of a loaded classic pipeline with only its text encoders and tokenizers."""
        self._loaded_parts: dict[str, Any] | None = None
        """The parts of a loaded pipeline, without its denoiser."""
        self.index: dict[str, Any]
        """The content of model_index.json: the class of each part, and the pipeline's settings."""
        if is_name(given):
            if "/" not in os.fspath(given) and not os.path.exists(os.path.expanduser(given)):
                names = ", ".join(map(short_name, FAMILIES))
                raise WdsgenError(
                    f"--model {given} is not a folder, a hub name or a family. Give one of {names}."
                )
            files = find_index("--model", given)
            self.name, self.index = str(files), files.config
            self.family = self._family(self.index.get("_class_name"))
            denoiser = Pretrained.find_or_none("--model", self.name, list(_DENOISERS))
        elif hasattr(given, "components"):
            name = getattr(given, "name_or_path", None) or type(given).__name__
            self.name, self.index = str(name), dict(given.config)
            self.family = family = self._family(type(given).__name__)
            parts = given.components
            wanted = (*_PICTURE_PARTS, *family.encoders, *family.tokenizers)
            self._loaded_parts = {name: parts.get(name) for name in wanted}
            if hasattr(given, "encode_prompt"):
                self.text_side = _text_side(given, family)
            denoiser = next((parts[name] for name in _DENOISERS if parts.get(name) is not None), None)
        else:
            raise WdsgenError(
                f"model must be a hub name, a folder or a diffusers pipeline, not a {type(given).__name__}."
            )
        self.denoiser = config_of(denoiser)
        """The denoiser's config. It is empty if the pipeline has no denoiser."""

    def __repr__(self) -> str:
        return self.name

    @property
    def kind(self) -> Any:
        """The pipeline's class in diffusers."""
        kind = getattr(library("diffusers"), self.family.pipeline, None)
        if kind is None:
            raise WdsgenError(f"--model {self} needs {self.family.pipeline}. Upgrade diffusers.")
        return kind

    @property
    def is_wan_5b(self) -> bool:
        """Whether this is Wan 2.2 5B, which does text- and image-to-video under either Wan class."""
        return bool(self.index.get("expand_timesteps"))

    @property
    def clip(self) -> Clip | None:
        return WAN_5B_CLIP if self.is_wan_5b else self.family.clip

    def has(self, name: str) -> bool:
        """Whether the index lists this part. diffusers writes an absent part as [null, null]."""
        listed = self.index.get(name)
        return bool(listed) and (None not in self.index[name][:2] or bool(self._elsewhere(name)))

    def class_of(self, name: str) -> Any:
        """The class in transformers or diffusers that loads a part's files."""
        package, class_name = self._loading(name).get("type_hint") or self.index[name][:2]
        if package != "transformers" and hasattr(library("diffusers").pipelines, package):
            package = "diffusers"  # a class that lies beside its pipeline is listed by that folder's name
        is_known = package in ("transformers", "diffusers")
        kind = getattr(library(package), class_name, None) if is_known else None
        if kind is None and package == "diffusers":
            raise WdsgenError(f"--model {self} needs {class_name} for its {name}. Upgrade diffusers.")
        if kind is None:
            raise WdsgenError(
                f"--model {self}: {INDEX} makes its {name} a {package}.{class_name}, which this "
                "transformers lacks. Upgrade transformers, or pass the loaded pipeline in Python."
            )
        return kind

    def with_parts(self, parts: Mapping[str, Pretrained]) -> "Pipeline":
        """A copy that has these parts in place of its own."""
        changed = copy.copy(self)
        changed._replacements = parts
        return changed

    def part(self, name: str) -> Any:
        """A part such as "vae" or "tokenizer_2": its `Pretrained` files, or the loaded object."""
        if name in self._replacements:
            return self._replacements[name]
        lacks = f"--model {self} lacks its {name}, which {self.family.name} needs"
        if self._loaded_parts is not None:
            part = self._loaded_parts[name]
            if part is None:
                raise WdsgenError(f"{lacks}. Load the pipeline with it.")
            return part
        if not self.has(name):
            raise WdsgenError(f"{lacks}: {INDEX} lists none. Give a pipeline that was saved with it.")
        file = "tokenizer_config.json" if name in self.family.tokenizers else "config.json"
        file = "preprocessor_config.json" if name == "image_processor" else file
        try:
            if elsewhere := self._elsewhere(name):
                here = Pretrained.find_or_none("--model", self.name, [name], file)
                return here or Pretrained.find("--model", elsewhere, ["."], file)
            return Pretrained.find("--model", self.name, [name], file)
        except WdsgenError as error:
            raise WdsgenError(f"{lacks}. {error}") from None

    def _loading(self, name: str) -> dict[str, Any]:
        """How a modular pipeline's index says that a part is loaded. It is empty in a classic index."""
        return next(iter(self.index[name][2:]), None) or {}

    def _elsewhere(self, name: str) -> str | None:
        """The folder or repository, with its subfolder, that a modular pipeline's index names for a part."""
        loading = self._loading(name)
        root = loading.get("pretrained_model_name_or_path") or loading.get("repo")
        return posixpath.join(root, loading.get("subfolder") or "") if root else None

    def default_buckets(self, vae: Any = None, side: int | None = None) -> aspect_buckets:
        """Aspect buckets with ratios from 1:4 to 4:1.

        Args:
            vae: A VAE that replaces the pipeline's.
            side: The buckets get the area of a square of this side. Default: the denoiser's training area.
        """
        if is_name(vae):
            vae = Pretrained.find("--vae", vae, ["vae", "."])
        vae = self.part("vae") if vae is None else vae
        if isinstance(vae, Absent) and not side:
            return aspect_buckets([tuple(size) for size in vae.description["sizes"]])
        factor = (
            vae.description.get("stride") if isinstance(vae, Absent) else vae_factor(config_of(vae))
        ) or 8
        sample_size = self.denoiser.get("sample_size")
        if self.family is STABLE_DIFFUSION and isinstance(sample_size, int) and _is_before_0_9(self.denoiser):
            sample_size = max(sample_size, 64)  # such configs say 32, which the pipeline corrects too
        trained = sample_size * factor if isinstance(sample_size, int) else self.family.resolution
        # A video model was trained on one size, which the usual steps of 64 pixels may miss.
        video_sizes = [self.clip.size, self.clip.size[::-1]] if self.clip and not side else []
        area = math.prod(video_sizes[0]) if video_sizes else (side or trained) ** 2
        side, multiple = math.isqrt(area), factor * self.family.patch
        step = math.lcm(multiple, _BUCKET_STEP) if side >= 4 * _BUCKET_STEP else multiple
        buckets = aspect_buckets(area=area, step=step, min_side=side // 2, max_side=2 * side)
        video_sizes = [size for size in video_sizes if math.gcd(*size) % multiple == 0]
        return aspect_buckets([*buckets, *video_sizes]) if video_sizes else buckets

    def _family(self, class_name: object) -> Family:
        if family := family_of(class_name):
            return family
        fault = ""
        try:
            if family := unlisted_family(str(class_name)):
                return family
        except WdsgenError as error:
            fault = f": {error}"
        known = ", ".join(f"{family.name} ({family.pipeline})" for family in FAMILIES)
        raise WdsgenError(
            f"--model {self} is a {class_name}, which wdsgen does not know{fault}. It knows {known}. "
            "For another model, name its parts with --vae and --text-encoder, or pass functions in Python."
        )


class AbsentPipeline(Pipeline):
    """The pipeline that made a set, where it is not at hand. Its parts are `Absent` too."""

    def __init__(self, absent: Absent) -> None:
        self._models = absent.description
        parts = [about for about in self._models.values() if isinstance(about, dict) and "family" in about]
        name = parts[0]["family"] if parts else ""
        family = family_named(name) or unlisted_family(name)
        if not family:
            raise WdsgenError("The set records no pipeline that wdsgen knows. Give it again with --model.")
        self.family, self.name = family, parts[-1].get("name", family.name)
        self.text_side, self.denoiser = None, {}
        self.index = {"expand_timesteps": self._models.get("vae", {}).get("condition") == "first frame"}

    def part(self, name: str) -> Absent:
        if name not in self._models:
            raise WdsgenError(f"The set has nothing from the {name} of {self}. Give it again with --model.")
        return Absent(self._models[name])


def find_index(flag: str, name: Any) -> Pretrained:
    """A pipeline's index. A repository with both kinds keeps the same parts in both."""
    try:
        return Pretrained.find(flag, name, ["."], INDEX)
    except WdsgenError:
        if modular := Pretrained.find_or_none(flag, name, ["."], _MODULAR_INDEX):
            return modular
        raise


def _is_before_0_9(config: dict[str, Any]) -> bool:
    return bool(re.match(r"0\.[0-8]\.", config.get("_diffusers_version", "")))


def _text_side(pipeline: Any, family: Family) -> Any:
    # Without the denoiser, it is small enough to be pickled to a Ray cluster.
    text_side = copy.copy(pipeline)
    vars(text_side).update(dict.fromkeys(pipeline.components.keys() - {*family.encoders, *family.tokenizers}))
    return text_side
