"""Refusing sets whose tensors are not those that musubi-tuner would cache."""

import re

import numpy as np

from wdsgen.codecs.image.further import first_of
from wdsgen.exporting.musubi.architectures import BY_FAMILY, KLEIN_9B, KLEIN_9B_WIDTH, Architecture
from wdsgen.read.pending import require_current
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError

_OWN_CACHE = "export the set of pictures or clips with --to folder, and run musubi-tuner's caching scripts"


def architecture_of(table: Table) -> Architecture:
    """The cache that the split goes into, if it fits one. Only the index is read."""
    family = _family(table)
    architecture = BY_FAMILY[family]
    if family == "FLUX.2 klein" and (table.schema.fields["text"].shape or ())[-1] == KLEIN_9B_WIDTH:
        architecture = KLEIN_9B
    controls = control_keys(table) if architecture.controls != "none" else []
    _check_first_frame(table)
    _check_values(table, architecture, controls)
    _check_text(table, family, architecture)
    _check_controls(table, family, architecture, controls)
    return architecture


def control_keys(table: Table) -> list[str]:
    """The batch keys of the further images' latents, by name and number, as a text encoder sees them."""
    firsts = {f"{name}_latents" for name in table.manifest.models["vae"].get("images", ())}

    def order(key: str) -> tuple[str, int]:
        first = first_of(key)
        if first in firsts:
            return first.removesuffix("_latents"), int(re.findall(r"\d+", key)[-1])
        return key.removesuffix("_latents"), 1

    return sorted((key for key in table.schema.fields if key in firsts or first_of(key) in firsts), key=order)


def _family(table: Table) -> str:
    of_vae, of_text = (table.manifest.models.get(role, {}).get("family") for role in ("vae", "text_encoder"))
    family = of_vae or of_text
    if family and family not in BY_FAMILY:
        raise WdsgenError(
            f"{table.root} was encoded for {family}, and musubi-tuner 0.3.4 has no cache for that. Encode it "
            f"for one of these: {', '.join(BY_FAMILY)}. Or, for a later musubi-tuner, {_OWN_CACHE}."
        )
    if not family or of_vae != of_text or not {"latents", "text"} <= table.schema.fields.keys():
        raise WdsgenError(
            f"musubi-tuner's cache has the latents and the text of one pipeline, and {table} does not have "
            "both. Run `wdsgen encode` with --model and without --only, and export the result."
        )
    return family


def _check_first_frame(table: Table) -> None:
    vae = table.manifest.models["vae"]
    if vae.get("condition") == "first frame":
        raise WdsgenError(
            f"{table.root} was encoded for Wan 2.2 5B, which musubi-tuner does not train. Encode it for "
            "Wan 2.1 or Wan 2.2 A14B."
        )
    if vae.get("last_frame"):
        raise WdsgenError(
            f"{table.root} has each clip's last frame as a condition, and musubi-tuner caches only the "
            "first. Encode it for an image-to-video model with --no-last-frame."
        )


def _check_values(table: Table, architecture: Architecture, controls: list[str]) -> None:
    needed = ["latents", "text", "pooled", "condition", "image_embeds"]
    require_current(table, [*needed, *controls, "caption"])
    if architecture.needs_control or architecture.controls == "one":
        needed += controls[:1]
    for key in needed:
        if key in table.schema.fields and (missing := table.index.count_missing(key)):
            raise WdsgenError(
                f"{missing:,} of the {len(table):,} samples of {table} have no {key}. Encode them, or leave "
                f"them out with --where has_{key}."
            )


def _check_text(table: Table, family: str, architecture: Architecture) -> None:
    model = table.manifest.models["text_encoder"]
    lengths = table.index.dimension("text", 0)
    if (length := architecture.text_length) and (lengths != length).any():
        raise WdsgenError(
            f"The text of {table.root} has {lengths.max()} tokens, and musubi-tuner trains {family} on "
            f"{length}. Encode it with --text-length {length}."
        )
    if (length := architecture.longest_text) and (table.schema.text_length or 0) > length:
        raise WdsgenError(
            f"The text of {table.root} has up to {table.schema.text_length} tokens, and musubi-tuner trains "
            f"{family} on {length} at most. Encode it with --text-length {length}."
        )
    if (side := architecture.shown_side) and model.get("pictures", {}).get("side") != side:
        raise WdsgenError(
            f"musubi-tuner shows {family}'s text encoder each control at an area of {side}×{side}, and the "
            f"text of {table.root} was made at another. Encode it for Qwen-Image-Edit-Plus, or {_OWN_CACHE}."
        )


def _check_controls(table: Table, family: str, architecture: Architecture, controls: list[str]) -> None:
    if architecture.needs_control and not controls:
        raise WdsgenError(
            f"musubi-tuner trains {family} on pairs, and {table} has no further image. Encode it with "
            "--images control=FOLDER."
        )
    if architecture.controls != "one" or not controls:
        return
    if others := [key for key in controls[1:] if table.index.has(key).any()]:
        raise WdsgenError(
            f"musubi-tuner gives {family} one control, and {table} has {others[0]} beside {controls[0]}. "
            "Encode it with one further image for each sample."
        )
    if architecture.aligns_control:
        sizes = [
            [table.index.dimension(key, axis) for axis in (-3, -2, -1)] for key in ("latents", controls[0])
        ]
        if not np.array_equal(sizes[0], sizes[1]):
            raise WdsgenError(
                f"musubi-tuner gives {family} a control of its clip's size and length, and the {controls[0]} "
                f"of {table} differ from their latents. Encode it with aligned control videos, or with none."
            )
