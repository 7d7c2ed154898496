"""One split of a set, as an update finds out which of its rows stay."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from wdsgen.conversion.hashes import CHUNK, CHUNK_SAMPLES, CONTENT
from wdsgen.format.change import Edit, adding_groups, deleting_moved
from wdsgen.format.fragments import Fragment
from wdsgen.read.table import Table
from wdsgen.sources.sets.union import WRITERS_ORIGIN
from wdsgen.write.index_writer import write_columns


class StoredSplit:
    """One split of the set, and what the update finds out about its rows."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.chunks, self.chunk_samples = self.hashes(CHUNK), self.hashes(CHUNK_SAMPLES).astype(np.int32)
        self.is_restamped = np.zeros(table.split.rows, bool)
        self.origins: dict[int, str] = {}
        """The rows that stay, and that are now at another place in the source."""
        self.is_doubtful = np.zeros(table.split.rows, bool)
        """The rows that came from the source, and are not known to be unchanged."""
        live = table.selected_rows()
        self.is_doubtful[live] = True
        if not self.chunks[live].all():  # of format 1, or else from a Writer, whose samples are left alone
            is_written = np.array(
                [bool(WRITERS_ORIGIN.fullmatch(origin)) for origin in table.catalog.column("origin")]
            )
            self.is_doubtful &= (self.chunks != 0) | ~is_written
        self.from_source = int(self.is_doubtful.sum())

    def hashes(self, name: str) -> np.ndarray:
        return self.table.marks.numbers(name)

    @cached_property
    def contents(self) -> np.ndarray:
        return self.hashes(CONTENT)

    def places_of(self, row: int) -> tuple[int, int]:
        """The row's place and its position, which the sample keeps if it is written anew."""
        places, positions = self._places
        return int(places[row]), int(positions[row])

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        return self.table.catalog.places(), self.table.catalog.column("position")

    @cached_property
    def stored_origins(self) -> list[str]:
        origins: list[str] = self.table.catalog.arrow("origin").to_pylist()
        return origins

    @cached_property
    def is_due(self) -> np.ndarray:
        """The rows with values that are in doubt, and were made from pictures that only the source has."""
        marks = self.table.marks
        needs_source = "text" in marks.producers and "null_text" in marks.producers["text"].outputs
        stale = marks.stale("text") if needs_source and "text" not in self.table.manifest.producers else None
        is_due = marks.unchecked_clips & (self.table.manifest.provenance.get("command") == "encode")
        return is_due if stale is None else is_due | stale

    def keep(self, row: int, origin: str, stamp: int, count: int) -> None:
        """The row stays, and belongs to the chunk that has this hash and so many samples."""
        self.is_restamped[row] = self.chunks[row] != stamp or self.chunk_samples[row] != count
        self.is_doubtful[row], self.chunks[row], self.chunk_samples[row] = False, stamp, count
        if self.stored_origins[row] != origin:
            self.origins[row] = self.stored_origins[row] = origin
            self.is_restamped[row] = True

    def edits(self, folder: str) -> dict[str, Edit]:
        """Delete the rows that are still in doubt, and record where those that stay now come from."""
        root, starts = self.table.root, self.table.catalog.starts
        edits: dict[str, Edit] = {}
        for fragment, start, stop in zip(self.table.fragments, starts, starts[1:], strict=False):
            own, steps = slice(start, stop), list[Edit]()
            if len(rows := np.flatnonzero(self.is_doubtful[own])):
                steps.append(deleting_moved(root, folder, fragment, rows))
            if self.is_restamped[own].any():
                columns = {
                    CHUNK: pa.array(self.chunks[own]),
                    CHUNK_SAMPLES: pa.array(self.chunk_samples[own]),
                }
                if self.origins:
                    columns["origin"] = pa.array(self.stored_origins[own])
                steps.append(adding_groups(root, folder, fragment, [write_columns(root, folder, columns)]))
            if steps:
                edits[fragment.id] = partial(_in_turn, steps)
        return edits


def _in_turn(edits: Sequence[Edit], fragment: Fragment) -> Fragment | None:
    edited: Fragment | None = fragment
    for edit in edits:
        edited = edited and edit(edited)
    return edited
