"""Finding the samples of a set that have the same pictures or video, or nearly."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.optional import targets
from wdsgen.editing.dupes.near_hashes import clusters
from wdsgen.editing.dupes.signatures import SIGNATURE, are_alike, files_of, keys_to_read, signature
from wdsgen.editing.pairs import without_losers
from wdsgen.jobs.report import Progress
from wdsgen.jobs.samples import threads_for
from wdsgen.read.table import Table
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import ordered_map

DISTANCE = 6
"""How many of a hash's 64 bits may differ between copies. Resizing and compressing change fewer."""
MOST_DISTANCE = 10

_AT_ONCE, _BYTES_AT_ONCE = 64, 8 << 20


class Duplicate(NamedTuple):
    split: str
    row: int
    key: str
    origin: str
    is_exact: bool
    """Whether it has the very bytes of the first of its group."""


def compared_key(tables: Mapping[str, Table]) -> str:
    """The field that makes two samples the same. Only "image", which may be a video, can be nearly so."""
    for key in ("image", "latents", "caption"):
        if all(
            targets(one.schema.fields) if key == "image" else key in one.schema.fields
            for one in tables.values()
        ):
            return key
    raise WdsgenError(f"{next(iter(tables.values())).root} has no pictures, latents or captions to compare.")


def find_duplicates(tables: Mapping[str, Table], distance: int, progress: Progress) -> list[list[Duplicate]]:
    """Groups, each led by the sample to keep: a held-out one before any in train, then the largest.

    Preference pairs are compared whole, and the winner stands for its pair.
    """
    tables = {name: without_losers(table) for name, table in tables.items()}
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
        is_alike = are_alike(signatures[numbers], distance)
        if is_alike.sum() > 1:
            yield numbers[is_alike]
        numbers = numbers[~is_alike]


def _signatures(tables: Mapping[str, Table], key: str, progress: Progress) -> np.ndarray:
    def of_part(part: tuple[Table, int]) -> np.ndarray:
        table, first = part
        rows = table.rows_of(np.arange(first, min(first + at_once, len(table))))
        samples = files_of(table, rows, keys_to_read(table, key))
        return np.array([signature(*sample, by_look=key == "image") for sample in samples], SIGNATURE)

    sample_size = max(table.split.size // table.split.rows for table in tables.values()) + 1
    at_once = min(max(_BYTES_AT_ONCE // sample_size, 1), _AT_ONCE)
    parts = [(table, first) for table in tables.values() for first in range(0, len(table), at_once)]
    threads, found = threads_for(at_once * sample_size, min(cpu_count(), 16)), [np.empty(0, SIGNATURE)]
    for part in ordered_map(of_part, parts, threads=threads, ahead=2 * threads):
        found.append(part)
        progress(len(found) - 1, len(parts))
    return np.concatenate(found)
