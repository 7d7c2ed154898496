"""The files that a source consists of."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property

from xxhash import xxh3_64_intdigest

from wdsgen.format.paths import HOME
from wdsgen.inputs.archives import as_folder
from wdsgen.inputs.roles import Role, Roles, role_by_name
from wdsgen.runtime.errors import DamagedError, MissingError, StorageError, WdsgenError
from wdsgen.storage import urls
from wdsgen.storage.folders import SPECIAL, is_special, walk
from wdsgen.storage.location import Entry, Location, Options, Url
from wdsgen.storage.patterns import expand

_LITTER = {"__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "@eaDir"}


class Listing:
    """What SRC names: a file, a folder, a pattern, or several of these. A lone zip counts as a folder.

    Attributes:
        root: The folder that the files' names start from.
        files: Sorted by name, without hidden files and other litter, and without what lies in `exclude`.
        ignored: How many files were litter.
        is_folder: SRC is one folder, rather than chosen files.
        sets: The folders that hold a wdsgen set, finished or not. "" is the root itself.
    """

    def __init__(
        self, src: Url | Location | Sequence[Url], options: Options = None, exclude: Sequence[Location] = ()
    ) -> None:
        patterns = [src] if isinstance(src, str | os.PathLike | Location) else list(src)
        places = [_existing(place) for pattern in patterns for place in expand(pattern, options)]
        if not places:
            raise WdsgenError("No source was given. Name a file, a folder or a pattern.")
        first, content = places[0]
        if len(places) == 1 and isinstance(content, Entry) and first.name.lower().endswith(".zip"):
            places = [_inside_zip(first)]
        self._list(places, exclude)

    def enter_archive(self) -> None:
        """From now on, list the files inside the one tar that SRC is."""
        archive = as_folder(self.root / self.files[0].name)
        for cached in ("by_name", "roles"):
            vars(self).pop(cached, None)
        self._list([_existing(archive)], ())

    def _list(self, places: list[tuple[Location, Entry | list[Entry]]], exclude: Sequence[Location]) -> None:
        self.is_folder = len(places) == 1 and not isinstance(places[0][1], Entry)
        self.root = _common_folder([place.parent if isinstance(it, Entry) else place for place, it in places])
        found: dict[str, Entry] = {}
        self.ignored, self._places, sets = 0, [place for place, _ in places], set()
        for place, content in places:
            name = _name_within(place, self.root)
            if isinstance(content, Entry):
                found[name] = content._replace(name=name)
                continue
            for file in content:
                if is_litter(file.name):
                    folder, is_ours, rest = f"/{file.name}".partition(f"/{HOME}/")
                    self.ignored += not is_ours
                    if is_ours and not is_litter(folder[1:]) and not rest.startswith("scans/"):
                        sets.add(f"{name}{folder}".strip("/"))
                    continue
                if file.stamp == SPECIAL and role_by_name(file.name) is not Role.OTHER:
                    require_regular(place / file.name)
                entry = file._replace(name=f"{name}/{file.name}") if name else file
                found[entry.name] = entry
        unwanted = [inner for place in exclude if (inner := place.name_within(self.root))]
        folders = tuple(f"{name}/" for name in unwanted)
        self.sets = sorted(name for name in sets if not f"{name}/".startswith(folders))
        self.files = [
            found[name] for name in sorted(found) if name not in unwanted and not name.startswith(folders)
        ]

    @cached_property
    def by_name(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.files}

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.files)

    def changed_files(self) -> list[Entry]:
        """The listed files that have been changed or removed since they were listed."""
        now: set[Entry] = set()
        for place in self._places:
            name, entry = _name_within(place, self.root), place.entry()
            below = [entry._replace(name="")] if entry else place.files()
            now.update(
                (one._replace(name=f"{name}/{one.name}".strip("/")) for one in below) if name else below
            )
        return [entry for entry in self.files if entry not in now]

    def ending(self, *suffixes: str) -> list[Entry]:
        """The files with one of these lower-case suffixes, in any letter case."""
        return [entry for entry in self.files if entry.name.lower().endswith(suffixes)]


def files_digest(files: Iterable[Entry]) -> int:
    """A hash of these files' names, sizes and times, in any order."""
    texts = (f"{name}\0{size}\0{stamp}".encode(errors="backslashreplace") for name, size, stamp in files)
    return sum(map(xxh3_64_intdigest, texts))


def folder_digest(folder: Location, excluded: Location) -> int:
    """The `files_digest` of a folder's listing, in half the time that a `Listing` takes."""
    files = walk(folder.url) if folder.is_local else folder.files()
    inner = f"{excluded.name_within(folder) or ''}/"
    return files_digest(one for one in files if not (is_litter(one.name) or one.name.startswith(inner)))


def require_regular(location: Location) -> None:
    """Refuse a pipe, a socket or a device: reading one may never end."""
    if location.is_local and is_special(location.url):
        raise StorageError(
            f"{location} is a pipe, a socket or a device. Remove it, or save its data as a regular file."
        )


def _existing(place: Location) -> tuple[Location, Entry | list[Entry]]:
    """The place with its entry if it is a file, or with the files below it if it is a folder."""
    require_regular(place)
    if content := place.entry() or place.files():
        return place, content
    raise MissingError(f"{place} does not exist, or has no files. Check the path.")


def _inside_zip(archive: Location) -> tuple[Location, Entry | list[Entry]]:
    try:
        return _existing(as_folder(archive))
    except StorageError as error:
        if "not a zip" not in str(error):
            raise
        raise DamagedError(f"{archive} is cut or damaged, or is not a zip. Restore the file.") from None


def is_litter(name: str) -> bool:
    """Whether a path is hidden, or is something that an operating system or an editor leaves behind."""
    path = f"/{name}"
    return "/." in path or "/~$" in path or not _LITTER.isdisjoint(name.split("/"))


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
