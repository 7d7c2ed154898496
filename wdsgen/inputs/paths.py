"""Finding the file that a listed path means, also where it was written on another system."""

import posixpath
import re
import unicodedata
from functools import cached_property

from wdsgen.inputs.listing import Listing, require_regular
from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.vocabulary import IMAGE_FOLDERS, MEDIA_SUFFIXES
from wdsgen.storage.location import Entry, Location

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def plain_path(path: str) -> str:
    """With forward slashes, no `./`, and composed accents: macOS stores é as e and a combining mark."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/")))


class Finder:
    def __init__(self, listing: Listing) -> None:
        self._listing = listing

    def find(self, path: str, folder: str = "") -> Entry | None:
        """The file at `path` from `folder`. Its name is from the listing's root, and may start with `../`."""
        listing = self._listing
        if found := listing.by_name.get(posixpath.join(folder, path)):
            return found
        path = posixpath.normpath(posixpath.join(folder, path.strip().replace("\\", "/")))
        if "\0" in path or max(map(len, path.encode(errors="replace").split(b"/"))) > 255:
            return None
        if path.startswith("/") and listing.root.is_local:
            path = posixpath.relpath(path, listing.root.url)
        if found := listing.by_name.get(path):
            return found
        # Windows and macOS ignore letter case. Where that leaves a choice, nothing is guessed.
        alike = self._by_loose_name.get(plain_path(path).casefold(), [])
        if len(alike) > 1:
            alike = [entry for entry in alike if plain_path(entry.name) == plain_path(path)]
        if len(alike) == 1:
            return alike[0]
        # It may be hidden, or lie elsewhere.
        spellings = dict.fromkeys((path, plain_path(path), unicodedata.normalize("NFD", path)))
        entries = (entry_at(listing.root, one) for one in spellings if not one.startswith("/"))
        return next(filter(None, entries), None)

    def find_image(self, path: str, folder: str = "") -> Entry | None:
        """Like `find`, for a table in `folder` whose path may be from another machine or lack a part."""
        if found := self.find(path, folder):
            return found
        own_name = posixpath.basename(folder) or self._listing.root.name
        for tail in tails_of(path, own_name):
            if found := self.find(tail, folder):
                return found
        if not self._listing.is_folder:  # beside a table that is given alone, no file is listed
            inner = "videos" if is_video_name(path.strip()) else "images"
            if found := self.find(path, posixpath.join(folder, inner)):
                return found
        fitting = self._by_short_path.get(plain_path(posixpath.join(folder, path.strip())), [])
        return fitting[0] if len(fitting) == 1 else None

    @cached_property
    def _by_short_path(self) -> dict[str, list[Entry]]:
        """Each image under its path without the suffix, without a folder such as images/, or without both."""
        found: dict[str, list[Entry]] = {}
        for entry in self._listing.ending(*MEDIA_SUFFIXES):
            path = plain_path(entry.name)
            short = "/".join(part for part in path.split("/") if part.lower() not in IMAGE_FOLDERS)
            for key in {short, short.rpartition(".")[0], path.rpartition(".")[0]}:
                found.setdefault(key, []).append(entry)
        return found

    @cached_property
    def _by_loose_name(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self._listing.files:
            found.setdefault(plain_path(entry.name).casefold(), []).append(entry)
        return found


def tails_of(path: str, folder_name: str) -> list[str]:
    """The ends of a path that may lead on from a folder of this name, the longest first.

    Any end of an absolute path may, since the data was moved. Of a relative path, only what follows the
    folder's name may: val/1.jpg must not turn into 1.jpg.
    """
    plain = plain_path(path.strip())
    parts, is_absolute = plain.split("/"), bool(_ABSOLUTE.match(plain))
    return ["/".join(parts[i:]) for i in range(1, len(parts)) if is_absolute or parts[i - 1] == folder_name]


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
