"""Finding the samples of a set that have the same picture, or nearly."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image
from xxhash import xxh3_64_intdigest

from wdsgen.codecs import images
from wdsgen.conversion.digests import value_hash
from wdsgen.conversion.report import Progress
from wdsgen.editing.near_hashes import clusters, distances
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import cpu_count, ordered_map

DISTANCE = 6
"""Of 64 bits. Resizing and compressing a picture changes fewer."""

_SIDE, _THUMB = 32, 4
_COSINES = np.cos(np.pi * np.outer(np.arange(1, 9), np.arange(_SIDE) + 0.5) / _SIDE)
_NOISE = 8.0
"""A wave weaker than this is as good as none, or the hash of a flat picture would be that of its noise."""
_MOST_COLOUR_CHANGE = 8
_MOST_RATIO_CHANGE = 0.05
_SIGNATURE = np.dtype([("exact", "u8"), ("near", "u8"), ("size", "i4", 2), ("colours", "u1", 3 * _THUMB**2)])
_AT_ONCE = 64


class Duplicate(NamedTuple):
    split: str
    row: int
    key: str
    origin: str
    is_exact: bool
    """Whether it has the very bytes of the first of its group."""


def compared_key(tables: Mapping[str, Table]) -> str:
    """The field that makes two samples the same. Only pictures can be nearly the same."""
    for key in ("image", "latents", "caption"):
        if all(key in table.fields for table in tables.values()):
            return key
    raise WdsgenError(f"{next(iter(tables.values())).root} has no pictures, latents or captions to compare.")


def find_duplicates(tables: Mapping[str, Table], distance: int, progress: Progress) -> list[list[Duplicate]]:
    """Groups, each led by the sample to keep: a held-out one before any in train, then the largest."""
    key, splits = compared_key(tables), list(tables)
    signatures = _signatures(tables, key, progress)
    owners = np.repeat(np.arange(len(splits)), list(map(len, tables.values())))
    rows = np.concatenate([table.selected_rows() for table in tables.values()])
    positions = np.concatenate(
        [table.selected(table.catalog.column("position")) for table in tables.values()]
    )
    is_train = np.array([name == "train" for name in splits])[owners]
    labels = clusters(signatures["near"], distance) if key == "image" else signatures["exact"]
    order = np.lexsort(
        (positions, owners, -signatures["size"].prod(axis=1, dtype=np.int64), is_train, labels)
    )
    edges = np.flatnonzero(np.concatenate([[True], labels[order][1:] != labels[order][:-1], [True]]))
    candidates = (order[edges[i] : edges[i + 1]] for i in np.flatnonzero(np.diff(edges) > 1))
    groups = [group for some in candidates for group in _confirmed(some, signatures, distance)]

    keys, origins = (
        np.concatenate([table.selected(table.catalog.column(name)) for table in tables.values()])
        for name in ("key", "origin")
    )

    def duplicate(i: int, first: int) -> Duplicate:
        split, is_exact = splits[owners[i]], bool(signatures["exact"][i] == signatures["exact"][first])
        return Duplicate(split, int(rows[i]), keys[i], origins[i], is_exact)

    found = [[duplicate(i, group[0]) for i in group] for group in groups]
    return sorted(found, key=lambda group: (not crosses_splits(group), -len(group), group[0].origin))


def crosses_splits(group: list[Duplicate]) -> bool:
    return len({one.split for one in group}) > 1


def _confirmed(numbers: np.ndarray, signatures: np.ndarray, distance: int) -> Iterator[np.ndarray]:
    """Each is compared with the first of its group, so that a chain of small changes joins no strangers."""
    while len(numbers) > 1:
        own = signatures[numbers]
        ratios = np.log(own["size"][:, 0] / own["size"][:, 1])
        is_alike = distances(own["near"], own["near"][0]) <= distance
        is_alike &= np.abs(ratios - ratios[0]) <= _MOST_RATIO_CHANGE
        is_alike &= np.abs(own["colours"].astype(int) - own["colours"][0]).mean(axis=1) <= _MOST_COLOUR_CHANGE
        if is_alike.sum() > 1:
            yield numbers[is_alike]
        numbers = numbers[~is_alike]


def _signatures(tables: Mapping[str, Table], key: str, progress: Progress) -> np.ndarray:
    def of_part(part: tuple[Table, int]) -> np.ndarray:
        table, first = part
        rows = table.rows_of(np.arange(first, min(first + _AT_ONCE, len(table))))
        name = table.member_names[key]
        return np.array(
            [_signature(one, name, key) for one in table.read_raw(rows, [key], sparing=True)], _SIGNATURE
        )

    parts = [(table, first) for table in tables.values() for first in range(0, len(table), _AT_ONCE)]
    threads, found = min(cpu_count(), 16), [np.empty(0, _SIGNATURE)]
    for part in ordered_map(of_part, parts, threads=threads, ahead=2 * threads):
        found.append(part)
        progress(len(found) - 1, len(parts))
    return np.concatenate(found)


def _signature(sample: Mapping[str, bytes], name: str, key: str) -> tuple[object, ...]:
    data = sample.get(name, b"")
    if key != "image":
        return value_hash("", data if len(data) else sample["__key__"]), 0, (1, 1), 0
    with images.reading_image(f"The picture of {sample['__key__']!r}"):
        image = images.open_image(data)
        turn = images.orientation(image)
        size = images.upright_size(image.size, turn)
        image.draft(None, (4 * _SIDE, 4 * _SIDE))
        small = (
            images.normalised(image, turn).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).convert("RGB")
        )
    # The usual perceptual hash: which of the 8×8 slowest waves of brightness are above their median.
    waves = _COSINES @ np.asarray(small.convert("L"), np.float64) @ _COSINES.T
    bits = np.packbits(waves > np.median(waves) + _NOISE).view(np.uint64)[0]
    return xxh3_64_intdigest(data), bits, size, np.asarray(small.reduce(_SIDE // _THUMB)).ravel()
