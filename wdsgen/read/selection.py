"""Which of a split's stored rows a table has. Only a `where` costs memory for each row that is kept."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Kept:
    """The rows that are listed."""

    rows: np.ndarray
    """Ascending."""

    @property
    def samples(self) -> int:
        return len(self.rows)

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        return self.rows[numbers]

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.rows, rows)

    def of(self, column: np.ndarray) -> np.ndarray:
        return column[self.rows]

    def identity(self) -> bytes:
        return self.rows.astype("<i8").tobytes()


@dataclass
class AllBut:
    """All of so many rows but the deleted ones."""

    total: int
    deleted: np.ndarray
    """Ascending."""

    def __post_init__(self) -> None:
        self._kept_before = self.deleted - np.arange(len(self.deleted))

    @property
    def samples(self) -> int:
        return self.total - len(self.deleted)

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        return (
            numbers + np.searchsorted(self._kept_before, numbers, "right") if len(self.deleted) else numbers
        )

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        return rows - np.searchsorted(self.deleted, rows)

    def of(self, column: np.ndarray) -> np.ndarray:
        return np.delete(column, self.deleted, axis=0) if len(self.deleted) else column

    def identity(self) -> bytes:
        return (~self.deleted).astype("<i8").tobytes()


Selection = AllBut | Kept
