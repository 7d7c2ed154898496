"""What the page is told about samples: a little for a tile of the grid, and everything for one sample."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from wdsgen.browser.clips import parts_of
from wdsgen.browser.crops import buckets_of, crop_of
from wdsgen.browser.facets import class_name
from wdsgen.browser.samples import TEXTS, Samples, video_in
from wdsgen.codecs.caption_lists import listed_captions
from wdsgen.codecs.fields import ALIGNED, BYTES, IMAGE, JSON, REFERENCE, TENSOR, parse_field_name
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.controls import clip_key, holds_video, is_pages
from wdsgen.editing.pairs import other_halves
from wdsgen.runtime.arguments import format_bytes
from wdsgen.runtime.errors import StorageUnavailable, WdsgenError
from wdsgen.sources.base import PREFERRED
from wdsgen.stages.batching.buckets import is_latents

_TILE_CAPTION = 400
_LONGEST_VALUE = 20_000
_LISTED_NUMBERS = 8
_FACTS = ("frames", "fps", "duration", "start_time", "end_time", "motion", "text_length", "repeats")


def tiles(samples: Samples, numbers: Sequence[int], sort: str = "") -> list[dict[str, Any]]:
    """A tile for each sample. One that cannot be read has an "error" in place of its caption."""
    try:
        members = samples.read(numbers, ["caption"])
        captions = [samples.decoded(one, "caption") or "" for one in members]
        found = [
            {"key": key, "caption": caption[:_TILE_CAPTION]}
            for key, caption in zip(samples.keys_of(numbers), captions, strict=True)
        ]
    except StorageUnavailable:
        raise
    except WdsgenError as error:
        if len(numbers) > 1:
            half = len(numbers) // 2
            return tiles(samples, numbers[:half], sort) + tiles(samples, numbers[half:], sort)
        key = samples.table.catalog.cell("key", int(samples.rows_of(numbers)[0]))
        found = [{"key": key, "caption": "", "error": str(error)}]
    pending = samples.pending().values()
    return [
        tile
        | {
            "number": number,
            "notes": _notes(samples, number, sort),
            "seconds": samples.value("duration", number),
            "is_pending": any(is_pending[number] for is_pending in pending),
        }
        for number, tile in zip(numbers, found, strict=True)
    ]


def _notes(samples: Samples, number: int, sort: str) -> list[str]:
    notes = []
    if (preferred := samples.value(PREFERRED, number)) is not None:
        notes.append("winner" if preferred else "loser")
    if (cls := samples.value("cls", number)) is not None:
        notes.append(class_name(samples, int(cls)))
    if (repeats := samples.value("repeats", number)) not in (None, 1):
        notes.append(f"{repeats:g} repeats")
    is_said = sort in ("", *TEXTS, "width", "height", "cls", "repeats", "duration", PREFERRED)
    for name in samples.scores[:1] if is_said else [sort]:
        if (value := samples.value(name, number)) is not None:
            notes.append(f"{name} {value:.4g}" if value % 1 else f"{name} {value:.0f}")
    if size := _size(samples, number):
        notes.append(size)
    return notes


def _size(samples: Samples, number: int) -> str | None:
    width, height = samples.value("width", number), samples.value("height", number)
    return f"{width:.0f}×{height:.0f}" if width and height else None


def captions_in(samples: Samples, members: dict[str, Any]) -> list[str]:
    """A sample's caption, and then the others that its metadata lists."""
    return all_captions(samples.decoded(members, "caption") or "", samples.decoded(members, "meta"))


def all_captions(caption: str, meta: Any) -> list[str]:
    return [caption, *(text for text in listed_captions(meta) if text != caption)]


