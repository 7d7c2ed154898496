"""What paths mean, and probe a file by a path that was perhaps written on another system."""

import posixpath
import unicodedata
from functools import cached_property

from wdsgen.sources.listing import Listing
from wdsgen.storage.location import Entry, Location

SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
"""The split that a file or folder of this name holds."""

# Those that Pillow cannot open without a plugin are here too, so that they are named and not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".jp2", ".ppm", ".pgm", ".heic", ".heif", ".jxl"),
)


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
        found = None if path.startswith("/") else locate(listing.root, path).entry()  # hidden, or elsewhere
        return found and found._replace(name=path)

    @cached_property
    def _by_loose_name(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self._listing.files:
            found.setdefault(plain_path(entry.name).casefold(), []).append(entry)
        return found


def locate(root: Location, name: str) -> Location:
    while name.startswith("../"):  # object stores take ".." as a name like any other
        root, name = root.parent, name[3:]
    return root / name
