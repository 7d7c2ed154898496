"""Tables that list image files: CSV, JSON, JSON Lines or Parquet, with the same column names in each."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from wdsgen.inputs import vocabulary
from wdsgen.inputs.tables.csv_rows import find_column, first_column, table_rows
from wdsgen.inputs.tables.json_rows import json_rows, row_word
from wdsgen.inputs.tables.parquet_file import open_parquet
from wdsgen.inputs.text import ReadOptions, Row, TextFile
from wdsgen.inputs.vocabulary import CAPTION_COLUMNS, IMAGE_COLUMNS, IMAGE_SUFFIXES, LABEL_COLUMNS
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.storage.location import Location

TABLE_SUFFIXES = (*vocabulary.CSV_SUFFIXES, *vocabulary.JSON_SUFFIXES, *vocabulary.PARQUET_SUFFIXES)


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
        present = self.all_columns()
        return [key for name in wanted if (key := find_column(present, name)) in present]


def read_table(
    root: Location,
    name: str,
    reading: ReadOptions,
    counts: Counter[str],
    image_columns: Sequence[str] = IMAGE_COLUMNS,
) -> ImageTable:
    """Read a whole table. Its image column is the first of `image_columns` that it has."""
    word, found = raw_rows(root / name, reading, counts, image_columns)
    rows = list(found)
    blank = sum(not row.fault and not row.text.strip() for row in rows)
    rows = [row for row in rows if row.fault or row.text.strip()]
    if not rows:
        raise WdsgenError(f"{root / name} has no rows. List the images in it, or remove it.")
    present = {key: None for row in rows if isinstance(row.value, dict) for key in row.value}
    column = _image_column(rows, present, image_columns)
    if column is None and not any(row.fault for row in rows):
        raise WdsgenError(
            f"{root / name} has no column {image_columns[0]!r}; it has {', '.join(present)[:300] or 'none'}. "
            "Name the column of the image files with --image-column."
        )
    counts["blank lines skipped"] += blank
    column = column or image_columns[0]
    # A table of both pictures and videos may have a column for each.
    others = [one for one in vocabulary.VIDEO_COLUMNS if one in image_columns and one != column]
    video = first_column(present, others) if others else column
    listed = [_listed(f"{name}, {word} {row.number}", row, column, video) for row in rows]
    return ImageTable(name, column, listed)


def raw_rows(
    location: Location, reading: ReadOptions, counts: Counter[str], image_columns: Sequence[str]
) -> tuple[str, Iterator[Row]]:
    """What the rows' numbers count, such as "line", and the rows with their values by column."""
    name = location.name.lower()
    if name.endswith(vocabulary.PARQUET_SUFFIXES):
        return "row", _parquet_rows(location)
    file = TextFile(location, reading)
    if name.endswith(vocabulary.CSV_SUFFIXES):
        known = (*LABEL_COLUMNS, vocabulary.MASK_COLUMN)
        return "line", table_rows(file, [image_columns], known, counts, "--image-column")
    return row_word(file), _json_rows(file, image_columns)


def names_an_image(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower().endswith(IMAGE_SUFFIXES)


def names_a_file(value: Any) -> bool:
    """Whether it names an image or a video."""
    return isinstance(value, str) and value.strip().lower().endswith(vocabulary.MEDIA_SUFFIXES)


def _parquet_rows(location: Location) -> Iterator[Row]:
    try:
        with open_parquet(location) as file:
            rows = (values for batch in file.iter_batches(1024) for values in batch.to_pylist())
            for number, values in enumerate(rows):
                yield Row(number, "row", 0, None, {key: _as_json(value) for key, value in values.items()})
    except StorageError:
        raise
    except WdsgenError as error:
        raise WdsgenError(f"{location}: {error}. Restore the file.") from None


def _as_json(value: Any) -> Any:
    """Dates, decimals and the like become text, as they would be in a CSV."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str | int | float | None) else str(value)


def _json_rows(file: TextFile, image_columns: Sequence[str]) -> Iterator[Row]:
    """A file that is one object may hold its rows in a list, or map each image to its caption or its row."""
    rows = json_rows(file)
    first = next((row for row in rows if row.fault or row.text.strip()), None)
    if first is None:
        return
    whole = first.value
    is_row = not isinstance(whole, dict) or isinstance(whole.get(first_column(whole, image_columns)), str)
    later = rows if is_row else [row for row in rows if row.fault or row.text.strip()]
    if is_row or later:
        yield first
        yield from later
        return
    lists = [items for items in whole.values() if isinstance(items, list) and items and _is_row(items[0])]
    if len(lists) == 1:
        items = lists[0]
    elif any(map(names_a_file, whole)) or all(map(_is_row, whole.values())):
        items = [
            (value if _is_row(value) else {"caption": value}) | {image_columns[0]: path}
            for path, value in whole.items()
        ]
    else:
        items = [whole]
    for number, item in enumerate(items, 1):
        yield Row(number, "item", 0, first.fault, item)


def _is_row(value: Any) -> bool:
    return isinstance(value, dict)


def _image_column(rows: list[Row], present: dict[str, None], wanted: Sequence[str]) -> str | None:
    """Of several candidates, one that holds names of image files goes before one that holds ids."""
    found = [key for name in wanted if (key := find_column(present, name)) in present]
    values = [row.value for row in rows[:100] if isinstance(row.value, dict)]
    naming = [key for key in found if any(names_an_image(_path_in(one.get(key))) for one in values)]
    return next(iter(naming or found), None)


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
    keys = [key for name in columns if (key := find_column(values, name)) in values]
    texts = []
    for key in dict.fromkeys(keys):
        value = values.pop(key)
        for text in value if isinstance(value, list) else [value]:
            if text is not None and not isinstance(text, str):
                raise WdsgenError(f"{key} must be text or a list of texts, not {repr(text)[:80]}")
            texts += [text.strip()] if text and text.strip() else []
    return list(dict.fromkeys(texts)) if keys else None
