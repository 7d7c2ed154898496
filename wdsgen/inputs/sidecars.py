"""Finding the caption files and masks of images and videos whose folder was not listed as a whole."""

import posixpath
from collections.abc import Iterator

from wdsgen.inputs.listing import is_litter
from wdsgen.inputs.paths import entry_at, locate
from wdsgen.inputs.roles import Roles
from wdsgen.inputs.text import ReadOptions, decode_text
from wdsgen.inputs.vocabulary import CAPTION_FOLDERS, CAPTION_SUFFIXES, MASK_WORDS
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.storage import urls
from wdsgen.storage.location import Entry, Location

_SIDE_FOLDERS = CAPTION_FOLDERS | MASK_WORDS
_LARGEST_BLANK = 64
"""In bytes. A larger caption file is taken to have text, without being read."""


class Sidecars:
    """Pairs files with their captions and masks by the rules of `Roles`. It lists a folder only once."""

    def __init__(self, root: Location) -> None:
        self._root = root
        self._children: dict[str, dict[str, bool]] = {}
        self._roles: dict[str, Roles] = {}

    def of(self, name: str) -> list[Entry]:
        """The caption files of the image or video at this path from the root, the preferred first."""
        if urls.is_http(self._root.url):  # a web server need not list its folders
            stem = posixpath.splitext(name)[0]
            names = [start + suffix for start in (name, stem) for suffix in CAPTION_SUFFIXES]
        else:
            names = [file.name for file in self._roles_in(posixpath.dirname(name)).captions.get(name, [])]
        return [entry for text in names if (entry := entry_at(self._root, text))]

    def mask_of(self, name: str) -> Entry | None:
        """The loss mask of the image or video at this path from the root. It is not looked for over HTTP."""
        if urls.is_http(self._root.url):
            return None
        mask = self._roles_in(posixpath.dirname(name)).masks.get(name)
        return entry_at(self._root, mask.name) if mask else None

    def _roles_in(self, folder: str) -> Roles:
        if folder not in self._roles:
            files = [
                Entry(posixpath.join(place, name), 0, "")
                for place in dict.fromkeys([folder, *self._side_folders(folder)])
                for name, is_folder in self._list(place).items()
                if not is_folder and not is_litter(name)
            ]
            self._roles[folder] = Roles(files)
        return self._roles[folder]

    def _side_folders(self, folder: str) -> Iterator[str]:
        """The folders of captions and masks: for images/val, captions/val, masks/images/val and so on."""
        parts = folder.split("/") if folder else []
        for depth in range(parts.count(".."), len(parts) + 1):
            parent = "/".join(parts[:depth])
            for name, is_folder in self._list(parent).items():
                if is_folder and name.lower().strip("_0123456789") in _SIDE_FOLDERS:
                    yield posixpath.join(parent, name, *parts[depth:])
                    yield posixpath.join(parent, name, *parts[depth + 1 :])

    def _list(self, folder: str) -> dict[str, bool]:
        if folder not in self._children:
            self._children[folder] = locate(self._root, folder).children()
        return self._children[folder]


def best_caption(root: Location, files: list[Entry], reading: ReadOptions) -> Entry | None:
    """The first of a sample's caption files that has text. If all are blank, the first."""
    if len(files) > 1:
        for file in files:
            if not _is_blank_file(root, file, reading):
                return file
    return files[0] if files else None


def is_blank(data: bytes, reading: ReadOptions) -> bool:
    """Whether a caption file has only white space, or a byte order mark."""
    try:
        return len(data) <= _LARGEST_BLANK and not decode_text(data, reading).strip()
    except WdsgenError:
        return False


def _is_blank_file(root: Location, file: Entry, reading: ReadOptions) -> bool:
    try:
        return file.size <= _LARGEST_BLANK and is_blank(locate(root, file.name).read(), reading)
    except StorageError:
        return False  # reading the sample reports it
