"""Refusing the sets that a script of sd-scripts would misread, and the flags that it would ignore."""

import math
from argparse import Namespace
from typing import Any, NamedTuple

from wdsgen import Dataset, WdsgenError
from wdsgen.read.dataset import table_of


class ScriptFamily(NamedTuple):
    """A family as sets record it, its name for `encode --model`, and the scale that the scripts assume."""

    name: str
    model: str
    scale: float


SD = ScriptFamily("SD 1.5", "sd", 0.18215)
SDXL = ScriptFamily("SDXL", "sdxl", 0.13025)
FLUX = ScriptFamily("FLUX.1", "flux", 0.3611)
_BY_STRATEGY = {"SdTokenizeStrategy": SD, "SdxlTokenizeStrategy": SDXL, "FluxTokenizeStrategy": FLUX}

_OTHER_DATA = "WDSGEN_SET names the data; add other pictures to that set"
_FIXED_PIXELS = "the set's latents are fixed; to change pixels, train on `wdsgen export --to folder`"
_FIXED_SIZES = "the set's sizes are fixed; choose them with `wdsgen encode --aspect-buckets`"
_REFUSED = {
    "dataset_config": _OTHER_DATA,
    "train_data_dir": _OTHER_DATA,
    "reg_data_dir": _OTHER_DATA,
    "in_json": _OTHER_DATA,
    "conditioning_data_dir": "masks come from the set; give them to `wdsgen convert`",
    "color_aug": _FIXED_PIXELS,
    "random_crop": _FIXED_PIXELS,
    "face_crop_aug_range": _FIXED_PIXELS,
    "resize_interpolation": _FIXED_PIXELS,
    "bucket_no_upscale": _FIXED_SIZES,
    "min_bucket_reso": _FIXED_SIZES,
    "max_bucket_reso": _FIXED_SIZES,
    "bucket_reso_steps": _FIXED_SIZES,
    "validation_split": "sd-scripts does not validate with a --dataset_class",
    "debug_dataset": "`wdsgen preview` shows the set",
}
_DEFAULTS = {"min_bucket_reso": 256, "max_bucket_reso": 1024, "bucket_reso_steps": 64}
_NEED_THE_ENCODERS = (
    "shuffle_caption",
    "caption_tag_dropout_rate",
    "caption_dropout_every_n_epochs",
    "caption_prefix",
    "caption_suffix",
    "secondary_separator",
    "enable_wildcard",
    "token_warmup_step",
    "weighted_captions",
    "apply_t5_attn_mask",
)
_RUN_THE_ENCODERS = "leave out --cache_text_encoder_outputs, so that the script embeds the captions itself"
_AREA_RATIO = 1.25
"""Aspect buckets of one resolution differ in area by less than this."""


class Flags(Namespace):
    """A script's flags. Those that only other scripts have are off."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return 1.0 if name == "prior_loss_weight" else 0


def family_of_script(script: str, tokenize_strategy: Any) -> ScriptFamily:
    if script == "flux_train.py":  # it chooses its tokenizers after its dataset
        return FLUX
    family = _BY_STRATEGY.get(type(tokenize_strategy).__name__)
    if family is None:
        raise WdsgenError(
            "SdScriptsDataset serves the text-to-image scripts for SD, SDXL and FLUX.1, and this is another. "
            "Give it the files of `wdsgen export --to folder` instead."
        )
    return family


def check_flags(flags: Flags) -> None:
    faults = [
        f"Leave out --{name}: {reason}."
        for name, reason in _REFUSED.items()
        if getattr(flags, name) and getattr(flags, name) != _DEFAULTS.get(name)
    ]
    if faults:
        raise WdsgenError(f"Some flags would have no effect on a set. {' '.join(faults)}")


def check_latents(dataset: Dataset, family: ScriptFamily, flags: Flags) -> None:
    cure = f"Make them with `wdsgen encode --model {family.model}`."
    if "latents" not in dataset.fields:
        raise WdsgenError(f"{dataset!r} has no latents. {cure}")
    made_by, scale = _family_of(dataset, "vae"), dataset.latent_scale
    if made_by not in (None, family.name):
        raise WdsgenError(
            f"{dataset!r} has latents of {made_by}, and this script trains {family.name}. {cure}"
        )
    if not isinstance(scale, float) or not math.isclose(scale, family.scale, rel_tol=1e-4):
        raise WdsgenError(
            f"The latents of {dataset!r} have the scale {scale}, not this script's {family.scale}. {cure}"
        )
    if flags.flip_aug and not dataset.variants["flip"]:
        raise WdsgenError(
            f"--flip_aug needs mirrored latents, and {dataset!r} has none. Encode it with --flip."
        )


def check_resolution(dataset: Dataset, sizes: list[tuple[int, int]], flags: Flags) -> None:
    if not flags.resolution or not sizes:
        return
    width, height = max(sizes, key=math.prod)
    if not 1 / _AREA_RATIO <= width * height / math.prod(flags.resolution) <= _AREA_RATIO:
        raise WdsgenError(
            f"--resolution asks for {flags.resolution[0]}x{flags.resolution[1]}, and {dataset!r} has "
            f"latents of {width}x{height} pixels. Leave it out, or encode the set with "
            f"--resolutions {flags.resolution[0]}."
        )


def check_masks(dataset: Dataset, script: str, flags: Flags) -> None:
    if "loss_mask" not in dataset.fields:
        if flags.masked_loss or flags.alpha_mask:
            raise WdsgenError(
                f"{dataset!r} has no loss masks. Convert it with them, "
                "or leave out --masked_loss and --alpha_mask."
            )
    elif script == "fine_tune.py":
        raise WdsgenError(f"{dataset!r} has loss masks, which fine_tune.py ignores. Use train_db.py.")
    elif script == "sdxl_train.py" and not flags.masked_loss:
        raise WdsgenError(
            f"{dataset!r} has loss masks, which sdxl_train.py would ignore. Pass --masked_loss."
        )


def check_stored_text(dataset: Dataset, family: ScriptFamily, flags: Flags) -> None:
    if _family_of(dataset, "text_encoder") != family.name or not {"text", "pooled"} <= set(dataset.fields):
        raise WdsgenError(
            f"{dataset!r} has no text of {family.name}. Make it with `wdsgen encode --model {family.model}`, "
            f"or {_RUN_THE_ENCODERS}."
        )
    given = [f"--{name}" for name in _NEED_THE_ENCODERS if getattr(flags, name)]
    if family == SDXL and flags.max_token_length not in (None, 0, 75):
        given.append("--max_token_length")
    if given:
        raise WdsgenError(
            f"The text in {dataset!r} is embedded already, so {', '.join(given)} cannot change it. "
            f"Leave that out, or {_RUN_THE_ENCODERS}."
        )


def check_t5_length(dataset: Dataset, length: int) -> None:
    """FLUX.1 attends to its padding, so another length is another conditioning."""
    about = table_of(dataset).manifest.models["text_encoder"]
    stored = about["settings"]["max_sequence_length"]
    if stored != length:
        raise WdsgenError(
            f"The text in {dataset!r} has {stored} tokens, and this run uses {length}. "
            f"Pass --t5xxl_max_token_length {stored}, or encode the set with --text-length {length}."
        )


def _family_of(dataset: Dataset, role: str) -> str | None:
    family: str | None = table_of(dataset).manifest.models.get(role, {}).get("family")
    return family
