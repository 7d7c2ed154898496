"""Where a conversion puts its files."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wdsgen.format.paths import DATA, WORK
from wdsgen.storage.location import Location


class Workspace(NamedTuple):
    """The folders of a conversion's receipts and shards, as paths from `root`, the set's folder."""

    root: Location
    receipts: str
    folders: Mapping[str, str]
    """By split, the folder of its shards and its index."""

    @classmethod
    def named(cls, root: Location, name: str, splits: Iterable[str]) -> "Workspace":
        """Given a name that follows from its input, a rerun finds its shards, and nobody else's."""
        return cls(root, f"{WORK}/{name}", dict.fromkeys(splits, f"{DATA}/{name}"))

    @property
    def parts_folder(self) -> str:
        """For the parts of divided chunks. It is deleted with the receipts, after the commit."""
        return f"{self.receipts}/parts"

    @property
    def parts(self) -> Location:
        return self.root / self.parts_folder