def details(samples: Samples, number: int, buckets: str) -> dict[str, Any]:
    """All about one sample. A field that cannot be read is listed with its error."""
    table, rows = samples.table, samples.rows_of([number])
    keys = [key for key in table.schema.member_names if key not in ("rows", "group")]
    members, errors = _readable(samples, number, keys)
    fields, views = [], []
    for key in keys:
        if key in members and not is_pages(key):
            try:
                fields.append({"name": key, "value": _described(samples, members, key)})
                views += _views(samples, members, key)
            except WdsgenError as error:
                errors[key] = str(error)
        if key in errors:
            fields.append({"name": key, "error": errors[key]})
    other = int(other_halves(table, rows)[0])
    return {
        "split": samples.split,
        "version": samples.version,
        "number": number,
        "key": table.catalog.cell("key", int(rows[0])),
        "origin": table.catalog.cell("origin", int(rows[0])),
        "captions": None if errors.keys() & {"caption", "meta"} else captions_in(samples, members),
        "crop": crop_of(samples, number, buckets),
        "views": views,
        "facts": _facts(samples, number, buckets),
        "fields": fields,
        "pending": [key for key, is_pending in samples.pending().items() if is_pending[number]],
        "partner": table.catalog.cell("key", other) if other >= 0 else None,
    }


def _readable(samples: Samples, number: int, keys: Collection[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """By batch key, the members that can be read, and the errors of the others."""
    members, errors = dict[str, Any](), dict[str, str]()
    try:
        return samples.read([number], keys)[0], {}
    except StorageUnavailable:
        raise
    except WdsgenError:
        for key in keys:
            try:
                members |= samples.read([number], [key])[0]
            except WdsgenError as error:
                errors[key] = str(error)
    return members, errors


def _described(samples: Samples, members: dict[str, Any], key: str) -> str:
    name = samples.table.schema.member_names[key]
    codec = parse_field_name(name)[1]
    if holds_video(key):
        facts = video_in(members, key).facts
        return f"{facts.size[0]}×{facts.size[1]}, {facts.frames:,} frames at {facts.fps:.4g} fps"
    if codec is BYTES or _is_picture(key, name):
        return f"{name}, {format_bytes(len(members[key]))}"
    value = samples.decoded(members, key)
    if codec is TENSOR:
        numbers = f" {npy.widen(value).tolist()}" if value.size <= _LISTED_NUMBERS else ""
        return f"{npy.dtype_name(value.dtype)} {list(value.shape)}" + (numbers and f" ={numbers}")
    text = json.dumps(value, indent=2, ensure_ascii=False) if codec is JSON else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _is_picture(key: str, name: str) -> bool:
    return split_tags(key)[0] == "loss_mask" or parse_field_name(name)[1] in (IMAGE, ALIGNED, REFERENCE)


def _views(samples: Samples, members: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """How the page can draw this field, if it can."""
    view = {"field": key, "title": key, "is_target": key in (*samples.picture_keys, samples.latents_key)}
    if holds_video(key):
        facts = video_in(members, key).facts
        return [view | {"kind": "clip", "title": clip_key(key), "parts": parts_of(facts), "size": facts.size}]
    if _is_picture(key, samples.table.schema.member_names[key]):
        return [view | {"kind": "picture"}]
    is_drawn = key == samples.latents_key or is_latents(split_tags(key)[0])
    if is_drawn and isinstance(samples.decoded(members, key), np.ndarray):
        return [view | {"kind": "latents"}]
    return []


def _facts(samples: Samples, number: int, chosen: str) -> list[tuple[str, str]]:
    facts = []
    if size := _size(samples, number):
        facts.append(("size", size))
    if (buckets := buckets_of(samples, chosen)) and (bucket := buckets.size_of(number)):
        facts.append(("latent grid" if buckets.is_grid else "bucket", f"{bucket[0]}×{bucket[1]}"))
    if (cls := samples.value("cls", number)) is not None:
        facts.append(("class", class_name(samples, int(cls))))
    if (preferred := samples.value(PREFERRED, number)) is not None:
        facts.append(("preference", "winner" if preferred else "loser"))
    if (group := samples.value("group", number)) is not None:
        facts.append(("group", str(group)))
    for name in (*_FACTS, *samples.scores):
        if (value := samples.value(name, number)) is not None:
            facts.append((name, f"{value:.6g}"))
    return facts
