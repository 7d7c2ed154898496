"""How much of its videos' footage a set uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsgen.format.producers import CLIP_DURATION
from wdsgen.read.table import Table


class Footage(NamedTuple):
    """In seconds, with each moment of a file counted once."""

    used: float
    total: float
    is_cut: bool
    """Whether any sample is a span of its file."""

    def __str__(self) -> str:
        share = self.used / self.total
        percent = f"{share:.0%}" if share >= 0.01 else f"{share:.2%}"
        return f"The clips use {percent} of their videos' footage: {self.used:,.1f} of {self.total:,.1f} s."


def footage_of(tables: Sequence[Table]) -> Footage | None:
    """None unless some samples are spans, or have latents of a clip."""
    columns = {name for table in tables for name in table.catalog.names}
    if columns.isdisjoint(("start_time", CLIP_DURATION)):
        return None
    files, starts, lengths, totals = map(np.concatenate, zip(*map(_stretches, tables), strict=True))
    _, firsts, numbers = np.unique(files, return_index=True, return_inverse=True)
    total = float(totals[firsts].sum())
    if not total:
        return None
    # With the files laid end to end, the overlaps of all stretches are found in one pass.
    starts = starts + (np.cumsum(totals[firsts]) - totals[firsts])[numbers]
    order = np.argsort(starts)
    reach = np.maximum.accumulate((starts + lengths)[order])
    used = (reach - np.maximum(starts[order], np.append(0, reach[:-1]))).clip(0).sum()
    return Footage(min(float(used), total), total, "start_time" in columns)


def _stretches(table: Table) -> list[np.ndarray]:
    """For each video: a hash of its file, its start, the seconds that are used, and the file's duration."""

    def column(name: str, otherwise: np.ndarray) -> np.ndarray:
        values = table.index.column(name)
        return otherwise if values is None else np.where(np.isnan(values), otherwise, values)

    durations = column("duration", np.zeros(len(table)))
    files = table.selected(table.marks.numbers("hash:file"))
    files = np.where(files == 0, table.selected(table.marks.numbers("hash:subject")), files)
    files = np.where(files == 0, np.arange(len(table), dtype=np.uint64), files)
    lengths = np.minimum(column(CLIP_DURATION, durations), durations)
    values = files, column("start_time", np.zeros(len(table))), lengths, column("file_duration", durations)
    return [one[durations > 0] for one in values]
