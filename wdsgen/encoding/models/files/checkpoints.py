"""A whole checkpoint that is given as `--model`."""

from collections.abc import Mapping
from typing import Any

from wdsgen.encoding.models.files.sections import DENOISER, VAES, Section, is_file, sections_of, text_sections
from wdsgen.runtime.errors import WdsgenError

_MARKS = {
    "SDXL": ("conditioner.embedders.0.transformer.", "conditioner.embedders.1.model."),
    "SD 1.5": ("cond_stage_model.transformer.",),
    "SD3": ("joint_blocks.0.context_block.attn.qkv.weight",),
    "FLUX.1": (
        "double_blocks.0.img_attn.qkv.weight",
        "img_in.weight",
        "txt_in.weight",
        "vector_in.in_layer.weight",
    ),
}
"""By family, the sections and the denoiser's tensors that only its checkpoints have."""


def family_of_checkpoint(sections: Mapping[str, Section]) -> str | None:
    """The name of a checkpoint's family, where its keys tell that."""
    if DENOISER not in sections:
        return None
    names = {*sections, *sections[DENOISER].tensors}
    return next((family for family, marks in _MARKS.items() if names.issuperset(marks)), None)


def listed(given: Any) -> list[Any]:
    """The value of an option that may repeat, as a list."""
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def spelled_out(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `encode`, in which a checkpoint as `model` has become its family and its parts."""
    name, options = options.get("model"), dict(options)
    if not is_file(name):
        return options
    sections = sections_of("--model", name)
    options["model"] = family_of_checkpoint(sections)
    if options["model"] is None:
        raise WdsgenError(
            f"--model {name} is a file whose family wdsgen cannot tell. Name the family, as in --model flux, "
            "and give the files of its VAE and text encoders, or a checkpoint that has them, with --vae and "
            "--text-encoder. The denoiser is not needed."
        )
    if options.get("vae") is None and options.get("only") != "text" and sections.keys() & VAES:
        options["vae"] = name
    if options.get("only") != "latents" and text_sections(sections):
        options["text_encoder"] = [*listed(options.get("text_encoder")), name]
    return options
