"""Giving each picture of a source of loose files its further images, from folders and from columns."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import Finder
from wdsgen.inputs.tables.columns import find_column
from wdsgen.inputs.vocabulary import MASK_COLUMN
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import InputChunk
from wdsgen.sources.further.columns import Numbered, cells_at, columns_at, note_unused
from wdsgen.sources.further.fields import Request, check_apart, choose_field, joined
from wdsgen.sources.further.folders import PartnerFolder, find_folder
from wdsgen.sources.pictures.base import (
    Partner,
    Picture,
    PictureChunk,
    Pictures,
    has_picture,
    made_unusable,
    pictures_in,
)
from wdsgen.sources.pictures.tables import ImageTable, columns_of, names_a_video, names_an_image
from wdsgen.sources.summary import examples
from wdsgen.storage.large import AnyBytes

_ROWS_LOOKED_AT = 20


class Partners:
    """Finds the places that the requests name: a column of the tables if they have it, or else a folder.

    Attributes:
        in_folders: The names of the files of SRC that lie in those folders.
        files: The names in `in_folders`, and those that the columns name.
        first_frames: The names of the pictures that a table lists beside a video, stored or not.
        has_unused_columns: After `attach`, whether it warned of columns with pictures that no option names.
    """

    def __init__(
        self,
        source: Pictures,
        listing: Listing,
        finder: Finder,
        requests: Sequence[Request],
        tables: Sequence[ImageTable],
    ) -> None:
        self._source, self._tables, self._find = source, tables, cache(finder.file)
        self._peek = finder.peek
        self._columns: dict[str, Numbered] = {}
        self._folders: dict[str, PartnerFolder] = {}
        present = columns_of(tables) if requests else {}

        def resolved(place: str) -> str:
            if columns := columns_at(place, present, requests):
                self._columns[place] = columns
                return place
            folder = find_folder(listing, place)
            if not folder and tables and all(row.fault for table in tables for row in table.rows):
                self._columns[place] = ()  # no row's columns are known, and each row's fault says why
                return place
            if not folder:
                columns_there = f" The tables have the columns {examples(present, 10)}." if present else ""
                raise WdsgenError(
                    f"{place!r} names no folder, from {listing.root} or from the working directory, and no "
                    f"column.{columns_there} Check what --images or --references is given."
                )
            self._folders[folder.shown] = folder
            return folder.shown

        self._requests = [one._replace(places=tuple(map(resolved, one.places))) for one in requests]
        inside = (folder for folder in self._folders.values() if not folder.root)
        self.in_folders = {file.name for folder in inside for file in folder.stems}
        self.files = self.in_folders | set(self._named_by_rows())
        self.first_frames = set(self._beside_videos())
        self.has_unused_columns = False

    def attach(self, chunks: list[PictureChunk]) -> list[PictureChunk]:
        """The chunks with their further images. A chunk that lacks a further image is unusable."""
        self._note_unused_columns()
        if not self._requests:
            return chunks
        targets = dict.fromkeys(picture.image.name for picture in pictures_in(chunks))
        for folder in self._folders.values():
            match_folder(self._source, folder, targets)
        chunks = [self._attached(chunk) if has_picture(chunk) else chunk for chunk in chunks]
        choose_fields(self._source, self._requests, pictures_in(chunks))
        return chunks

    def _attached(self, chunk: InputChunk[Picture]) -> PictureChunk:
        picture = chunk.data
        try:
            further = [
                joined(request, [self._at(place, picture) for place in request.places])
                for request in self._requests
            ]
        except WdsgenError as error:
            return made_unusable(chunk, error)
        for request, found in zip(self._requests, further, strict=True):
            if len(found) < len(request.places) and request.places[-1] in self._folders:
                self._source.counts[f"samples with no {request.name} in {request.places[-1]}"] += 1
        taken = {key for columns in self._columns.values() for _, key in columns}
        meta = picture.meta and {key: value for key, value in picture.meta.items() if key not in taken}
        return with_partners(chunk._replace(data=picture._replace(meta=meta)), further)

    def _at(self, place: str, picture: Picture) -> list[Partner]:
        if folder := self._folders.get(place):
            return partners_in(folder, picture)
        partners = []
        for path in cells_at(self._columns[place], (picture.meta or {}).get):
            if not (file := self._find(path, picture.listed_in)):
                raise WdsgenError(f"its {place} is {path[:200]!r}, and there is no such image")
            partners.append(Partner(file))
        return partners

    def _named_by_rows(self) -> Iterator[str]:
        for columns in self._columns.values():
            for table in self._tables:
                for row in table.rows:
                    with suppress(WdsgenError):  # `attach` says what is wrong with the row
                        files = [self._find(path, table.folder) for path in cells_at(columns, row.values.get)]
                        yield from (file.name for file in files if file)

    def _beside_videos(self) -> Iterator[str]:
        for table in self._tables:
            for row in table.rows:
                if not names_a_video(row.path):
                    continue
                for path in filter(names_an_image, row.values.values()):
                    with suppress(WdsgenError):
                        if file := self._peek(path, table.folder):
                            yield file.name

    def _note_unused_columns(self) -> None:
        unused: dict[str, None] = {}
        taken = {key for columns in self._columns.values() for _, key in columns}
        for table in self._tables:
            for row in table.rows[:_ROWS_LOOKED_AT]:
                for key in row.values.keys() - taken - {find_column(row.values, MASK_COLUMN)}:
                    with suppress(WdsgenError):
                        cells = cells_at(((None, key),), row.values.get)
                        paths = list(filter(names_an_image, cells))
                        if names_a_video(row.path):
                            paths += filter(names_a_video, cells)
                        files = [self._peek(path, table.folder) for path in paths]
                        if any(files) and self._find(row.path, table.folder) not in files:
                            unused[key] = None
        self.has_unused_columns = bool(unused)
        note_unused(self._source, sorted(unused))


def match_folder(source: Pictures, folder: PartnerFolder, targets: Collection[str]) -> None:
    """Match the folder's pictures to these targets, and count those that are left over."""
    folder.match(targets)
    left = [folder.label(file) for file in folder.stems if file not in folder.used]
    if targets and not folder.used:
        raise WdsgenError(
            f"No picture in {folder.shown} has the name and relative path of a target, such as "
            f"{next(iter(targets))}. It has {examples(left) or 'no pictures'}. Check the folder."
        )
    if left:
        source.counts["further images without a target"] += len(left)
        source.note(f"No target was found for {examples(left)}.")
    if folder.root:
        source.elsewhere[folder.shown] = folder.root


def partners_in(folder: PartnerFolder, picture: Picture) -> list[Partner]:
    return [Partner(file, folder.shown if folder.root else "") for file in folder.of(picture.image.name)]


def with_partners(chunk: InputChunk[Picture], further: Sequence[Sequence[Partner]]) -> PictureChunk:
    size = chunk.size + sum(partner.file.size for partners in further for partner in partners)
    return chunk._replace(size=size, data=chunk.data._replace(further=tuple(map(tuple, further))))


def choose_fields(source: Pictures, requests: Sequence[Request], pictures: Sequence[Picture]) -> None:
    """Set the source's further fields, from pictures that have their partners."""

    def pairs(request: int) -> Iterator[tuple[AnyBytes, AnyBytes]]:
        for picture in pictures:
            with suppress(WdsgenError):  # the conversion names the file
                yield (
                    source.partner_bytes(Partner(picture.image)),
                    source.partner_bytes(picture.further[request][0]),
                )

    source.further = [
        choose_field(source, request, any(len(one.further[i]) > 1 for one in pictures), pairs(i))
        for i, request in enumerate(requests)
    ]
    check_apart(source.further)
    source.basis = [source.basis, source.further]
