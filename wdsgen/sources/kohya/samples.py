"""What a kohya subset's settings make of one image: its caption, its loss mask and its repeats."""

from typing import NamedTuple

import numpy as np

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.codecs.image.images import split_alpha
from wdsgen.codecs.limits import Limits
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.pictures.base import PictureChunk, has_picture, pictures_in
from wdsgen.write.sample import Sample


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
    fields = sample.fields
    captions, notes = _captions(fields[CAPTION] or "", settings)
    if captions:
        fields[CAPTION] = captions[0]
    if settings.has_json:
        fields["json"] = {"captions": captions}
    if settings.alpha_mask and fields[LOSS_MASK] is None:
        fields["jpg"], fields[LOSS_MASK] = split_alpha(fields["jpg"], limits)
    if settings.is_reg is not None:
        fields["is_reg.npy"] = np.array(settings.is_reg)
    columns = {"repeats": settings.repeats}
    return Sample(
        fields, sample.name, columns=columns, notes=notes, hash_order="__key__ * __columns__ is_reg.npy"
    )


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


def with_repeats(chunk: PictureChunk, repeats: int) -> PictureChunk:
    if not has_picture(chunk):
        return chunk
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


def merged(chunks: list[PictureChunk]) -> list[PictureChunk]:
    """Store an image once, with all its repeats, where several subsets read it alike."""
    found: dict[object, PictureChunk] = {}
    for number, chunk in enumerate(chunks):
        key = with_repeats(chunk, 0) if has_picture(chunk) else number
        if key in found:
            chunk = with_repeats(chunk, sum(one.settings.repeats for one in pictures_in([chunk, found[key]])))
        found[key] = chunk
    return list(found.values())
