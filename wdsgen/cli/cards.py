"""What a contact sheet shows of each sample of a batch."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.fields import scores_of

Batch = Mapping[str, Any]
Decode = Callable[[Any], Any]
"""From one sample's latents to a uint8 tensor [3,H,W], or [3,T,H,W] for a clip."""

_MOST_CARDS = 32
_MOST_FRAMES = 6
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
    spans: Mapping[str, int] = {}
    """For each view that is a strip, how many frames it shows."""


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
    further: Sequence[str] = (),
    are_pairs: bool = False,
) -> list[Row]:
    """A row of cards for each batch. A card shows its sample's origin, or its key if `origins` lacks it.

    Args:
        further: The batch keys of further images.
        are_pairs: The batches hold preference pairs, each of which gets one card.
    """
    colour = (
        _false_colour([_array(one["latents"]) for one in batches]) if _has(batches[0], "latents") else None
    )
    rows = []
    for batch in batches:
        count = len(batch["__key__"])
        drawn = range(min(count, _MOST_CARDS))
        shapes = [
            f"{key} {str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
            for key, value in batch.items()
            if _has(batch, key) and key not in ("valid", "group", "dropped")
        ]
        cards = [_card(batch, i, classes, origins, _views(batch, i, further, colour, decode)) for i in drawn]
        cards = _in_pairs(cards, batch["group"].tolist()) if are_pairs else cards
        part = f", the first {len(drawn)} of {count:,}" if count > len(drawn) else ""
        rank = f", rank {batch['__rank__']}" if "__rank__" in batch else ""
        rows.append(Row(f"step {batch['__step__']}{rank}{part}", "    ".join(shapes), cards))
    return rows


def _has(batch: Batch, key: str) -> bool:
    """Whether the batch has a tensor under this key."""
    return hasattr(batch.get(key), "shape")


def strip(frames: Sequence[Image.Image]) -> Image.Image:
    """Frames of one size in a row, with a thin gap where they are large enough for it."""
    width, height = frames[0].size
    pitch = width + width // 64
    image = Image.new("RGB", (pitch * (len(frames) - 1) + width, height))
    for i, frame in enumerate(frames):
        image.paste(frame, (i * pitch, 0))
    return image


def _card(
    batch: Batch,
    i: int,
    classes: Sequence[str] | None,
    origins: Mapping[str, str],
    frames: Mapping[str, Sequence[Image.Image]],
) -> Card:
    return Card(
        {key: strip(own) for key, own in frames.items()},
        batch["caption"][i] if "caption" in batch else None,
        _notes(batch, i, classes),
        origins.get(batch["__key__"][i], batch["__key__"][i]),
        "dropped" in batch and bool(batch["dropped"][i]),
        not batch["valid"][i],
        {key: len(own) for key, own in frames.items() if len(own) > 1},
    )


def _in_pairs(cards: list[Card], groups: list[int]) -> list[Card]:
    """A sample whose partner is not in the batch keeps a card of its own."""
    runs = groupby(zip(groups, cards, strict=False), itemgetter(0))
    own = ([card for _, card in run] for _, run in runs)
    return [card for some in own for card in ([_side_by_side(*some)] if len(some) == 2 else some)]


def _side_by_side(winner: Card, loser: Card) -> Card:
    def named(part: str) -> dict[str, Any]:
        sides = {"winner": getattr(winner, part), "loser": getattr(loser, part)}
        return {
            side if key == "image" else f"{side}'s {key}": value
            for side, values in sides.items()
            for key, value in values.items()
        }

    return winner._replace(views=named("views"), spans=named("spans"))


def _views(
    batch: Batch,
    i: int,
    further: Sequence[str],
    colour: Callable[[np.ndarray], Image.Image] | None,
    decode: Decode | None,
) -> dict[str, list[Image.Image]]:
    """Each view's frames. A picture has one."""
    views = {
        key: list(map(_picture, _frames(batch[key][i])))
        for key in (*further, "image", "video")
        if _has(batch, key)
    }
    if colour:
        sample = batch["latents"][i]
        others = [key for key in batch if key.endswith("_latents") and _has(batch, key)]
        # Only those with the same channels can share the colours, and the VAE.
        keys = [*(key for key in others if batch[key].shape[1:2] == sample.shape[:1]), "latents"]
        if decode:
            names = {f"decoded {key.removesuffix('latents')}".rstrip("_ "): key for key in keys}
            views |= {
                name: list(map(_picture, _frames(decode(batch[key][i])))) for name, key in names.items()
            }
        views |= {key: list(map(colour, _frames(batch[key][i]))) for key in keys}
    if _has(batch, "loss_mask"):
        views["loss_mask"] = [_picture(_frames(batch["loss_mask"][i])[0][:1] * 255)]
    return views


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
    """Any batch of tensors as [B,C,T,H,W]."""
    array = np.nan_to_num(tensor.float().numpy())
    height, width = (1, 1, *array.shape[1:])[-2:]
    return array if array.ndim == 5 else array.reshape(len(array), -1, 1, height, width)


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
