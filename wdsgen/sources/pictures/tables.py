"""Tables that list image files: CSV, JSON, JSON Lines or Parquet, with the same column names in each."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from wdsgen.inputs import vocabulary
from wdsgen.inputs.tables.columns import (
    find_column,
    first_column,
    named_columns,
    target_column,
    usual_columns,
)
from wdsgen.inputs.tables.table_file import Header, TableFile, names_a_file
from wdsgen.inputs.text import ReadOptions, Row
from wdsgen.inputs.vocabulary import CAPTION_COLUMNS, IMAGE_COLUMNS, IMAGE_SUFFIXES, LABEL_COLUMNS
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.storage.location import Location


class TableRow(NamedTuple):
    """One row of a table. It has either its image's path, or the reason that it is unusable."""

    origin: str
    path: str = ""
    """Of the image, as the table spells it."""
    values: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    """The other columns."""
    fault: str = ""


class ImageTable(NamedTuple):
    name: str
    image_column: str
    rows: list[TableRow]

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.name)

    def all_columns(self) -> dict[str, None]:
        """The columns besides the image's, in order."""
        return {key: None for row in self.rows for key in row.values}

    def columns(self, wanted: Sequence[str]) -> list[str]:
        """Those of the wanted columns that some row has, as the table spells them."""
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
    """Read a whole table. Its image column is the first of `image_columns` that it has."""
    file = TableFile(root / name, reading, header_of(image_columns), counts)
    rows = list(file.rows())
    if not rows:
        raise WdsgenError(f"{file.location} has no rows. List the images in it, or remove it.")
    values = [row.value for row in rows if isinstance(row.value, dict)]
    present = {key: None for one in values for key in one}

    def names_images(key: str) -> bool:
        return any(names_an_image(_path_in(one.get(key))) for one in values[:100])

    column = target_column(present, image_columns, names_images)
    if column is None and not any(row.fault for row in rows):
        with errors_about(file.location):
            named_columns(present, image_columns[:1], "--image-column")
    column = column or image_columns[0]
    # A table of both pictures and videos may have a column for each.
    others = [one for one in vocabulary.VIDEO_COLUMNS if one in image_columns and one != column]
    video = first_column(present, others) if others else column
    word = file.row_word
    return ImageTable(
        name, column, [_listed(f"{name}, {word} {row.number}", row, column, video) for row in rows]
    )


def names_an_image(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(IMAGE_SUFFIXES)


def _path_in(cell: Any) -> Any:
    return cell.get("path") if isinstance(cell, dict) else cell  # Hugging Face's {bytes, path}


def _listed(origin: str, row: Row, column: str, video_column: str) -> TableRow:
    if row.fault:
        return TableRow(origin, fault=row.fault)
    values = dict(row.value) if isinstance(row.value, dict) else {}
    path = _path_in(values.pop(find_column(values, column), None))
    if not path and names_a_file(values.get(video_column)):
        path = values.pop(video_column)
    if path == "":
        return TableRow(origin, fault=f"its {column} is empty")
    return (
        TableRow(origin, path, values)
        if isinstance(path, str)
        else TableRow(origin, fault=f"it has no {column}")
    )


def take_captions(values: dict[str, Any], columns: Sequence[str] = CAPTION_COLUMNS) -> list[str] | None:
    """Remove the caption columns from a row, and give their texts. None if it has no such column."""
    keys = usual_columns(values, columns)
    texts = []
    for key in keys:
        value = values.pop(key)
        for text in value if isinstance(value, list) else [value]:
            if text is not None and not isinstance(text, str):
                raise WdsgenError(f"{key} must be text or a list of texts, not {repr(text)[:80]}")
            texts += [text.strip()] if text and text.strip() else []
    return list(dict.fromkeys(texts)) if keys else None
