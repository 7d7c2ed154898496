"""What the folders above image files stand for: splits and classes."""

from collections.abc import Iterable

from wdsgen.sources.paths import SPLITS, plain_path


class Tree:
    def __init__(self, names: Iterable[str]) -> None:
        folders = {name.rpartition("/")[0] for name in names}
        paths = [folder.split("/") if folder else [] for folder in folders]
        # Unpacking an archive often leaves the whole layout inside one folder.
        self._depth = 0
        while all(path[1:] for path in paths) and len({p[0] for p in paths}) == 1 and not _is_split(paths[0]):
            self._depth += 1
            paths = [path[1:] for path in paths]
        tops = {path[0] for path in paths if path}
        named = {path[0] for path in paths if _is_split(path)}
        # One of several folders, with images right in it, is a class: a train is also a vehicle.
        self.has_splits = bool(named) and (
            named == tops or len(named) > 1 or all(len(path) > 1 for path in paths if _is_split(path))
        )
        self._places = {folder: self._place(folder) for folder in folders}
        self._classes: dict[str | None, set[str]] = {}
        for split, name in self._places.values():
            if name and (split or not self.has_splits):
                self._classes.setdefault(split, set()).add(name)

    def place(self, name: str) -> tuple[str | None, str]:
        """A file's split, and its class, which is "" outside class folders."""
        folder = name.rpartition("/")[0]
        return self._places.get(folder) or self._place(folder)

    def classes(self) -> list[str]:
        """Of all splits together."""
        return sorted(set().union(*self._classes.values()))

    def classes_of(self, split: str | None) -> set[str]:
        return self._classes.get(split, set())

    def untrained(self) -> set[str]:
        """The classes that only other splits have."""
        return set(self.classes()) - self._classes["train"] if "train" in self._classes else set()

    def has_strays(self) -> bool:
        """Whether some images lie beside class folders."""
        return any(not name and self.classes_of(split) for split, name in self._places.values())

    def _place(self, folder: str) -> tuple[str | None, str]:
        top, below = [*folder.split("/")[self._depth :], "", ""][:2]
        split, name = (SPLITS.get(top.lower()), below) if self.has_splits else (None, top)
        return split, name and plain_path(name)


def _is_split(path: list[str]) -> bool:
    return bool(path) and path[0].lower() in SPLITS
