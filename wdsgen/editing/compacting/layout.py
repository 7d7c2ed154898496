"""Which of a split's tars a compaction keeps, and which samples go into each new tar."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wdsgen.format.catalog import HAS, Catalog
from wdsgen.format.fragments import ColumnGroup, Fragment, Shard
from wdsgen.read.table import Table
from wdsgen.sources.sets.source import bonds

_MANY = 8
"""So many small tars from appends are shuffled together. Fewer are not worth a new order."""


class KeptTar(NamedTuple):
    """A tar that stays as it is."""

    fragment: int
    shard: int
    rows: range
    """Its rows, counted within the fragment."""


class Compacted(NamedTuple):
    """A split as a compaction leaves it. The arrays have samples' numbers."""

    ordered: list[KeptTar | np.ndarray]
    """The tars that keep the split's order: one that stays, or the samples of one to write."""
    loose: np.ndarray
    """The samples that are dealt to further tars, as a conversion does it."""

    @property
    def rewritten(self) -> int:
        """How many samples are written anew."""
        return len(self.loose) + sum(len(one) for one in self.ordered if not isinstance(one, KeptTar))


def lay_out(table: Table, shard_size: int, *, may_keep: bool) -> Compacted:
    """For the table's selected samples. Without `may_keep`, every tar is written anew."""
    tars, shards = list[KeptTar](), list[Shard]()
    for number, fragment in enumerate(table.fragments):
        shards += fragment.groups[0].shards
        edges = np.cumsum([0, *(shard.samples for shard in fragment.groups[0].shards)]).tolist()
        tars += [KeptTar(number, i, range(*rows)) for i, rows in enumerate(pairwise(edges))]
    sizes, counts = np.array([(shard.size, shard.samples) for shard in shards]).T
    owners = table.selected(np.repeat(np.arange(len(tars), dtype=np.int32), counts))
    is_loose = _small_appends(table, tars, sizes, shard_size)[owners]
    together = bonds(table)
    numbers = _in_order(table, together)
    numbers = numbers[~is_loose[numbers]]

    # A tar stays if one run of the order is all of its rows, and none of them has a later member.
    is_first = np.diff(numbers, prepend=-2) != 1
    is_first |= np.diff(owners[numbers], prepend=-1) != 0
    firsts = np.flatnonzero(is_first)
    lengths, own = np.diff(firsts, append=len(numbers)), owners[numbers[firsts]]
    is_clean = np.array([may_keep and not shard.is_hidden for shard in shards])
    is_clean[owners[table.selected(_outdated_rows(table))]] = False
    stays = is_clean[own] & (lengths == counts[own])

    added = [sum(one.size for group in item.groups[1:] for one in group.shards) for item in table.fragments]
    sample_sizes = sizes / counts + [added[one.fragment] / table.fragments[one.fragment].rows for one in tars]

    def new_tars(part: np.ndarray) -> list[np.ndarray]:
        return _cut(part, sample_sizes[owners[part]], together[part], shard_size) if len(part) else []

    ordered: list[KeptTar | np.ndarray] = []
    done = 0
    for first, length, tar in zip(firsts[stays], lengths[stays], own[stays], strict=True):
        ordered += [*new_tars(numbers[done:first]), tars[tar]]
        done = first + length
    return Compacted([*ordered, *new_tars(numbers[done:])], np.flatnonzero(is_loose))


def _in_order(table: Table, together: np.ndarray) -> np.ndarray:
    """The samples' numbers in the order that plans start from, with each group or record as it is stored."""
    if not table.catalog.has_places:
        return np.arange(len(table))
    firsts = np.flatnonzero(np.diff(together, prepend=together[:1] - 1))
    places = table.selected(table.catalog.places())[firsts]
    return np.argsort(np.repeat(places, np.diff(firsts, append=len(table))), kind="stable")


def _small_appends(table: Table, tars: list[KeptTar], sizes: np.ndarray, shard_size: int) -> np.ndarray:
    """Whether each tar is one of many that appends have left small."""
    fragments, planned = [table.fragments[one.fragment] for one in tars], table.split.planned_as
    is_alone = np.array([len(one.groups[0].shards) == 1 for one in fragments])
    is_small = (4 * sizes < shard_size) & (is_alone | (4 * sizes < sizes.max()))
    is_small &= [not one.has_places for one in fragments]
    has_appends = (planned.fragments if planned else len(table.fragments)) > 1
    return is_small & (has_appends and is_small.sum() >= _MANY)


def _outdated_rows(table: Table) -> np.ndarray:
    """Whether each row has a member in a later column group, or lacks a full index."""
    is_outdated = np.zeros(table.split.rows, bool)
    for fragment, start in zip(table.fragments, table.catalog.starts, strict=False):
        own = is_outdated[start : start + fragment.rows]
        own[:] = not fragment.groups[0].layout.has_full_index
        for group in fragment.groups[1:]:
            if group.locations:
                own[_rows_in(table, fragment, group)] = True
    return is_outdated


def _rows_in(table: Table, fragment: Fragment, group: ColumnGroup) -> np.ndarray:
    """The rows of a fragment for which a later group has a record."""
    layout = group.layout
    if group.rows:
        return group.patched_rows(table.root)
    if not layout.keys or set(layout.keys) - set(layout.partial):
        return np.arange(fragment.rows)
    alone = Catalog(table.root, [Fragment(fragment.rows, (group,))])
    return np.flatnonzero(np.any([alone.arrow(HAS + key).is_valid().to_numpy() for key in layout.keys], 0))


def _cut(numbers: np.ndarray, sizes: np.ndarray, together: np.ndarray, limit: int) -> list[np.ndarray]:
    """The samples in equal parts of about `limit` bytes. No part ends within a group or a record."""
    before = np.cumsum(sizes) - sizes
    total = sizes.sum()
    starts = np.flatnonzero(np.diff(together, prepend=together[:1] - 1))
    parts = before[starts] * max(round(total / limit), 1) // total
    return np.split(numbers, starts[1:][np.diff(parts) > 0])
