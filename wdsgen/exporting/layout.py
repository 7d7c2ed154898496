"""What each kind of export has in common."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from wdsgen.exporting.destination import File, Memory
from wdsgen.read.table import Table

Stems = Callable[[str, str], str]
"""`Destination.stem`: takes the wanted path and the sample's key, and gives a safe and distinct path."""


class Layout:
    """Making one checks the set, and refuses what cannot be exported, before anything is written.

    Args:
        tables: By split, the selected samples. None is empty.
        folder: The absolute path of the export.

    Attributes:
        counts, notes: They go into the report.
        done: How many samples `files` has been through.
        memory: What earlier exports to the folder have noted. It is set before `files` is called.
    """

    memory: Memory

    def __init__(self, tables: Mapping[str, Table], folder: str) -> None:
        self.tables, self.folder = tables, folder
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []
        self.done = 0

    def files(self, stems: Stems) -> Iterator[list[File]]:
        """All files of the export, as many at a time as are worth one read of the set."""
        raise NotImplementedError
