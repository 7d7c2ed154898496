"""Keeping a sample's pictures aligned when `add` gives it an image, a video, a mask or a further image."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.base import Description, StoreOptions
from wdsgen.codecs.fields import ALIGNED, Field, decode_value
from wdsgen.codecs.image.alignment import same_proportions
from wdsgen.codecs.image.images import measure_image
from wdsgen.codecs.optional import forms_of, targets
from wdsgen.codecs.video.codec import PAGES, is_video_key
from wdsgen.codecs.video.controls import control_of, is_control, pages_key
from wdsgen.codecs.video.spans import FILM, SPAN, is_span_name
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.records import Record, make_record
from wdsgen.write.sample import Sample

_OF_THE_VIDEO = ("width", "height", "frames", "fps", "duration", FILM + SPAN)


def fitted_record(
    table: Table, row: int, values: Mapping[str, Any], key: str, options: StoreOptions
) -> Record:
    """The record of the values that are added to a row, given by their names in the tar.

    A new loss mask or aligned image is fitted to the sample's image or video, as in a conversion. A new
    image or video is refused unless it fits the stored mask and aligned images that it does not replace.
    """
    fields = {name: Field(name) for name in values}
    keys = {field.key for field in fields.values()}
    aligned = [name for name, field in fields.items() if _follows_target(field)]
    values, notes = dict(values), []
    if aligned and not targets(keys) and (size := _target_size(table, row)):
        target = Description(image_size=size)
        for name in aligned:
            field, value = fields[name], decode_value(name, values[name], options.limits)
            stored_name = field.codec.stored_name(name, field.key, options)
            del values[name]
            values[stored_name] = field.codec.encode(stored_name, field.key, value, target, options)
        notes = target.notes
    _require_same_forms(table, row, fields.values())
    controls = [one for one in table.schema.fields if is_control(one)]
    if targets(keys) and controls:
        _require_new_controls(table, row, controls, keys)
    if any(map(is_control, keys)) and not targets(keys):
        return _with_controls(table, row, Sample(values, notes=notes), key, options)
    record = make_record(Sample(values, notes=notes), key, "", options)
    if record.image_size:
        _require_stored_pictures_fit(table, row, record.image_size, keys)
    return record


def _with_controls(table: Table, row: int, sample: Sample, key: str, options: StoreOptions) -> Record:
    """The record of values that include a control video, which is paired with the row's stored video."""
    videos = list(filter(is_video_key, table.schema.fields))
    [stored] = table.reader.read_raw(np.array([row]), videos, sparing=True)
    del stored["__key__"]
    whole = replace(sample, fields=sample.fields | stored)
    record = make_record(whole, key, "", replace(options, stores_films=True))
    record.films.clear()
    for name in (*stored, PAGES):
        record.members.pop(name, None)
    record.columns = {name: one for name, one in record.columns.items() if name not in _OF_THE_VIDEO}
    return record


def _require_same_forms(table: Table, row: int, given: Iterable[Field]) -> None:
    """A value takes the place of the member with its batch key, so it cannot replace another container."""
    for field in given:
        if others := forms_of(field, table.schema.fields) - {field.key}:
            [stored] = table.reader.read_raw(np.array([row]), others, sparing=True)
            if name := min(stored.keys() - {"__key__"}, default=None):
                raise WdsgenError(f"it has {name}, which {field.name} cannot replace. Give it in that format")


def _require_new_controls(table: Table, row: int, controls: list[str], given: set[str]) -> None:
    """A stored control is paired with the frames of the stored video, and with no others."""
    kept = [key for key in controls if key not in given]
    [stored] = table.reader.read_raw(
        np.array([row]), {key if is_span_name(key) else pages_key(key) for key in kept}, sparing=True
    )
    if name := next(filter(None, map(control_of, stored)), None):
        raise WdsgenError(
            f"its control video {name} is paired with the stored video. Give that again in the same call"
        )


def _follows_target(field: Field) -> bool:
    """Whether the field must have the proportions of its sample's image or video."""
    return field.codec is ALIGNED or field.key == "loss_mask"


def _target_size(table: Table, row: int) -> Size | None:
    """The width and height of the row's image or video as it is stored, or None if it has neither."""
    if not targets(table.schema.fields):
        return None
    names = [one for one in ("image_width", "image_height", "width", "height") if one in table.catalog.names]
    [cells] = table.index.cells(names, np.array([row]))
    if "image_width" in cells:  # `encode` has cropped the picture, and `width` is that of the original
        return cells["image_width"], cells["image_height"]
    return (cells["width"], cells["height"]) if "width" in cells else None


def _require_stored_pictures_fit(table: Table, row: int, size: Size, replaced: set[str]) -> None:
    kept = [one for one in table.schema.fields.values() if _follows_target(one) and one.key not in replaced]
    if not kept:
        return
    [stored] = table.reader.read_raw(np.array([row]), [field.key for field in kept], sparing=True)
    for field in kept:
        if field.name not in stored:
            continue
        width, height = measure_image(stored[field.name])
        if not same_proportions((width, height), size):
            raise WdsgenError(
                f"the new picture is {size[0]}×{size[1]}, and does not fit the sample's {field.key} of "
                f"{width}×{height}. Keep the proportions, or give a new {field.key} in the same call"
            )
