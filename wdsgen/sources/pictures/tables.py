"""Tables that list image files: CSV, JSON, JSON Lines or Parquet, with the same column names in each."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from wdsgen.inputs import vocabulary
from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.tables.columns import (
    find_column,
    named_columns,
    target_column,
    usual_columns,
)
from wdsgen.inputs.tables.table_file import Header, TableFile
from wdsgen.inputs.text import ReadOptions, Row
from wdsgen.inputs.vocabulary import CAPTION_COLUMNS, IMAGE_COLUMNS, IMAGE_SUFFIXES, LABEL_COLUMNS
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.storage.location import Location


class TableRow(NamedTuple):
    """One row of a table. It has either its image's path, or the reason that it is unusable."""

    origin: str
    path: str = ""
    """The path of the row's image or video, as the table spells it."""
    values: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    """The other columns."""
    fault: str = ""


class ImageTable(NamedTuple):
    name: str
    image_column: str
    """The column of the samples' images or videos. Empty for a plain list of files."""
    rows: list[TableRow]
    other_files: tuple[str, ...] = ()
    """The lists that gave it further columns, such as prompt.txt."""

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    def all_columns(self) -> dict[str, None]:
        """The columns besides the image's, in order."""
        return {key: None for row in self.rows for key in row.values}

    def columns(self, wanted: Sequence[str]) -> list[str]:
        """The wanted columns that some row has, as the table spells them."""
        return usual_columns(self.all_columns(), wanted)


def columns_of(tables: Sequence[ImageTable]) -> dict[str, None]:
    """The columns of any of these tables, besides those of their images."""
    return {key: None for table in tables for key in table.all_columns()}


def header_of(image_columns: Sequence[str] = IMAGE_COLUMNS) -> Header:
    return Header(image_columns, "--image-column", (*LABEL_COLUMNS, vocabulary.MASK_COLUMN))


def read_table(
    root: Location,
    name: str,
    reading: ReadOptions,
    counts: Counter[str],
    image_columns: Sequence[str] = IMAGE_COLUMNS,
) -> ImageTable:
    """Read a whole table. A row's file is its video if it has one, and otherwise its image."""
    file = TableFile(root / name, reading, header_of(image_columns), counts)
    rows = list(file.rows())
    if not rows:
        raise WdsgenError(f"{file.location} has no rows. List the images or videos in it, or remove it.")
    values = [row.value for row in rows if isinstance(row.value, dict)]
    present = {key: None for one in values for key in one}

    def names_images(key: str) -> bool:
        return any(names_an_image(_path_in(one.get(key))) for one in values[:100])

    column = target_column(present, image_columns, names_images)
    if column is None and not any(row.fault for row in rows):
        with errors_about(file.location):
            named_columns(present, image_columns[:1], "--image-column")
    column = column or image_columns[0]
    # A table may have a column for videos, and another for pictures or for the videos' first frames.
    others = [key for key in usual_columns(present, image_columns) if key != column]
    video = next((key for key in others if any(names_a_video(row.get(key)) for row in values)), None)
    word = file.row_word
    listed = [_listed(f"{name}, {word} {row.number}", row, column, video) for row in rows]
    has_only_videos = video and all(names_a_video(row.get(video)) for row in values)
    return ImageTable(name, video if video and has_only_videos else column, listed)


def names_a_video(cell: Any) -> bool:
    path = _path_in(cell)
    return isinstance(path, str) and is_video_name(path.strip())


def names_an_image(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(IMAGE_SUFFIXES)


def _path_in(cell: Any) -> Any:
    return cell.get("path") if isinstance(cell, dict) else cell  # Hugging Face's {bytes, path}


def _listed(origin: str, row: Row, column: str, video_column: str | None) -> TableRow:
    if row.fault:
        return TableRow(origin, fault=row.fault)
    values = dict(row.value) if isinstance(row.value, dict) else {}
    key = find_column(values, column)
    if video_column and names_a_video(values.get(video_column)) and not names_a_video(values.get(key)):
        if not _path_in(values.get(key)):
            values.pop(key, None)
        key = video_column
    path = _path_in(values.pop(key, None))
    if path == "":
        return TableRow(origin, fault=f"its {column} is empty")
    if not isinstance(path, str):
        return TableRow(origin, fault=f"it has no {column}")
    return TableRow(origin, path, values)


def take_captions(values: dict[str, Any], columns: Sequence[str] = CAPTION_COLUMNS) -> list[str] | None:
    """Remove the caption columns from a row, and give their texts. None if it has no such column."""
    keys = usual_columns(values, columns)
    texts = []
    for key in keys:
        value = values.pop(key)
        for text in value if isinstance(value, list) else [value]:
            if text is not None and not isinstance(text, str):
                raise WdsgenError(f"{key} must be text or a list of texts, not {repr(text)[:80]}")
            if text and text.strip():
                texts.append(text.strip())
    return list(dict.fromkeys(texts)) if keys else None
