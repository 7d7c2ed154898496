"""Finding the samples that a list of keys or origins names."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, warn

SPLIT_MARK = ":"


class Matches(NamedTuple):
    """The samples of one split that a list names."""

    rows: np.ndarray
    """Their rows, in ascending order."""
    entries: np.ndarray
    """For each of those rows, its place in the list."""


def qualified(split: str, key: str) -> str:
    """How a list names a sample whose key another split has too."""
    return f"{split}{SPLIT_MARK}{key}"


def shared_keys(tables: Iterable[Table], on: str = "key") -> set[str]:
    """The keys, or the origins, that several splits have."""
    seen: set[str] = set()
    shared: set[str] = set()
    for table in tables:
        own = set(table.selected(table.catalog.column(on)).tolist())
        shared |= seen & own
        seen |= own
    return shared


def listed_as(split: str, key: str, shared: Container[str]) -> str:
    """What names this sample alone."""
    return qualified(split, key) if key in shared else key


def match(
    tables: Mapping[str, Table], on: str, names: pa.Array, source: str, must_all_match: bool = False
) -> tuple[dict[str, Matches], int]:
    """By split, the selected samples that the distinct `names` name, and how many of those name none.

    Args:
        on: "key" or "origin".
        source: What the list is, for messages.
    """
    own = {split: selected_names(table, on) for split, table in tables.items()}
    found = {split: places_in_list(split, values, names) for split, values in own.items()}
    hits = sum(np.bincount(entries[entries >= 0], minlength=len(names)) for entries in found.values())
    hits = np.asarray(hits)

    root = next(iter(tables.values())).root
    if len(shared := np.flatnonzero(hits > 1)):
        name, splits = names[shared[0]].as_py(), [split for split in found if shared[0] in found[split]]
        if len(splits) == 1:
            raise WdsgenError(
                f"{source}: several samples of {root} have the {on} {name!r}. Name them otherwise."
            )
        raise WdsgenError(
            f"{source}: the {on} {name!r} is in the {' and '.join(splits)} splits of {root}. "
            f"Pass --split, or write it as {qualified(splits[0], name)!r}."
        )
    unmatched = np.flatnonzero(hits == 0)
    if len(unmatched) == len(names):
        example = next(
            (f", whose {on}s are such as {values[0].as_py()!r}" for values in own.values() if len(values)), ""
        )
        raise WdsgenError(
            f"{source}: no {on} of its {len(names):,}, such as {names[0].as_py()!r}, is in {root}{example}. "
            "`wdsgen ls` lists keys and origins. The set is as it was."
        )
    if len(unmatched) and must_all_match:
        raise WdsgenError(
            f"{source}: {root} has no sample with the {on} {names[unmatched[0]].as_py()!r}. "
            "`wdsgen ls` lists keys and origins. The set is as it was."
        )
    if len(unmatched):
        warn(
            f"{source}: {len(unmatched):,} of its {len(names):,} {on}s, such as "
            f"{names[unmatched[0]].as_py()!r}, name no sample of {root}, and are ignored."
        )
    numbers = {split: np.flatnonzero(entries >= 0) for split, entries in found.items()}
    matches = {
        split: Matches(tables[split].rows_of(one), found[split][one]) for split, one in numbers.items()
    }
    return matches, len(unmatched)


def selected_names(table: Table, on: str) -> pa.ChunkedArray:
    """The keys or origins of the selected samples."""
    return table.catalog.arrow(on).take(table.selected_rows())


def places_in_list(split: str, values: pa.ChunkedArray, names: pa.Array) -> np.ndarray:
    """For each key or origin of a split, its place among the names, with or without the split. Else -1."""
    places, prefix = _places(values, names), qualified(split, "")
    if pc.any(pc.starts_with(names, prefix)).as_py():
        prefixed = _places(pc.binary_join_element_wise(prefix, values, ""), names)
        places = np.where(prefixed >= 0, prefixed, places)
    return places


def _places(values: pa.ChunkedArray, names: pa.Array) -> np.ndarray:
    """Each value's place among the names, or -1."""
    return pc.index_in(values, names).fill_null(-1).to_numpy()


def by_fragment(table: Table, rows: np.ndarray) -> dict[int, slice]:
    """For the number of each fragment that has some of these ascending rows, which ones."""
    edges = np.searchsorted(rows, table.catalog.starts).tolist()
    return {
        number: slice(edges[number], edges[number + 1]) for number in np.flatnonzero(np.diff(edges)).tolist()
    }
