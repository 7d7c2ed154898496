"""Choosing which of the tables in a folder of images are its metadata."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.sources.base import ReadOptions
from wdsgen.sources.image_tables import TABLE_SUFFIXES, ImageTable, names_an_image, raw_rows
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import Finder
from wdsgen.sources.roles import Role, Roles
from wdsgen.sources.splits import split_in
from wdsgen.sources.vocabulary import CSV_SUFFIXES, IMAGE_COLUMNS, LABEL_COLUMNS, PARQUET_SUFFIXES
from wdsgen.storage.location import Entry

_METADATA = ("metadata.jsonl", "metadata.csv")
_MOST_TRIED = 8
"""Tables in one folder. More than that are annotations of single images."""


def is_table_list(listing: Listing) -> bool:
    """Whether SRC names tables, and no folder and no image."""
    return not listing.is_folder and 0 < len(listing.ending(*TABLE_SUFFIXES)) == len(listing.files)


def lists_images(listing: Listing) -> bool:
    """Whether the tables that SRC names list image files, as opposed to prompts."""
    table, finder = listing.files[0].name, Finder(listing)
    if table.lower().endswith((*CSV_SUFFIXES, *PARQUET_SUFFIXES)):
        return True
    try:
        rows = list(islice(raw_rows(listing.root / table, ReadOptions(), Counter(), IMAGE_COLUMNS)[1], 20))
    except StorageError:
        raise
    except WdsgenError:
        return False
    values = [row.value for row in rows if isinstance(row.value, dict)]
    paths = [cell for one in values for cell in one.values() if names_an_image(cell)]
    if paths and posixpath.basename(table).lower() in _METADATA:
        return True
    return any(finder.find_image(path, posixpath.dirname(table)) for path in paths)


def metadata_tables(
    listing: Listing, roles: Roles, read: Callable[[str], ImageTable], caption_columns: Sequence[str]
) -> list[ImageTable]:
    """Read the tables that decide which images are taken.

    metadata.jsonl, metadata.csv and captions.jsonl always do. A table of any other name does if it gives
    captions to images that have no caption files, and no other table in its folder does so for its split.
    """
    by_folder = defaultdict(list)
    for entry in listing.ending(*TABLE_SUFFIXES):
        if roles[entry] is Role.TABLE or _base_name(entry) in _METADATA:
            by_folder[posixpath.dirname(entry.name)].append(entry)
    named = [_by_name(listing, entries) for entries in by_folder.values()]
    tables = [read(entry.name) for entry in named if entry]
    if tables or roles.captions:
        return tables
    finder = Finder(listing)
    for entries in by_folder.values():
        tried = [_tried(entry, read, finder, caption_columns) for entry in entries[:_MOST_TRIED]]
        found = [table for table in tried if table] if len(entries) <= _MOST_TRIED else []
        splits = [split_in(posixpath.basename(table.name)) for table in found]
        if len(found) == 1 or (all(splits) and len(set(splits)) == len(splits)):
            tables += found
    return tables


def _base_name(entry: Entry) -> str:
    return posixpath.basename(entry.name).lower()


def _by_name(listing: Listing, entries: list[Entry]) -> Entry | None:
    found = [entry for entry in entries if _base_name(entry) in _METADATA]
    if len(found) > 1:
        raise WdsgenError(f"{listing.root} has both {found[0].name} and {found[1].name}. Remove one.")
    return next(iter(found or [entry for entry in entries if _base_name(entry) == "captions.jsonl"]), None)


def _tried(
    entry: Entry, read: Callable[[str], ImageTable], finder: Finder, caption_columns: Sequence[str]
) -> ImageTable | None:
    """The table, if it describes images that are there. One that is passed over is named as unread."""
    try:
        table = read(entry.name)
    except StorageError:
        raise
    except WdsgenError:
        return None
    wanted = [*caption_columns, *(LABEL_COLUMNS if _base_name(entry).startswith("metadata.") else ())]
    has_images = any(row.path and finder.find_image(row.path, table.folder) for row in table.rows[:100])
    return table if has_images and table.columns(wanted) else None
