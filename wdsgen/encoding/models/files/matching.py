"""Which of a pipeline's parts the files and folders beside `--model` stand for."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.files.checkpoints import family_of_checkpoint
from wdsgen.encoding.models.files.sections import VAES, Section, is_file, sections_of, text_sections
from wdsgen.encoding.models.files.single_file import MisfitError, SingleFile
from wdsgen.encoding.models.pretrained import Pretrained, library
from wdsgen.runtime.errors import WdsgenError

_FLAG = "--text-encoder"
_LOOKALIKES = (
    {"SD 1.5": "vae.ft.(mse|ema)|kl.f8", "SDXL": "sd.?xl"},
    {"FLUX.1": r"^ae\.|flux", "SD3": "sd.?3"},
    {"Wan": "(?<![a-z])wan", "Qwen-Image": "qwen"},
)
"""Families whose VAEs have the same keys and shapes, and the names under which those VAEs are published."""


class Slot(NamedTuple):
    """One of a pipeline's text encoders."""

    kind: Any
    config: dict[str, Any]


class _Candidate(NamedTuple):
    """One model in a file or folder that was given."""

    given: Any
    fits: dict[str, Pretrained]
    """By the name of each encoder that it fits, the part that it would be."""
    fault: MisfitError | None
    is_whole: bool
    """It is one of several models in a checkpoint or a pipeline."""


def match_vae(name: Any, family: Family, config: dict[str, Any]) -> SingleFile:
    sections = sections_of("--vae", name)
    section = next((sections[prefix] for prefix in (*VAES, "") if prefix in sections), None)
    if section is None:
        raise WdsgenError(f"--vae {name} has no VAE. Give the file of the VAE of {family.name}.")
    kind = getattr(library("diffusers"), config.get("_class_name", ""), None)
    if kind is None:
        raise WdsgenError(f"This diffusers lacks the VAE of {family.name}. Upgrade diffusers.")
    part = SingleFile.of("--vae", section, config, kind=kind, role=f"the VAE of {family.name}")
    whose, file = family_of_checkpoint(sections), os.path.basename(section.path).lower()
    for names in _LOOKALIKES:
        named = [whose] if whose else [one for one, pattern in names.items() if re.search(pattern, file)]
        own = [one for one in names if family.name.startswith(one)]
        if own and named and named[0] in names and own[0] not in named:
            raise WdsgenError(
                f"--vae {name} is the VAE of {named[0]}, by its {'denoiser' if whose else 'name'}, and only "
                f"has the shapes of the VAE of {family.name}. "
                f"Give that VAE{'' if whose else ', or rename the file'}."
            )
    return part


def match_encoders(given: Sequence[Any], family: Family, slots: Mapping[str, Slot]) -> dict[str, Pretrained]:
    """By the encoder's name, what replaces it. A split file or folder goes before a checkpoint's model."""
    towers = [name for name in given if is_file(name) and _is_tower(name)]
    tower = sections_of(_FLAG, towers[0])[""].path if towers else None
    candidates = []
    for name in given:
        if not is_file(name):
            candidates += _in_folder(name, family, slots)
        elif name not in towers:
            sections = text_sections(sections_of(_FLAG, name))
            if not sections:
                raise WdsgenError(f"{_FLAG} {name} has no text encoder. Give those of {family.name}.")
            candidates += [_in_file(name, section, family, slots, tower) for section in sections]
    parts: dict[str, Pretrained] = {}
    for one in sorted(candidates, key=lambda one: (one.is_whole, not one.fits, len(one.fits))):
        if free := sorted(one.fits.keys() - parts.keys()):
            parts[free[0]] = replace(one.fits[free[0]], is_replacement=True)
        elif one.fault and not (one.is_whole and len(parts) == len(slots)):
            raise one.fault
        elif not one.is_whole:
            raise WdsgenError(
                f"{_FLAG} {one.given} and {parts[min(one.fits)]} are both the {min(one.fits)} of "
                f"{family.name}. Give only one of them."
            )
    if towers and (len(towers) > 1 or not any(isinstance(part, SingleFile) for part in parts.values())):
        raise WdsgenError(
            f"{_FLAG} {towers[-1]} is only a vision tower. Give one, beside its model's GGUF file."
        )
    return parts


def _is_tower(name: Any) -> bool:
    section = sections_of(_FLAG, name).get("")
    return section is not None and section.architecture == "clip"


def _in_file(
    name: Any, section: Section, family: Family, slots: Mapping[str, Slot], tower: str | None
) -> _Candidate:
    fits: dict[str, Pretrained] = {}
    faults, sees = [], family.shows is not None
    for part, (kind, config) in slots.items():
        about = {
            "kind": kind,
            "role": f"the {part} of {family.name}",
            "sees": sees,
            "last_layer": family.last_layer,
        }
        try:
            fits[part] = SingleFile.of(_FLAG, section, config, tower=tower if sees else None, **about)
        except MisfitError as fault:
            faults.append(fault)
    nearest = None if fits else max(faults, key=lambda fault: fault.share)
    return _Candidate(name, fits, nearest, bool(section.prefix))


def _in_folder(name: Any, family: Family, slots: Mapping[str, Slot]) -> list[_Candidate]:
    inside = [found for part in sorted(slots) if (found := Pretrained.find_or_none(_FLAG, name, [part]))]
    candidates = []
    for files in inside or [Pretrained.find(_FLAG, name, ["."])]:
        fits = {
            part: files for part, slot in slots.items() if _outline(slot.config) == _outline(files.config)
        }
        if (own := os.path.basename(str(files))) in fits:
            fits = {own: files}
        wanted = " and ".join(_outline(slot.config) for slot in slots.values())
        fault = MisfitError(
            f"{_FLAG} {files} is {_outline(files.config)}, and {family.name} takes {wanted}. "
            "Give such a model, or name this model's own family and size with --model."
        )
        candidates.append(_Candidate(name, fits, None if fits else fault, bool(inside)))
    return candidates


def _outline(config: Mapping[str, Any]) -> str:
    """What a denoiser relies on in its text encoder."""
    text = config.get("text_config") or config
    kind = re.sub("_text(_model)?$", "", str(config.get("model_type", "model")))
    return f"a {kind} of width {text.get('hidden_size') or text.get('d_model')}"
