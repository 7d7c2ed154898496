"""The files that a source consists of."""

import os
from collections.abc import Sequence
from functools import cached_property

from wdsgen.format.manifest import HOME
from wdsgen.runtime.errors import MissingError, WdsgenError
from wdsgen.storage import urls
from wdsgen.storage.location import Entry, Location, Options, Url
from wdsgen.storage.patterns import expand

_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "@eaDir")


class Listing:
    """What SRC names: a file, a folder, a pattern, or several of these.

    Attributes:
        root: The folder that the files' names start from.
        files: Sorted by name, without hidden files and other litter, and without what lies in `exclude`.
        ignored: How many files were litter.
        is_folder: SRC is one folder, rather than chosen files.
    """

    def __init__(
        self, src: Url | Sequence[Url], options: Options = None, exclude: Sequence[Location] = ()
    ) -> None:
        patterns = [src] if isinstance(src, str | os.PathLike) else list(src)
        places = [(place, place.entry()) for pattern in patterns for place in expand(pattern, options)]
        if not places:
            raise WdsgenError("No source was given. Name a file, a folder or a pattern.")
        self.is_folder = len(places) == 1 and places[0][1] is None
        self.root = _common_folder([place.parent if entry else place for place, entry in places])
        found: dict[str, Entry] = {}
        self.ignored = 0
        for place, entry in places:
            name = _name_within(place, self.root)
            below = [] if entry else place.files()
            if entry:
                found[name] = entry._replace(name=name)
            elif not below:
                raise MissingError(f"{place} does not exist, or has no files. Check the path.")
            for file in below:
                if _is_litter(file.name):
                    self.ignored += not file.name.startswith(f"{HOME}/")
                else:
                    path = f"{name}/{file.name}" if name else file.name
                    found[path] = file._replace(name=path)
        unwanted = [inner for place in exclude if (inner := place.name_within(self.root))]
        folders = tuple(f"{name}/" for name in unwanted)
        self.files = sorted(
            entry for name, entry in found.items() if name not in unwanted and not name.startswith(folders)
        )

    @cached_property
    def by_name(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.files}

    def ending(self, *suffixes: str) -> list[Entry]:
        """The files with one of these lower-case suffixes, in any letter case."""
        return [entry for entry in self.files if entry.name.lower().endswith(suffixes)]


def _is_litter(name: str) -> bool:
    return any(part.startswith((".", "~$")) or part in _LITTER for part in name.split("/"))


def _name_within(place: Location, folder: Location) -> str:
    # By the path as it is written: a link must keep its own name, as those in the Hugging Face cache do.
    names: list[str] = []
    while _path(place) != _path(folder):
        names.insert(0, place.name)
        place = place.parent
    return "/".join(names)


def _path(place: Location) -> str:
    before, path, _ = urls.split(place.url)
    return before + path.rstrip("/") + "/"


def _common_folder(folders: list[Location]) -> Location:
    root = folders[0]
    for folder in folders[1:]:
        while not _path(folder).startswith(_path(root)):
            if root.parent.url == root.url:
                raise WdsgenError(f"{folders[0]} and {folder} are on different storage. Convert them apart.")
            root = root.parent
    return root
