"""What a kohya subset's settings make of one image: its caption, its loss mask and its repeats."""

from typing import NamedTuple

import numpy as np

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.codecs.image.images import split_alpha
from wdsgen.codecs.limits import Limits
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import InputChunk, Sample
from wdsgen.sources.pictures.base import Picture


@stable_form("Settings", "repeats is_reg class_tokens prefix suffix alpha_mask all_lines has_json")
class Settings(NamedTuple):
    """Those settings of an image's subset that change its sample."""

    repeats: int
    is_reg: bool | None
    """None in a set without regularisation images."""
    class_tokens: str
    prefix: str
    suffix: str
    alpha_mask: bool
    all_lines: bool
    """Each line of the caption is an alternative. Otherwise only the first counts."""
    has_json: bool
    """Some subset has `all_lines`, so every sample lists its captions."""


def with_settings(sample: Sample, settings: Settings, limits: Limits) -> Sample:
    """The sample of an image and its caption file, as kohya would read it."""
    captions, notes = _captions(sample[CAPTION] or "", settings)
    sample = sample | {"__columns__": {"repeats": settings.repeats}, "__notes__": notes}
    if captions:
        sample[CAPTION] = captions[0]
    if settings.has_json:
        sample["json"] = {"captions": captions}
    if settings.alpha_mask and sample[LOSS_MASK] is None:
        sample["jpg"], sample[LOSS_MASK] = split_alpha(sample["jpg"], limits)
    if settings.is_reg is not None:
        sample["is_reg.npy"] = np.array(settings.is_reg)
    return sample


def _captions(text: str, settings: Settings) -> tuple[list[str], list[str]]:
    """The alternative captions, and what a summary should count about them."""
    lines, notes = [line for part in text.split("\n") if (line := part.strip())], []
    if not lines and settings.class_tokens:
        lines = [settings.class_tokens]
        notes.append("captions taken from class tokens")
    if len(lines) > 1 and not settings.all_lines:
        lines = lines[:1]
        notes.append("captions cut to their first line, as kohya does")
    if settings.all_lines and any("{" in line and "|" in line for line in lines):
        notes.append("captions with {a|b} wildcards kept as typed")
    joined = (" ".join(filter(None, (settings.prefix, line, settings.suffix))) for line in lines or [""])
    return list(filter(None, joined)), notes


def with_repeats(chunk: InputChunk, repeats: int) -> InputChunk:
    return chunk._replace(data=chunk.data._replace(settings=chunk.data.settings._replace(repeats=repeats)))


def balanced_repeats(repeats: list[int], wanted: int) -> list[int]:
    """kohya's repeats for regularisation images, which it draws as often in all as the training images.

    Images are taken in order, each with its own repeats, until they reach `wanted`; the rest get 0. If all
    of them fall short, each in turn gets one more.
    """
    taken, total = [], 0
    for own in repeats:
        taken.append(own if total < wanted else 0)
        total += taken[-1]
    each, rest = divmod(max(wanted - total, 0), len(repeats))
    return [own + each + (i < rest) for i, own in enumerate(taken)]


def merged(chunks: list[InputChunk]) -> list[InputChunk]:
    """Store an image once, with all its repeats, where several subsets read it alike."""
    found: dict[object, InputChunk] = {}
    for number, chunk in enumerate(chunks):
        key = with_repeats(chunk, 0) if isinstance(chunk.data, Picture) else number
        if key in found:
            chunk = with_repeats(chunk, chunk.data.settings.repeats + found[key].data.settings.repeats)
        found[key] = chunk
    return list(found.values())
