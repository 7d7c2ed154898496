"""Choosing which of the tables in a folder of images are its metadata."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import islice

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import Finder, OutsideSource
from wdsgen.inputs.roles import Role, Roles
from wdsgen.inputs.splits import split_in
from wdsgen.inputs.tables.columns import first_column
from wdsgen.inputs.tables.parquet_file import open_parquet
from wdsgen.inputs.tables.table_file import TABLE_SUFFIXES, TableFile, names_a_file
from wdsgen.inputs.text import ReadOptions
from wdsgen.inputs.vocabulary import (
    CSV_SUFFIXES,
    LABEL_COLUMNS,
    MEDIA_SUFFIXES,
    PARQUET_SUFFIXES,
)
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.sources.pictures.tables import ImageTable, header_of
from wdsgen.storage.location import Entry, Location

_METADATA = ("metadata.jsonl", "metadata.csv")
_CAPTION_TABLES = ("captions.jsonl", "videos2caption.json")
# Past these numbers, tables are annotations of single images.
_MOST_IN_A_FOLDER = 8
_MOST_FOLDERS = 1000
_LINE_END = 2
"""In bytes. A caption file that is no larger may hold only a line end."""
_PEEKED_BYTES = 1 << 16
_IMAGE_AS_KEY = re.compile(rf'({"|".join(map(re.escape, MEDIA_SUFFIXES))})"\s*:')


def is_table_list(listing: Listing) -> bool:
    """Whether SRC names tables, and no folder and no image."""
    return not listing.is_folder and 0 < len(listing.ending(*TABLE_SUFFIXES)) == len(listing.files)


def lists_images(listing: Listing) -> bool:
    """Whether the tables that SRC names list image files, as opposed to prompts."""
    table, finder = listing.files[0].name, Finder(listing)
    if table.lower().endswith((*CSV_SUFFIXES, *PARQUET_SUFFIXES)):
        return True
    try:
        rows = list(islice(TableFile(listing.root / table, ReadOptions(), header_of(), Counter()).rows(), 20))
    except StorageError:
        raise
    except WdsgenError:
        return False
    values = [row.value for row in rows if isinstance(row.value, dict)]
    paths = [cell for one in values for cell in one.values() if names_a_file(cell)]
    if paths and posixpath.basename(table).lower() in _METADATA:
        return True
    return any(finder.file(path, posixpath.dirname(table)) for path in paths)


def metadata_tables(
    listing: Listing,
    roles: Roles,
    read: Callable[[str], ImageTable],
    caption_columns: Sequence[str],
    ignored: Collection[str],
) -> tuple[list[ImageTable], list[str]]:
    """The tables that decide which images are taken, and the errors of likely tables that cannot be read.

    A table with a usual name, such as metadata.jsonl, always decides. A table of any other name does if it
    gives captions to files that lack them, leaves out no file that has a caption file, and is the only such
    table in its folder for its split.
    """
    by_folder = defaultdict(list)
    for entry in listing.ending(*TABLE_SUFFIXES):
        if entry.name in ignored:
            continue
        if roles[entry] is Role.TABLE or _base_name(entry) in _METADATA:
            by_folder[posixpath.dirname(entry.name)].append(entry)
    named = [_by_name(listing, entries) for entries in by_folder.values()]
    tables = [read(entry.name) for entry in named if entry]
    faults: list[str] = []
    captioned = {
        name for name, texts in roles.captions.items() if any(text.size > _LINE_END for text in texts)
    }
    uncaptioned = {file.name for file in roles.having(Role.IMAGE, Role.VIDEO)} - captioned
    if (captioned and not uncaptioned) or len(by_folder) > _MOST_FOLDERS:
        return tables, faults
    finder = Finder(listing)
    decided = [posixpath.join(table.folder, "") for table in tables]
    for folder, entries in by_folder.items():
        here = posixpath.join(folder, "")
        if len(entries) > _MOST_IN_A_FOLDER or any(
            here.startswith(one) or one.startswith(here) for one in decided
        ):
            continue
        found = []
        for entry in entries:
            wanted = [*caption_columns, *(LABEL_COLUMNS if _base_name(entry).startswith("metadata.") else ())]
            try:
                if _may_describe_images(listing.root / entry.name, wanted):
                    table = read(entry.name)
                    if table.columns(wanted) and _has_images(table, finder):
                        found.append(table)
            except StorageError:
                raise
            except WdsgenError as error:
                if not captioned:
                    faults.append(str(error))
        if captioned and found:
            listed = _files_listed(found, finder)
            if listed.isdisjoint(uncaptioned) or any(name.startswith(here) for name in captioned - listed):
                continue
        splits = [split_in(posixpath.basename(table.name)) for table in found]
        if len(found) == 1 or (all(splits) and len(set(splits)) == len(splits)):
            tables += found
    return tables, faults


def _base_name(entry: Entry) -> str:
    return posixpath.basename(entry.name).lower()


def _by_name(listing: Listing, entries: list[Entry]) -> Entry | None:
    found = [entry for entry in entries if _base_name(entry) in _METADATA]
    if len(found) > 1:
        raise WdsgenError(f"{listing.root} has both {found[0].name} and {found[1].name}. Remove one.")
    return next(iter(found or [entry for entry in entries if _base_name(entry) in _CAPTION_TABLES]), None)


def _may_describe_images(location: Location, columns: Sequence[str]) -> bool:
    """Whether the table's start names one of `columns`. This avoids reading gigabytes of embeddings."""
    if location.name.lower().endswith(PARQUET_SUFFIXES):
        with suppress(WdsgenError), open_parquet(location) as file:
            names = file.schema_arrow.names
            return first_column(names, columns) in names
        return True  # reading it says what is wrong
    start = location.read(0, _PEEKED_BYTES).replace(b"\0", b"").decode(errors="replace").lower()
    words = (re.split(r"[\s_-]", column.lower())[-1] for column in columns)
    return any(word in start for word in words) or bool(_IMAGE_AS_KEY.search(start))


def _files_listed(tables: list[ImageTable], finder: Finder) -> set[str]:
    names = set()
    for table in tables:
        for row in table.rows:
            with suppress(OutsideSource):
                if row.path and (file := finder.file(row.path, table.folder)):
                    names.add(file.name)
    return names


def _has_images(table: ImageTable, finder: Finder) -> bool:
    try:
        return any(row.path and finder.file(row.path, table.folder) for row in table.rows[:100])
    except OutsideSource:  # reading the table then reports it
        return True
