"""What the folders above image files stand for: splits and classes."""

from collections import defaultdict
from collections.abc import Sequence

from wdsgen.inputs.paths import plain_path
from wdsgen.inputs.splits import FolderSplit, folder_splits, sibling_splits, split_in
from wdsgen.inputs.vocabulary import IMAGE_FOLDERS

_PLAIN_NAMES = ("train", "val", "valid", "validation", "test")


class Tree:
    """Gives each image its split and its class.

    Attributes:
        split_folders: The paths of the folders that name a split, with that split.
        has_splits: Some folders, or the images' own names, tell splits.
        rest_is_train: The only folders that name a split are held out, so all other images are train.
    """

    def __init__(self, names: Sequence[str], *, splits: bool = True) -> None:
        folders = {name.rpartition("/")[0] for name in names}
        wrappers = _common_depth([folder.split("/") if folder else [] for folder in folders])
        named = folder_splits(folders, may_be_classes=True) if splits else {}
        if not _is_credible(named, folders, wrappers):
            named = {}
        self.split_folders = {
            "/".join(folder.split("/")[: depth + 1]): split
            for folder, (split, depth) in sorted(named.items())
        }
        self.rest_is_train = 0 < len(named) < len(folders) and "train" not in self.split_folders.values()
        self._by_file = _splits_by_file_name(names) if splits and not named else {}
        self.has_splits = bool(named or self._by_file)

        # A class is the first folder that is left without the split's folder and any that wrap everything.
        paths = {folder: _without_split(folder, named.get(folder)) for folder in folders}
        placed = [path for folder, path in paths.items() if folder in named or self.rest_is_train]
        wrappers = _common_depth(placed) if named else wrappers
        rest = "train" if self.rest_is_train else None
        by_split: dict[str | None, dict[str, list[str]]] = defaultdict(dict)
        for folder, path in paths.items():
            by_split[named[folder].split if folder in named else rest][folder] = path[wrappers:]
        self._places: dict[str, tuple[str | None, str]] = {}
        self._classes: dict[str | None, set[str]] = defaultdict(set)
        for split, inside in by_split.items():
            for folder, path in (_without_inner_wrappers(inside) if split else inside).items():
                self._places[folder] = split, plain_path(path[0]) if path else ""
                if path and (split or not named):
                    self._classes[split].add(plain_path(path[0]))

    def place(self, name: str) -> tuple[str | None, str]:
        """A file's split, and its class, which is "" outside class folders."""
        folder = name.rpartition("/")[0]
        if folder not in self._places:
            inside = (split for top, split in self.split_folders.items() if name.startswith(f"{top}/"))
            return next(inside, "train" if self.rest_is_train else None), ""
        split, label = self._places[folder]
        return self._by_file.get(name, split), label

    def classes(self) -> list[str]:
        """The classes of all splits together, sorted."""
        return sorted(set().union(*self._classes.values()))

    def classes_of(self, split: str | None) -> set[str]:
        return self._classes.get(None if self._by_file else split, set())

    def untrained(self) -> set[str]:
        """The classes that only other splits than train have."""
        return set(self.classes()) - self._classes["train"] if "train" in self._classes else set()

    def held_out_names(self) -> list[str]:
        """The folders that are trained on, and have a word such as test in their name."""
        trained_on = (folder for folder, (split, _) in self._places.items() if split in (None, "train"))
        parts = {part for folder in trained_on for part in folder.split("/")}
        return [] if self._by_file else sorted(part for part in parts if split_in(part) in ("val", "test"))

    def has_strays(self) -> bool:
        """Whether some images lie beside class folders."""
        return any(not name and self.classes_of(split) for split, name in self._places.values())


def _is_credible(named: dict[str, FolderSplit], folders: set[str], wrappers: int) -> bool:
    """Whether the named folders are really splits. A lone vehicles/train/ or test_data/ may not be."""
    if len({place.split for place in named.values()}) != 1:
        return True
    if len(named) == len(folders):
        return all(folder.split("/")[place.depth].lower() in _PLAIN_NAMES for folder, place in named.items())
    return any(place.split != "train" or place.depth <= wrappers for place in named.values())


def _splits_by_file_name(names: Sequence[str]) -> dict[str, str]:
    """Each file's split, if all are named like train_001.jpg and test_001.jpg. Otherwise empty."""
    stems = {}
    for name in names:
        stems[name] = name.rpartition("/")[2].rpartition(".")[0]
        if not split_in(stems[name]):
            return {}
    splits = sibling_splits(set(stems.values()))
    return {name: splits[stem] for name, stem in stems.items()} if len(set(splits.values())) > 1 else {}


def _common_depth(paths: list[list[str]]) -> int:
    """How many folders merely wrap the whole layout, as unpacking an archive often leaves them."""
    depth = 0
    while paths and all(path[depth + 1 :] for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return depth


def _without_split(folder: str, place: FolderSplit | None) -> list[str]:
    path = folder.split("/") if folder else []
    if place is None:
        return path
    # The empty part stands for "no class", so that all of data in data/train counts as a wrapper.
    return [*path[: place.depth], *(path[place.depth + 1 :] or [""])]


def _without_inner_wrappers(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """The paths without folders that name no class, such as the second in
    train/images/cat and of seg_train/seg_train/cat."""
    paths = {folder: [part for part in path if part] for folder, path in paths.items()}
    while len(tops := {path[0] if path else "" for path in paths.values()}) == 1:
        top = tops.pop()
        is_repeat = all(path[1:] or folder.split("/").count(top) > 1 for folder, path in paths.items())
        if top.lower() not in IMAGE_FOLDERS and not (split_in(top) and is_repeat):
            break
        paths = {folder: path[1:] for folder, path in paths.items()}
    return paths
