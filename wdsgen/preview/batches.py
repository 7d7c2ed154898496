"""The contact sheet of a Loader's batches: what each card shows of its sample."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import ALIGNED, REFERENCE, scores_of
from wdsgen.codecs.video.controls import clip_key
from wdsgen.preview.cards import Card, Row, strip
from wdsgen.preview.false_colour import Colouring, fit_colours, with_frames
from wdsgen.preview.sheet import Bar, draw_sheet
from wdsgen.read.dataset import Dataset, table_of
from wdsgen.stages.batching.buckets import is_latents

Batch = Mapping[str, Any]
Decode = Callable[[Any], Any]
"""Decodes a sample's latents to a uint8 tensor [3,H,W], or [3,T,H,W] for a clip."""

_MOST_CARDS = 32
_MOST_FRAMES = 6
_MOST_SEARCHED = 1_000_000
"""Finding an origin reads every key of the index, which takes too long in a larger set."""


def draw_batches(
    dataset: Dataset,
    batches: Sequence[Batch],
    about: Sequence[str],
    buckets: Sequence[Bar],
    *,
    decode: Decode | None = None,
    are_pairs: bool = False,
    row_title: str | None = None,
) -> Image.Image:
    """A contact sheet of batches from `dataset`, under the lines of `about` and a histogram of `buckets`.

    Args:
        decode: Adds the decoded latents to each card.
        are_pairs: The batches hold preference pairs, and each pair gets one card.
        row_title: Replaces the step as the title of every row.
    """
    origins = _origins(dataset, [key for batch in batches for key in batch["__key__"]])
    references = [key for key, field in dataset.fields.items() if field.codec is REFERENCE]
    aligned = list(
        {clip_key(key): None for key, field in dataset.fields.items() if field.kind == ALIGNED.kind}
    )
    rows = rows_of(batches, dataset.classes, origins, decode, references + aligned, are_pairs)
    if row_title:
        rows = [row._replace(title=row_title) for row in rows]
    return draw_sheet(table_of(dataset).root.name, about, buckets, rows)


def rows_of(
    batches: Sequence[Batch],
    classes: Sequence[str] | None,
    origins: Mapping[str, str],
    decode: Decode | None = None,
    further: Sequence[str] = (),
    are_pairs: bool = False,
) -> list[Row]:
    """A row of cards for each batch. A card shows its sample's origin, or its key if `origins` lacks it.

    Args:
        further: The batch keys of reference and aligned images.
        are_pairs: The batches hold preference pairs, and each pair gets one card.
    """
    colour = None
    if _has(batches[0], "latents"):
        colour = fit_colours([_array(batch["latents"]) for batch in batches])
    rows = []
    for batch in batches:
        cards = [
            _card(batch, i, classes, origins, _views(batch, i, further, colour, decode))
            for i in range(min(len(batch["__key__"]), _MOST_CARDS))
        ]
        if are_pairs:
            cards = _in_pairs(cards, batch["group"].tolist())
        rows.append(Row(_title(batch), _shapes(batch), cards))
    return rows


def _origins(dataset: Dataset, keys: list[str]) -> dict[str, str]:
    """The file that each sample came from, by key. A key that several samples share is left out."""
    if len(dataset) > _MOST_SEARCHED:
        return {}
    table = table_of(dataset)
    rows: dict[str, list[int]] = {key: [] for key in keys}
    for row, key in enumerate(table.selected(table.catalog.column("key"))):
        if key in rows:
            rows[key].append(row)
    origins = table.selected(table.catalog.column("origin"))
    # Other people's tars may use the same keys in every shard.
    return {key: origins[found[0]] for key, found in rows.items() if len(found) == 1}


def _title(batch: Batch) -> str:
    title = f"step {batch['__step__']}"
    if "__rank__" in batch:
        title += f", rank {batch['__rank__']}"
    if (count := len(batch["__key__"])) > _MOST_CARDS:
        title += f", the first {_MOST_CARDS} of {count:,}"
    return title


def _shapes(batch: Batch) -> str:
    return "    ".join(
        f"{key} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
        for key, value in batch.items()
        if _has(batch, key) and key not in ("valid", "group", "dropped")
    )


def _has(batch: Batch, key: str) -> bool:
    """Whether the batch has a tensor under this key."""
    return hasattr(batch.get(key), "shape")


