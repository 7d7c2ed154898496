"""Which of a split's stored rows a table has. Only a `where` costs memory for each row that is kept."""

from dataclasses import dataclass

import numpy as np

from wdsgen.plan.ranges import Ranges
from wdsgen.plan.sequences import Runs


@dataclass
class Kept:
    """A selection that lists the rows that it keeps."""

    rows: np.ndarray
    """The kept rows, ascending."""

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

    def runs(self) -> Runs:
        return Runs.of(self.rows)

    def without(self, rows: Ranges) -> "Kept":
        return Kept(self.rows[rows.times(self.rows) == 0])


@dataclass
class AllBut:
    """A selection of all `total` rows except the deleted rows."""

    total: int
    deleted: np.ndarray
    """The deleted rows, ascending."""

    def __post_init__(self) -> None:
        self._kept_before = self.deleted - np.arange(len(self.deleted))

    @property
    def samples(self) -> int:
        return self.total - len(self.deleted)

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        if not len(self.deleted):
            return numbers
        return numbers + np.searchsorted(self._kept_before, numbers, "right")

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        return rows - np.searchsorted(self.deleted, rows)

    def of(self, column: np.ndarray) -> np.ndarray:
        return np.delete(column, self.deleted, axis=0) if len(self.deleted) else column

    def identity(self) -> bytes:
        return (~self.deleted).astype("<i8").tobytes()

    def runs(self) -> Runs:
        kept = Ranges.below(self.total) - Ranges.each(self.deleted)
        return Runs(kept.starts, np.subtract(kept.stops, kept.starts))

    def without(self, rows: Ranges) -> "AllBut":
        return AllBut(self.total, np.union1d(self.deleted, rows.written_out()))


Selection = AllBut | Kept
