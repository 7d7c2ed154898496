"""Choosing one variant of each field for each sample, on the index, so that the others are never read."""

import math
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import caption_tag, chosen_key, is_variant
from wdsgen.format.locations import Records


class Choices(NamedTuple):
    """For each of some samples. The default is the unmirrored picture and the sample's own caption."""

    flips: np.ndarray | None = None
    captions: np.ndarray | None = None
    """A draw in [0, 1) among the captions that the sample has."""

    def take(self, places: np.ndarray) -> "Choices":
        return Choices(*(None if values is None else values[places] for values in self))


def choose_variants(records: Records, resolution: str, choices: Choices) -> None:
    """Make each plain field's location that of its chosen variant. `choices` are for all located samples."""
    layout, places, locations = records
    numbers = {key: i for i, key in enumerate(layout.keys)}
    flips, draws = choices.take(places)
    captions = np.zeros(len(places), np.int64)
    if draws is not None:
        further = [
            numbers[key] for n in range(1, len(numbers)) if (key := f"caption{caption_tag(n)}") in numbers
        ]
        captions = (draws * (1 + (locations["start"][:, further] > 0).sum(axis=1))).astype(np.int64)
    codes = 2 * captions + (0 if flips is None else flips)
    for code in np.unique(codes).tolist():
        for key, i in numbers.items():
            chosen = (
                i if is_variant(key) else numbers[chosen_key(key, numbers, resolution, code % 2, code // 2)]
            )
            if chosen == i:
                continue
            rows = np.flatnonzero((codes == code) & (locations["start"][:, i] > 0))
            if key == "text":
                field = layout.fields[i]
                token = math.prod(filter(None, (field.shape or ())[1:])) * npy.item_size(field.dtype or "")
                growth = locations["bytes"][rows, chosen].astype(np.int64) - locations["bytes"][rows, i]
                locations["text_length"][rows] = locations["text_length"][rows] + growth // token
            for column in ("start", "bytes", "member_checksum"):
                locations[column][rows, i] = locations[column][rows, chosen]
