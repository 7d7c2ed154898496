"""Finding the file or folder that a table or a config names, also if it was written on another system."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TypeVar

from wdsgen.inputs.listing import Listing, is_litter, require_regular
from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.vocabulary import IMAGE_FOLDERS, MEDIA_SUFFIXES
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Entry, Location

T = TypeVar("T")

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class OutsideSource(WdsgenError):
    """A table that the user did not name leads out of the folder that it was found in."""


class Finder:
    """Finds what a path in a table or config means. Results are paths from the root, perhaps with `../`.

    A table in a folder is data from anyone, so what it names must lie in that folder. A table that the user
    gave as SRC may name any file.

    Args:
        uses_listing: If false, it asks the storage for each path, and is small enough to send to a worker.
        is_trusted: The paths come from the user, and may leave the root even if SRC is a folder.

    Attributes:
        outside: The folders outside the root in which it has found something, for the summary.
    """

    def __init__(self, listing: Listing, *, uses_listing: bool = True, is_trusted: bool = False) -> None:
        self._root, self._may_leave = listing.root, is_trusted or not listing.is_folder
        self._listed = listing.by_name if uses_listing else {}
        self.outside: set[str] = set()

    def file(self, path: str, folder: str = "", *, also_from_root: bool = False) -> Entry | None:
        """The file that a table in `folder` means by `path`, which may be from elsewhere or lack a part."""
        if found := self._listed.get(posixpath.join(folder, path)):
            return found
        names = self._names(path, folder, also_from_root)
        if found := self._first(path, names, self._file_at):
            return found
        fitting = self._by_short_path.get(plain_path(posixpath.join(folder, path.strip())), [])
        return fitting[0] if len(fitting) == 1 else None

    def peek(self, path: str, folder: str = "") -> Entry | None:
        """Find a file that will not be read. Its folder is not added to `outside`."""
        outside, self.outside = self.outside, set()
        try:
            return self.file(path, folder)
        finally:
            self.outside = outside

    def place(self, path: str, folder: str = "") -> str | None:
        """The folder or file that a trainer's config in `folder` means by `path`.

        A trainer reads it from where training starts, which is often the folder above the config's.
        """
        plain, here = plain_path(path.strip()), locate(self._root, folder)
        tails = [plain, *_tails(plain, here.name), *_tails(plain, here.parent.name)]
        if posixpath.basename(plain) == here.name:
            tails.append(".")
        names = (
            self._name(tail, start) for tail in tails for start in (folder, posixpath.join(folder, ".."))
        )

        def existing(name: str) -> str | None:
            location = locate(self._root, name)
            return name if location.entry() or location.children() else None

        return self._first(path, names, existing)

    def ending_like(self, path: str) -> list[Entry]:
        """The listed images and videos whose path ends with this one, or is the end of it."""
        alike = self._by_base_name.get(posixpath.basename(path := plain_path(path.strip())), [])
        return [one for one in alike if _ends_alike(plain_path(one.name), path)]

    def _names(self, path: str, folder: str, also_from_root: bool) -> Iterator[str | None]:
        """What a cell's path may mean, the likeliest first."""
        yield self._name(path, folder)
        if also_from_root:
            yield self._name(path, "")
        for tail in _tails(path, posixpath.basename(folder) or self._root.name):
            yield self._name(tail, folder)
        if self._may_leave:  # no listing shows the folders beside a table that is given alone
            yield self._name(
                path, posixpath.join(folder, "videos" if is_video_name(path.strip()) else "images")
            )

    def _name(self, path: str, folder: str) -> str | None:
        """The path from the root. None if no file can have it."""
        name = posixpath.normpath(posixpath.join(folder, path.strip().replace("\\", "/")))
        if "\0" in name or max(map(len, name.encode(errors="replace").split(b"/"))) > 255:
            return None
        if not self._root.is_local:  # a remote table has no business with this machine's files
            if name.startswith("/") or "::" in name:
                return None
        elif name.startswith(("/", "..")):
            name = posixpath.relpath(posixpath.join(self._root.url, name), self._root.url)
        return "" if name == "." else name

    def _first(self, path: str, names: Iterator[str | None], look: Callable[[str], T | None]) -> T | None:
        """What `look` finds under the first of these names that may be used."""
        is_refused = False
        for name in names:
            if name is None or (found := look(name)) is None:
                continue
            if not self._is_outside(found.name if isinstance(found, Entry) else name):
                return found
            if self._may_leave:
                self.outside.add(posixpath.dirname(name) if isinstance(found, Entry) else name)
                return found
            is_refused = True
        if is_refused:
            raise OutsideSource(
                f"{path[:200]!r} lies outside {self._root}, and only a table or config that you name "
                "may take files from elsewhere; if you trust it, give it as SRC in place of its folder"
            )
        return None

    def _is_outside(self, name: str) -> bool:
        if name in self._listed:
            return False
        if f"{name}/".startswith("../"):
            return True
        # A listing follows links, but leaves out hidden ones, through which a table could reach any folder.
        return is_litter(name) and locate(self._root, name).name_within(self._root) is None

    def _file_at(self, name: str) -> Entry | None:
        if found := self._listed.get(name):
            return found
        # Windows and macOS ignore letter case. Where that leaves a choice, nothing is guessed.
        alike = self._by_loose_name.get(plain_path(name).casefold(), [])
        if len(alike) > 1:
            alike = [entry for entry in alike if plain_path(entry.name) == plain_path(name)]
        if len(alike) == 1:
            return alike[0]
        # It may be hidden, or lie elsewhere.
        spellings = dict.fromkeys((name, plain_path(name), unicodedata.normalize("NFD", name)))
        return next(filter(None, (entry_at(self._root, one) for one in spellings)), None)

    @cached_property
    def _media(self) -> list[Entry]:
        return [entry for entry in self._listed.values() if entry.name.lower().endswith(MEDIA_SUFFIXES)]

    @cached_property
    def _by_short_path(self) -> dict[str, list[Entry]]:
        """Each image under its path without the suffix, without a folder such as images/, or without both."""
        found: dict[str, list[Entry]] = {}
        for entry in self._media:
            path = plain_path(entry.name)
            short = "/".join(part for part in path.split("/") if part.lower() not in IMAGE_FOLDERS)
            for key in {short, short.rpartition(".")[0], path.rpartition(".")[0]}:
                found.setdefault(key, []).append(entry)
        return found

    @cached_property
    def _by_base_name(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self._media:
            found.setdefault(posixpath.basename(plain_path(entry.name)), []).append(entry)
        return found

    @cached_property
    def _by_loose_name(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self._listed.values():
            found.setdefault(plain_path(entry.name).casefold(), []).append(entry)
        return found


def plain_path(path: str) -> str:
    """With forward slashes, no `./`, and composed accents: macOS stores é as e and a combining mark."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))


def entry_at(root: Location, name: str) -> Entry | None:
    """The file at this path from `root`, whether or not a listing has it."""
    location = locate(root, name)
    require_regular(location)
    entry = location.entry()
    return entry and entry._replace(name=name)


def locate(root: Location, name: str) -> Location:
    """The location of a path from `root` that may start with `../`."""
    while f"{name}/".startswith("../"):  # object stores take ".." as a name like any other
        root, name = root.parent, name[3:]
    return root / name if name else root


def _tails(path: str, folder_name: str) -> list[str]:
    """The ends of a path that may lead on from a folder of this name, the longest first.

    Any end of an absolute path may, since the data was moved. Of a relative path, only what follows the
    folder's name may: val/1.jpg must not turn into 1.jpg.
    """
    plain = plain_path(path.strip())
    parts, is_absolute = plain.split("/"), bool(_ABSOLUTE.match(plain))
    return ["/".join(parts[i:]) for i in range(1, len(parts)) if is_absolute or parts[i - 1] == folder_name]


def _ends_alike(name: str, path: str) -> bool:
    return f"/{name}".endswith(f"/{path}") or f"/{path}".endswith(f"/{name}")
