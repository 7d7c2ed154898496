"""Choosing one variant of each field for each sample.

A Loader chooses on the index, so that the other variants are never read. A plain pipeline has read them all,
and chooses among a raw sample's members.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import caption_tag, chosen_key, is_caption_variant, is_variant, split_tags
from wdsgen.format.locations import Records


class Choices(NamedTuple):
    """Which variants to take. The default is the unmirrored picture and the sample's first caption."""

    flips: np.ndarray | None = None
    """For each sample, whether it is mirrored."""
    captions: np.ndarray | None = None
    """For each sample, a draw in [0, 1) that picks among its captions."""

    def take(self, places: np.ndarray) -> "Choices":
        return Choices(*(None if values is None else values[places] for values in self))


def choose_variants(records: Records, resolution: str, choices: Choices) -> None:
    """Make each plain field's location that of its chosen variant. `choices` are for all located samples."""
    layout, places, locations = records
    numbers = {key: i for i, key in enumerate(layout.keys)}
    flips, draws = choices.take(places)
    captions = np.zeros(len(places), np.int64)
    if draws is not None:
        further = [numbers[key] for key in _further_captions(numbers)]
        captions = _caption_numbers(draws, (locations["start"][:, further] > 0).sum(axis=1))
    # One number for each pair of a caption and a flip, so that samples with the same pair move together.
    codes = 2 * captions + (0 if flips is None else flips)
    for code in np.unique(codes).tolist():
        caption, flip = divmod(code, 2)
        for key, i in numbers.items():
            if is_variant(key):
                continue
            chosen = numbers[chosen_key(key, numbers, resolution, bool(flip), caption)]
            if chosen == i:
                continue
            rows = np.flatnonzero((codes == code) & (locations["start"][:, i] > 0))
            if key == "text":
                field = layout.fields[i]
                token_bytes = math.prod(filter(None, (field.shape or ())[1:])) * npy.item_size(
                    field.dtype or ""
                )
                growth = locations["bytes"][rows, chosen].astype(np.int64) - locations["bytes"][rows, i]
                locations["text_length"][rows] = locations["text_length"][rows] + growth // token_bytes
            for column in ("start", "bytes", "member_checksum"):
                locations[column][rows, i] = locations[column][rows, chosen]


def chosen_members(sample: Mapping[str, Any], tag: str) -> dict[str, Any]:
    """A raw sample in which the members that have this tag take the place of the members without it."""
    if not tag:
        return dict(sample)
    others, chosen = {}, {}
    for name, value in sample.items():
        before, found, after = name.partition(tag)
        if found and not after[:1].isdigit():  # "@c1" is also the start of "@c10"
            chosen[before + after] = value
        else:
            others[name] = value
    return others | chosen


def with_drawn_captions(samples: Iterable[Mapping[str, Any]], draws: np.ndarray) -> list[dict[str, Any]]:
    """Raw samples in which the members of each drawn caption take the place of the first caption's."""
    samples = list(samples)
    further = [len(_further_captions(parse_field_name(name)[0] for name in sample)) for sample in samples]
    numbers = _caption_numbers(draws, np.array(further)).tolist()
    return [chosen_members(sample, caption_tag(n)) for sample, n in zip(samples, numbers, strict=True)]


def _further_captions(keys: Iterable[str]) -> list[str]:
    """The batch keys of the captions after the first."""
    return [key for key in keys if split_tags(key)[0] == "caption" and is_caption_variant(key)]


def _caption_numbers(draws: np.ndarray, further: np.ndarray) -> np.ndarray:
    """The caption that each draw picks, given how many captions its sample has after the first."""
    return (draws * (1 + further)).astype(np.int64)
