"""What a subset's settings make of one image or video: its captions, its loss mask and its repeats."""

import numpy as np

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.codecs.image.images import split_alpha
from wdsgen.codecs.limits import Limits
from wdsgen.sources.pictures.base import Picture, PictureChunk, has_picture
from wdsgen.sources.pictures.settings import SampleSettings
from wdsgen.sources.trainers.masks import red_channel, stretched_to
from wdsgen.write.sample import Sample


def settings_of(picture: Picture) -> SampleSettings:
    assert picture.settings, "every picture of a subset has settings"
    return picture.settings


def with_settings(sample: Sample, settings: SampleSettings, limits: Limits) -> Sample:
    """The sample as its trainer would read it."""
    fields = sample.fields
    if settings.whole_caption:
        texts = fields["json"]["captions"] if fields["json"] else [fields[CAPTION] or ""]
        captions = [settings.prefix + text for text in texts if settings.prefix or text]
        notes: list[str] = []
    else:
        captions, notes = _captions_by_line(fields[CAPTION] or "", settings)
    if captions:
        fields[CAPTION] = captions[0]
    fields["json"] = {"captions": captions} if settings.has_json else None
    if settings.red_mask:
        fields[LOSS_MASK] = red_channel(fields[LOSS_MASK], limits)
        if settings.stretch_mask:
            fields[LOSS_MASK] = stretched_to(fields[LOSS_MASK], fields["jpg"], limits)
    elif settings.alpha_mask and fields[LOSS_MASK] is None:
        fields["jpg"], fields[LOSS_MASK] = split_alpha(fields["jpg"], limits)
    if settings.is_reg is not None:
        fields["is_reg.npy"] = np.array(settings.is_reg)
    columns = {"repeats": settings.repeats}
    return Sample(
        fields, sample.name, columns=columns, notes=notes, hash_order="__key__ * __columns__ is_reg.npy"
    )


def _captions_by_line(text: str, settings: SampleSettings) -> tuple[list[str], list[str]]:
    """The alternative captions as kohya reads them, and what the summary should count about them."""
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    notes = []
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
    settings = settings_of(chunk.data)._replace(repeats=repeats)
    return chunk._replace(data=chunk.data._replace(settings=settings))


def merged(chunks: list[PictureChunk]) -> list[PictureChunk]:
    """Where several subsets read a file in the same way, store it once with the sum of its repeats."""
    found: dict[str | int, PictureChunk] = {}
    for number, chunk in enumerate(chunks):
        if not has_picture(chunk):
            found[number] = chunk
            continue
        key, repeats = repr(with_repeats(chunk, 0)), settings_of(chunk.data).repeats
        if (earlier := found.get(key)) and has_picture(earlier):
            repeats += settings_of(earlier.data).repeats
        found[key] = with_repeats(chunk, repeats)
    return list(found.values())
