"""The options that every conversion takes."""

import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.image import images, ppm
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.format.paths import check_split_name
from wdsgen.inputs.text import ReadOptions
from wdsgen.jobs.pools import Placement
from wdsgen.jobs.runner import Part
from wdsgen.runtime.arguments import check_choice, check_int, parse_bytes
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.cutter import SCENES


@dataclass
class Settings:
    """Each is a keyword of `convert` and `encode`, and a flag of their commands."""

    shard_size: Any = option(
        "256MB", "About how large a shard is: bytes, or text such as 256MB.", affects="placement"
    )
    workers: int | None = option(
        None, "How many processes. The bytes do not depend on it. Default: every core.", affects="nothing"
    )
    ray: str | None = option(None, "Run on the Ray cluster at this address.", affects="nothing")
    ray_gpus: int | None = option(
        None, "GPUs to ask Ray for, to run models on. Default: those it has now.", affects="nothing"
    )
    seed: int = option(0, "For the shuffle of the train split.", affects="placement")
    shuffle: bool = option(True, "Shuffle the train split while writing it.", affects="placement")
    split: Any = option(
        None,
        "Shares such as train=0.9,val=0.1, dealt by a hash of each sample's group, file or content.",
        affects="placement",
    )
    dtype: Any = option(None, "Store floating tensors as float16, bfloat16 or float32. Default: as given.")
    null: Any = option(
        None, "The encoded empty prompt for CFG dropout, or a .pt or .npy file with it.", affects="nothing"
    )
    on_error: str = option("stop", "At an unusable sample: stop, or skip it and list it.", affects="nothing")
    overwrite: bool = option(
        False,
        "Replace the wdsgen set at DEST, which stays whole until the new one commits.",
        affects="nothing",
    )
    update: bool = option(
        False,
        "Bring the set at DEST in line with SRC. Options that are not given stay as they were.",
        affects="nothing",
    )
    allow_shrink: bool = option(
        False, "Let --update go on where SRC has lost over half of its samples.", affects="nothing"
    )
    restore_removed: bool = option(
        False, "Let --update bring back the samples that were removed by hand.", affects="nothing"
    )
    dry_run: bool = option(False, "Say what would be done, and write nothing.", affects="nothing")
    part: Any = option(
        None,
        "For job arrays: do one share of the work, such as 3/8. The last part to end makes the version.",
        affects="nothing",
    )
    image_format: str | None = option(
        None,
        "jpg, png, webp, or ppm (raw pixels: large, fastest to read). Default: what suits the source.",
    )
    max_side: int | None = option(None, "Shrink images that have a longer side.")
    short_side: int | None = option(None, "Shrink images until their shorter side is at most this.")
    clips: Any = option(
        None, "Cut videos into clips: scenes for one of each shot, or a number of seconds for even parts."
    )
    keep_metadata: bool = option(False, "Keep the position and owner tags of pictures and videos.")
    encoding: str | None = option(None, "Of text files, such as cp1252. Default: UTF-8 or UTF-16.")
    max_pixels: int = option(Limits.max_pixels, "The largest image to accept.", affects="nothing")
    max_line_size: Any = option("64MB", "The longest line of text to accept.", affects="nothing")
    max_array_size: Any = option("2GB", "The largest field of one sample to accept.", affects="nothing")

    keeps_authors: ClassVar[bool] = False
    """Whether the hand values of a set that is the source stay hand values."""

    def __post_init__(self) -> None:
        for name in ("shard_size", "max_line_size", "max_array_size"):
            setattr(self, name, parse_bytes(name, getattr(self, name)))
        for name in ("workers", "max_side", "short_side"):
            if getattr(self, name) is not None:
                setattr(self, name, check_int(name, getattr(self, name)))
        self.seed, self.max_pixels = check_int("seed", self.seed, 0), check_int("max_pixels", self.max_pixels)
        if self.ray_gpus is not None:
            self.ray_gpus = check_int("ray_gpus", self.ray_gpus, 0)
            if self.ray is None:
                raise WdsgenError("--ray-gpus asks a Ray cluster for GPUs. Give its address with --ray.")
        if self.update and self.overwrite:
            raise WdsgenError("--update keeps what has not changed, and --overwrite nothing. Give only one.")
        self.part = None if self.part is None else _part(self.part)
        self.clips = None if self.clips is None else _clips(self.clips)
        self.split = None if self.split is None else _shares(self.split)
        self.dtype = None if self.dtype is None else npy.float_name(self.dtype)
        check_choice("on_error", self.on_error, ("stop", "skip"))
        if self.image_format is not None:
            name = str(self.image_format).lower().replace("jpeg", "jpg")
            self.image_format = check_choice("image_format", name, images.FORMATS)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise WdsgenError(f"{self.encoding!r} is no known encoding. Try cp1252 or utf-16.") from None

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(Limits(self.max_pixels, self.max_line_size, self.max_array_size), self.encoding)

    @property
    def tolerance(self) -> str:
        """The settings that decide which samples are left out, in the words that sets' hashes have."""
        return (
            f"{self.on_error} Limits(max_pixels={self.max_pixels}, max_line_size={self.max_line_size}, "
            f"max_array_size={self.max_array_size})"
        )

    @property
    def resizes_files(self) -> bool:
        """Whether stored pictures may be many times larger or smaller than their files."""
        return bool(self.max_side or self.short_side or self.image_format == ppm.SUFFIX)

    def store_options(self, image_format: str | None) -> StoreOptions:
        """`image_format` is the one that suits the source."""
        return StoreOptions(
            self.dtype,
            self.image_format or image_format,
            self.max_side,
            self.reading.limits,
            keep_metadata=self.keep_metadata,
            stores_films=True,
            short_side=self.short_side,
        )

    def option_values(self) -> dict[str, Any]:
        return dict(vars(self))

    def placement(self, runs_models: bool = False, least_size: int = 0) -> Placement:
        return Placement(self.workers, self.ray, self.ray_gpus, runs_models, least_size)


def _shares(given: Any) -> dict[str, float]:
    try:
        pairs = (
            given.items() if isinstance(given, Mapping) else [part.split("=") for part in given.split(",")]
        )
        shares = {check_split_name(name.strip()): float(share) for name, share in pairs}
        if (
            len(shares) == len(pairs)
            and min(shares.values()) >= 0
            and math.isclose(sum(shares.values()), 1, abs_tol=1e-6)
        ):
            return shares
    except (ValueError, TypeError, AttributeError):
        pass
    raise WdsgenError(f"split must give shares that add up to 1, such as train=0.9,val=0.1, not {given!r}.")


def _clips(given: Any) -> str | float:
    if given == SCENES:
        return SCENES
    with suppress(ValueError, TypeError):
        if not isinstance(given, bool) and 0 < float(given) < math.inf:
            return float(given)
    raise WdsgenError(f"clips must be {SCENES!r} or a number of seconds above 0, not {given!r}.")


def _part(given: Any) -> Part:
    try:
        number, count = map(int, given.split("/")) if isinstance(given, str) else map(operator.index, given)
        if 0 <= number <= count > 0:
            return number, count
    except (ValueError, TypeError):
        pass
    raise WdsgenError(f"part must be such as 3/8 or (3, 8), numbered from 0 or from 1, not {given!r}.")
