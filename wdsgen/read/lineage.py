"""Where the samples of one version of a split lie in another version."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wdsgen.format.catalog import Catalog
from wdsgen.plan.ranges import NOTHING, Ranges
from wdsgen.read.table import Table


class Lineage(NamedTuple):
    """A sample stays in its fragment, or else is written anew under its key."""

    kept: tuple[np.ndarray, np.ndarray, np.ndarray]
    """The first row, the end and the shift of each fragment that both versions have."""
    rewritten: tuple[np.ndarray, np.ndarray]
    """The earlier rows, ascending, and the other version's rows of the samples that were written anew."""
    gone: Ranges
    """The rows of the samples that the other version lacks."""

    def rows_of(self, rows: Ranges) -> Ranges:
        """The other version's rows for these. Some of them may be deleted there."""
        before, after = self.rewritten
        return rows.moved(*self.kept) + rows.moved(before, before + 1, after - before)


def lineage(table: Table, other: Table) -> Lineage:
    """From the rows of `table` to those of `other`, whatever either selects."""
    kept, back = _shared_fragments(table, other), _shared_fragments(other, table)
    gone = _live(table) - _live(other).moved(*back)
    new = _live(other) - _live(table).moved(*kept)
    versions = [one.manifest for one in (table, other)]
    has_moved = max(one.moved for one in versions) > min(one.version for one in versions)
    has_dropped = len(kept[0]) < min(len(one.fragments) for one in (table, other))
    rewritten = (np.empty(0, np.int64),) * 2
    if gone and new and (has_moved or has_dropped):
        before, after = gone.written_out(), new.written_out()
        places = _places_among(_keys(table, before), _keys(other, after))
        rewritten = before[places >= 0], after[places[places >= 0]]
    return Lineage(kept, (rewritten[0], rewritten[1]), gone - Ranges.each(rewritten[0]))


def _live(table: Table) -> Ranges:
    deleted = Ranges.each(table.catalog.deleted_rows()) if table.split.samples < table.split.rows else NOTHING
    return Ranges.below(table.split.rows) - deleted


def _shared_fragments(table: Table, other: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    there = dict(zip((one.id for one in other.fragments), other.catalog.starts.tolist(), strict=False))
    pieces = [
        (start, start + fragment.rows, there[fragment.id] - start)
        for fragment, start in zip(table.fragments, table.catalog.starts.tolist(), strict=False)
        if fragment.id in there
    ]
    starts, stops, shifts = np.array(pieces, np.int64).reshape(-1, 3).T
    return starts, stops, shifts


def _keys(table: Table, rows: np.ndarray) -> pa.ChunkedArray:
    """It reads only the fragments that have any of these rows, which are ascending."""
    starts, chunks = table.catalog.starts, []
    edges = np.searchsorted(rows, starts)
    for number in np.flatnonzero(np.diff(edges)).tolist():
        keys = Catalog(table.root, [table.fragments[number]], table.cache).arrow("key")
        chunks += keys.take(rows[edges[number] : edges[number + 1]] - starts[number]).chunks
    return pa.chunked_array(chunks)


def _places_among(keys: pa.ChunkedArray, others: pa.ChunkedArray) -> np.ndarray:
    """Each key's place among `others`, or -1. Keys that other tools' tars repeat pair off in order."""
    codes = pa.chunked_array([*keys.chunks, *others.chunks]).combine_chunks().dictionary_encode().indices
    own, theirs = map(_numbered, np.split(codes.to_numpy().astype(np.int64), [len(keys)]))
    order = np.argsort(theirs)
    found = order[np.minimum(np.searchsorted(theirs, own, sorter=order), len(order) - 1)]
    return np.where(theirs[found] == own, found, -1)


def _numbered(codes: np.ndarray) -> np.ndarray:
    """Each code, with how often it has come before in the upper half."""
    order = np.argsort(codes, kind="stable")
    turns = np.empty(len(codes), np.int64)
    turns[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return turns << 32 | codes
