"""Finding the samples of a set that have the same pictures or video, or nearly."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.optional import targets
from wdsgen.editing.dupes.near_hashes import clusters, distances
from wdsgen.editing.dupes.originals import Copy, Merit, merits_of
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

_MOST_JUDGING_THREADS = 8
_AT_ONCE, _BYTES_AT_ONCE = 64, 8 << 20


class Duplicate(NamedTuple):
    split: str
    row: int
    key: str
    origin: str
    is_exact: bool
    """Whether its bytes equal those of the first sample of its group."""


def compared_key(tables: Mapping[str, Table]) -> str:
    """The field that makes two samples the same. Only "image", which may be a video, can be nearly so."""
    if all(targets(table.schema.fields) for table in tables.values()):
        return "image"
    for key in ("latents", "caption"):
        if all(key in table.schema.fields for table in tables.values()):
            return key
    raise WdsgenError(f"{next(iter(tables.values())).root} has no pictures, latents or captions to compare.")


def find_duplicates(tables: Mapping[str, Table], distance: int, progress: Progress) -> list[list[Duplicate]]:
    """Groups, each led by the sample to keep: a held-out sample before any in train, then the best copy.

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
    areas = signatures["size"].prod(axis=1, dtype=np.int64)
    order = np.lexsort((positions, owners, -areas, is_train, labels))
    groups = list(_groups(order, labels, signatures, distance))

    if key == "image":
        # Judging a copy takes all its pixels, so only the samples that have copies are judged.
        uncropped = np.concatenate(list(map(_uncropped_areas, tables.values())))
        merits = np.zeros((len(rows), len(Merit._fields)))

        def judge(group: np.ndarray) -> None:
            group = group[is_train[group] == is_train[group[0]]]  # the samples that may be kept
            _, firsts, which = np.unique(signatures["exact"][group], return_index=True, return_inverse=True)
            if len(firsts) > 1 and areas[group].min() > 1:  # a sample that cannot be decoded has area 1
                copies = [Copy(tables[splits[owners[i]]], rows[i], uncropped[i]) for i in group[firsts]]
                merits[group] = np.array(merits_of(copies))[which]

        threads = min(cpu_count(), _MOST_JUDGING_THREADS)
        for _ in ordered_map(judge, groups, threads=threads, ahead=2 * threads):
            pass
        groups = [
            regrouped
            for group in groups
            for regrouped in _confirmed(_best_first(group, merits, is_train), signatures, distance)
        ]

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
    return len({sample.split for sample in group}) > 1


def _groups(
    order: np.ndarray, labels: np.ndarray, signatures: np.ndarray, distance: int
) -> Iterator[np.ndarray]:
    """The groups of copies among the samples of each label. `order` lists the samples label by label."""
    edges = np.flatnonzero(np.concatenate([[True], labels[order][1:] != labels[order][:-1], [True]]))
    for i in np.flatnonzero(np.diff(edges) > 1):
        yield from _confirmed(order[edges[i] : edges[i + 1]], signatures, distance)


def _confirmed(numbers: np.ndarray, signatures: np.ndarray, distance: int) -> Iterator[np.ndarray]:
    """Groups in which every sample is like the first, so that a chain of small changes joins no strangers."""
    hashes = signatures["near"][numbers]
    while len(numbers) > 1:
        near = np.flatnonzero(distances(hashes, hashes[0]) <= distance)
        alike = near[are_alike(signatures[numbers[near]], distance)]
        if len(alike) > 1:
            yield numbers[alike]
        numbers, hashes = np.delete(numbers, alike), np.delete(hashes, alike)


def _best_first(group: np.ndarray, merits: np.ndarray, is_train: np.ndarray) -> np.ndarray:
    clean_sides, file_sizes = merits[group].T
    return group[np.lexsort((-file_sizes, -clean_sides, is_train[group]))]


def _uncropped_areas(table: Table) -> np.ndarray:
    """Each picture's area before `encode` resized and cropped it, or 0 if `encode` did not."""
    cropped, width, height = map(table.index.column, ("image_width", "width", "height"))
    if cropped is None or width is None or height is None:
        return np.zeros(len(table))
    return np.where(np.isnan(cropped), 0, width.astype(np.float64) * height)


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
