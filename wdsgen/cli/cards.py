"""What a contact sheet shows of each sample of a batch."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import scores_of

Batch = Mapping[str, Any]
Decode = Callable[[Any], Any]
"""From one sample's latents to a uint8 tensor [3,H,W]."""

_MOST_CARDS = 32
_PIXELS_FOR_COLOURS = 2048
"""How many latent cells of each batch are used to find the channels' principal directions."""


class Card(NamedTuple):
    """One sample."""

    views: dict[str, Image.Image]
    """The sample's pictures by batch key, and its latents through a VAE as "decoded"."""
    caption: str | None
    notes: list[str]
    origin: str
    dropped: bool
    padding: bool


class Row(NamedTuple):
    """One batch."""

    title: str
    shapes: str
    cards: list[Card]


def rows_of(
    batches: Sequence[Batch],
    classes: Sequence[str] | None,
    origins: Mapping[str, str],
    decode: Decode | None = None,
) -> list[Row]:
    """A row of cards for each batch. A card shows its sample's origin, or its key if `origins` lacks it."""
    colour = (
        _false_colour([_planes(batch["latents"]) for batch in batches])
        if _has(batches[0], "latents")
        else None
    )
    rows = []
    for batch in batches:
        count = len(batch["__key__"])
        shapes = [
            f"{key} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
            for key, value in batch.items()
            if _has(batch, key) and key not in ("valid", "group", "dropped")
        ]
        cards = [
            Card(
                _views(batch, i, colour, decode),
                batch["caption"][i] if "caption" in batch else None,
                _notes(batch, i, classes),
                origins.get(batch["__key__"][i], batch["__key__"][i]),
                "dropped" in batch and bool(batch["dropped"][i]),
                not batch["valid"][i],
            )
            for i in range(min(count, _MOST_CARDS))
        ]
        part = f", the first {len(cards)} of {count:,}" if count > len(cards) else ""
        rank = f", rank {batch['__rank__']}" if "__rank__" in batch else ""
        rows.append(Row(f"step {batch['__step__']}{rank}{part}", "    ".join(shapes), cards))
    return rows


def _has(batch: Batch, key: str) -> bool:
    """Whether the batch has a tensor under this key."""
    return hasattr(batch.get(key), "shape")


def _views(
    batch: Batch, i: int, colour: Callable[[np.ndarray], Image.Image] | None, decode: Decode | None
) -> dict[str, Image.Image]:
    views = {}
    if _has(batch, "image"):
        views["image"] = _picture(_planes(batch["image"][i : i + 1])[0])
    if decode:
        views["decoded"] = _picture(decode(batch["latents"][i]).numpy())
    if colour:
        views["latents"] = colour(_planes(batch["latents"][i : i + 1])[0])
    if _has(batch, "loss_mask"):
        views["loss_mask"] = _picture(_planes(batch["loss_mask"][i : i + 1])[0, :1] * 255)
    return views


def _notes(batch: Batch, i: int, classes: Sequence[str] | None) -> list[str]:
    notes = []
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


def _planes(tensor: Any) -> np.ndarray:
    """Any batch of tensors as [B,C,H,W]."""
    array = np.nan_to_num(tensor.float().numpy())
    height, width = (1, 1, *array.shape[1:])[-2:]
    return array.reshape(len(array), -1, height, width)


def _picture(planes: np.ndarray) -> Image.Image:
    pixels = np.broadcast_to(planes if len(planes) == 3 else planes[:1], (3, *planes.shape[1:]))
    return Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).round().astype(np.uint8))


def _false_colour(batches: Sequence[np.ndarray]) -> Callable[[np.ndarray], Image.Image]:
    """The channels' first principal direction becomes brightness, and the next two become hue.

    One map serves the whole sheet, so that like values have like colours.
    """
    generator, channels = np.random.default_rng(0), batches[0].shape[1]
    points = np.concatenate(
        [
            generator.choice(np.moveaxis(one, 1, -1).reshape(-1, channels), _PIXELS_FOR_COLOURS)
            for one in batches
        ]
    ).astype(np.float64)
    mean = points.mean(0)
    axes = np.linalg.svd(points - mean, full_matrices=False)[2][:3]
    axes = np.pad(axes * np.where(axes.sum(1, keepdims=True) < 0, -1, 1), ((0, 3 - len(axes)), (0, 0)))
    reach = np.percentile(np.abs((points - mean) @ axes.T), 99, axis=0)
    # A direction in which little varies must not be blown up to full colour.
    gains = np.array([120, 80, 80]) / np.maximum(reach, max(reach[0] / 4, 1e-30))

    def colour(planes: np.ndarray) -> Image.Image:
        values = (128 + (np.moveaxis(planes, 0, -1) - mean) @ axes.T * gains).clip(0, 255).astype(np.uint8)
        return Image.frombytes("YCbCr", values.shape[1::-1], values.tobytes()).convert("RGB")

    return colour
