"""Preference pairs in a set, which every change keeps whole."""

import numpy as np

from wdsgen.read.table import Table
from wdsgen.sources.base import PREFERRED


def other_halves(table: Table, rows: np.ndarray) -> np.ndarray:
    """For each row, that of the other sample of its pair, or -1. A pair lies together, the winner first."""
    if PREFERRED not in table.catalog.names or "group" not in table.catalog.names:
        return np.full(len(rows), -1)
    preferred, groups = table.catalog.column(PREFERRED)[rows], table.catalog.column("group")
    others = np.clip(np.where(preferred == 1, rows + 1, rows - 1), 0, len(groups) - 1)
    return np.where(
        np.isin(preferred, (0, 1)) & (groups[others] == groups[rows]) & (others != rows), others, -1
    )


def in_whole_pairs(table: Table) -> np.ndarray:
    """For each selected sample, whether it is in no pair, or the other of its pair is selected too."""
    rows = table.selected_rows()
    others = other_halves(table, rows)
    return (others < 0) | np.isin(others, rows)
