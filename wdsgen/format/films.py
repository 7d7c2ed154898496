"""The video files that lie in a set outside its tars, since samples are spans of them.

A film is named for its content, so all versions and splits share it. Its pages' checksums lie beside it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from wdsgen.codecs.video.films import Film, FilmFile, Films, film_name
from wdsgen.codecs.video.pages import PAGE_SIZE, Unread, checked
from wdsgen.codecs.video.spans import FILM, SPAN, Span, is_span_name, read_span
from wdsgen.format.catalog import Catalog
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Split
from wdsgen.format.paths import VIDEOS
from wdsgen.runtime.errors import DamagedError, MissingError
from wdsgen.storage.blob import Blob
from wdsgen.storage.cache import Cache
from wdsgen.storage.large import LargeBytes, blocks
from wdsgen.storage.location import Location

_NAME = re.compile(r"[0-9a-f]{32}-(\d{1,15})\.(mp4|webm|mov|mkv)")


class SetFilms:
    """Opens the films of one set. Safe for threads."""

    def __init__(self, root: Location, cache: Cache | None = None) -> None:
        self._root, self._cache, self._open = root, cache, Films()

    def span(self, member: bytes) -> Span:
        """A stored span, tied to its film."""
        name, _ = read_span(member)
        return Span.of(member, self._open.get(name, lambda: self._film(name)))

    def with_spans(self, members: dict[str, Any]) -> dict[str, Any]:
        """The members that another reader has taken from one of the set's tars, with each span tied."""
        if SPAN not in members:
            return members
        return members | {name: self.span(value) for name, value in members.items() if is_span_name(name)}

    def _film(self, name: str) -> Film:
        reader = _Reader(self._root, name, self._cache)
        data = LargeBytes(size_of(name), reader.read, name)
        return Film(data, name.rpartition(".")[2], FilmFile(name, data, reader.checksums, self._root.url))


class _Reader:
    def __init__(self, root: Location, name: str, cache: Cache | None) -> None:
        size, (film, pages) = size_of(name), paths_of(name)
        contents = film_contents(name)
        self._name, self._film = name, Blob(root / film, size, contents[0], cache, owner=root)
        self._pages = Blob(root / pages, 8 * -(-size // PAGE_SIZE), contents[1], cache, owner=root)

    def checksums(self) -> np.ndarray:
        def is_sound(data: bytes) -> bool:
            return film_name(data, self._film.size, self._name.rpartition(".")[2]) == self._name

        return np.frombuffer(_read(self._pages, 0, self._pages.size, is_sound), "<u8")

    def read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    @cached_property
    def _data(self) -> LargeBytes:
        return checked(Unread(self._film.size, partial(_read, self._film)), PAGE_SIZE, self.checksums())


def _read(blob: Blob, start: int, stop: int, is_sound: Callable[[bytes], bool]) -> bytes:
    def check(data: bytes) -> None:
        if not is_sound(data):
            raise DamagedError(
                f"{blob.location} does not match its checksum near byte {start:,}. "
                "Restore it; `wdsgen verify` checks the rest."
            )

    return blob.read_checked(start, stop, check)


def size_of(name: str) -> int:
    if not (match := _NAME.fullmatch(name)):
        raise DamagedError(f"The set names the video file {name[:100]!r}, as wdsgen never does. Restore it.")
    return int(match[1])


def paths_of(name: str) -> tuple[str, str]:
    """From the set's folder: the film, and the checksums of its pages."""
    return f"{VIDEOS}/{name}", f"{VIDEOS}/{name}.pages"


def film_contents(name: str) -> tuple[str, str]:
    """The ids in a cache of the film, and of the checksums of its pages."""
    return name, f"{name} pages"


def films_in(root: Location, fragments: Iterable[Fragment], is_chosen: np.ndarray | None = None) -> set[str]:
    """The names of the films that these fragments' rows use, deleted rows included.

    Args:
        is_chosen: For one fragment, which of its rows count.
    """
    names: set[str] = set()
    for fragment in fragments:
        for group in fragment.groups:
            for column in (name for name in group.layout.columns or () if name.startswith(FILM)):
                values = Catalog(root, [Fragment(fragment.rows, (group,))]).arrow(column)
                values = values if is_chosen is None else values.filter(is_chosen)
                names.update(filter(_NAME.fullmatch, values.drop_null().unique().to_pylist()))
    return names


def films_size(root: Location, splits: Iterable[Split]) -> int:
    """The bytes that the films of these splits take."""
    having = [split for split in splits if any(is_span_name(one.name) for one in split.fields)]
    return sum(map(size_of, films_in(root, (one for split in having for one in split.fragments(root)))))


def film_paths(root: Location, fragments: Iterable[Fragment]) -> set[str]:
    return {path for name in films_in(root, fragments) for path in paths_of(name)}


def check_film(root: Location, name: str) -> None:
    """Read all of a stored film. It raises if the film is missing or damaged."""
    for _ in blocks(LargeBytes(size_of(name), _Reader(root, name, None).read)):
        pass


class FilmWriter:
    """Puts films in a set, unless they are there.

    Attributes:
        files: The size of each file that the films so far take, by its path from the set's folder.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self.files: dict[str, int] = {}

    def add(self, films: Sequence[FilmFile]) -> None:
        for film in films:
            path, pages = paths_of(film.name)
            if path in self.files:
                continue
            if film.home != self._root.url and not self._is_there(film.name):
                (self._root / pages).write(film.checksums().tobytes(), staged=True)
                with (self._root / VIDEOS).new_file(staged=True) as new:
                    new.name = film.name
                    for block in blocks(film.data):
                        new.file.write(block)
            self.files[path] = len(film.data)

    def _is_there(self, name: str) -> bool:
        try:
            check_film(self._root, name)
        except (MissingError, DamagedError):
            return False
        return True
