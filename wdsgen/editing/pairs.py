"""Preference pairs in a set, which every change keeps whole."""

import numpy as np

from wdsgen.read.table import Table
from wdsgen.sources.base import PREFERRED


def other_halves(table: Table, rows: np.ndarray) -> np.ndarray:
    """For each row, that of the other sample of its pair, or -1. A pair lies together, the winner first."""
    if not has_pairs(table):
        return np.full(len(rows), -1)
    preferred, groups = table.catalog.column(PREFERRED)[rows], table.catalog.column("group")
    others = np.clip(np.where(preferred == 1, rows + 1, rows - 1), 0, len(groups) - 1)
    return np.where(
        np.isin(preferred, (0, 1)) & (groups[others] == groups[rows]) & (others != rows), others, -1
    )


def has_pairs(table: Table) -> bool:
    return {PREFERRED, "group"} <= set(table.catalog.names)


def without_halves(table: Table) -> Table:
    """The table without the pairs of which only one sample is selected."""
    rows = table.selected_rows()
    others = other_halves(table, rows)
    return _narrowed(table, (others < 0) | np.isin(others, rows))


def without_losers(table: Table) -> Table:
    rows = table.selected_rows()
    others = other_halves(table, rows)
    return _narrowed(table, (others < 0) | (others > rows))


def _narrowed(table: Table, is_kept: np.ndarray) -> Table:
    if is_kept.all():
        return table
    rows = table.selected_rows()[is_kept]
    return Table(
        table.root, table.manifest, table.name, select=lambda live: np.isin(live.selected_rows(), rows)
    )