def _card(
    batch: Batch,
    i: int,
    classes: Sequence[str] | None,
    origins: Mapping[str, str],
    frames: Mapping[str, Sequence[Image.Image]],
) -> Card:
    key = batch["__key__"][i]
    return Card(
        views={name: strip(view) for name, view in frames.items()},
        caption=batch["caption"][i] if "caption" in batch else None,
        notes=_notes(batch, i, classes),
        origin=origins.get(key, key),
        dropped="dropped" in batch and bool(batch["dropped"][i]),
        padding=not batch["valid"][i],
        spans={name: len(view) for name, view in frames.items() if len(view) > 1},
    )


def _in_pairs(cards: list[Card], groups: list[int]) -> list[Card]:
    """Join the two cards of each preference pair. A sample whose partner is missing keeps its card."""
    joined = []
    for _, run in groupby(zip(groups, cards, strict=False), itemgetter(0)):
        members = [card for _, card in run]
        if len(members) == 2:
            joined.append(_side_by_side(*members))
        else:
            joined += members
    return joined


def _side_by_side(winner: Card, loser: Card) -> Card:
    views, spans = {}, {}
    for side, card in (("winner", winner), ("loser", loser)):
        for key, view in card.views.items():
            name = side if key == "image" else f"{side}'s {key}"
            views[name] = view
            if key in card.spans:
                spans[name] = card.spans[key]
    return winner._replace(views=views, spans=spans)


def _views(
    batch: Batch, i: int, further: Sequence[str], colour: Colouring | None, decode: Decode | None
) -> dict[str, list[Image.Image]]:
    """The frames of each view of sample `i`. A still picture is a single frame."""
    views = {}
    for key in (*further, "image", "video"):
        if _has(batch, key):
            views[key] = [_picture(frame) for frame in _frames(batch[key][i])]
    if colour:
        keys = _latent_keys(batch)
        if decode:
            for key in keys:
                name = "decoded" if key == "latents" else f"decoded {key.removesuffix('_latents')}"
                views[name] = [_picture(frame) for frame in _frames(decode(batch[key][i]))]
        for key in keys:
            views[key] = [colour(frame) for frame in _frames(batch[key][i])]
    if _has(batch, "loss_mask"):
        first_channel = _frames(batch["loss_mask"][i])[0][:1]
        views["loss_mask"] = [_picture(first_channel * 255)]
    return views


def _latent_keys(batch: Batch) -> list[str]:
    """The keys of the latents that have the target's channels, and so can share its colours and its VAE."""
    channels = batch["latents"].shape[1:2]
    others = [key for key in batch if key != "latents" and is_latents(key) and _has(batch, key)]
    return [*(key for key in others if batch[key].shape[1:2] == channels), "latents"]


def _drawn_frames(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _MOST_FRAMES)).round().astype(int).tolist()


def _frames(tensor: Any) -> list[np.ndarray]:
    """One sample's tensor as the planes [C,H,W] of each frame to draw."""
    if tensor.ndim == 4:
        return [_array(tensor[None, :, number])[0, :, 0] for number in _drawn_frames(tensor.shape[1])]
    return [_array(tensor[None])[0, :, 0]]


def _notes(batch: Batch, i: int, classes: Sequence[str] | None) -> list[str]:
    notes = []
    if _has(batch, "video") and (count := batch["video"].shape[2]) > _MOST_FRAMES:
        notes.append(f"frames {', '.join(map(str, _drawn_frames(count)))} of {count}")
    if _has(batch, "cls") and batch["cls"].ndim == 1:
        label = int(batch["cls"][i])
        name = f": {classes[label]}" if classes and 0 <= label < len(classes) else ""
        is_null = "dropped" in batch and batch["dropped"][i]
        notes.append(f"class {label}{', the null' if is_null else name}")
    if _has(batch, "text") and _has(batch, "mask"):
        notes.append(f"{int(batch['mask'][i].sum())} of {batch['mask'].shape[1]} tokens")
    meta = batch["meta"][i] if "meta" in batch else None
    if scores := scores_of(meta):
        notes += [f"{name} {value:.4g}" for name, value in scores.items()]
    elif meta:
        notes.append(json.dumps(meta, ensure_ascii=False))
    return notes[:5]


def _array(tensor: Any) -> np.ndarray:
    """A batch tensor of any rank, as a float array [B,C,T,H,W]."""
    return np.stack(list(map(with_frames, np.nan_to_num(tensor.float().numpy()))))


def _picture(planes: np.ndarray) -> Image.Image:
    pixels = np.broadcast_to(planes if len(planes) == 3 else planes[:1], (3, *planes.shape[1:]))
    return Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).round().astype(np.uint8))
