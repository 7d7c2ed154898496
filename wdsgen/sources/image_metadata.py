"""The `metadata.jsonl` and `metadata.csv` files of a Hugging Face image folder."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import ReadOptions
from wdsgen.sources.json_rows import json_rows, row_word
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import Finder
from wdsgen.sources.tables import find_column, number_of, table_rows
from wdsgen.sources.text import TextFile
from wdsgen.storage.location import Entry

CAPTION_COLUMNS = ("caption", "prompt", "text", "captions")
LABEL_COLUMNS = ("class_label", "label")
_NAMES = ("metadata.jsonl", "metadata.csv")
_ALSO = "captions.jsonl"
_FILE = "file_name"


class Listed(NamedTuple):
    """A row. It has an image or a fault."""

    origin: str
    folder: str
    """Of the metadata file."""
    image: Entry | None = None
    values: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    fault: str = ""


def metadata_files(listing: Listing) -> dict[str, Entry]:
    """By their folder."""
    found: dict[str, Entry] = {}
    for entry in listing.ending(*_NAMES):
        folder, name = posixpath.split(entry.name)
        if name.lower() in _NAMES and found.setdefault(folder, entry) != entry:
            raise WdsgenError(f"{listing.root} has both {found[folder].name} and {entry.name}. Remove one.")
    for entry in listing.ending(_ALSO):
        if posixpath.basename(entry.name).lower() == _ALSO:
            found.setdefault(posixpath.dirname(entry.name), entry)
    return found


def listed_images(listing: Listing, reading: ReadOptions, counts: Counter[str]) -> Iterator[Listed]:
    finder = Finder(listing)
    for folder, entry in metadata_files(listing).items():
        file = TextFile(listing.root / entry.name, reading)
        is_table = entry.name.lower().endswith(".csv")
        rows = list(table_rows(file, [_FILE], LABEL_COLUMNS, counts) if is_table else json_rows(file))
        if not any(row.text.strip() for row in rows):
            raise WdsgenError(f"{file.location} has no rows. List the images in it, or remove it.")
        for row in rows:
            listed = Listed(f"{entry.name}, {'line' if is_table else row_word(file)} {row.number}", folder)
            values = row.value if isinstance(row.value, dict) else {}
            key = find_column(values, _FILE)
            if row.fault:
                yield listed._replace(fault=row.fault)
            elif not row.text.strip():
                counts["blank lines skipped"] += 1
            elif not isinstance(path := values.get(key), str) or not path:
                yield listed._replace(fault=f"it has no {_FILE}")
            elif image := finder.find(path, folder):
                yield listed._replace(image=image, values={k: v for k, v in values.items() if k != key})
            else:
                yield listed._replace(fault=f"there is no image {path!r}")


def take_captions(values: dict[str, Any], columns: Sequence[str]) -> list[str] | None:
    """Remove the caption columns, and give their texts. None if the row has no such column."""
    keys = [key for name in columns if (key := find_column(values, name)) in values]
    texts = []
    for key in dict.fromkeys(keys):
        value = values.pop(key)
        for text in value if isinstance(value, list) else [value]:
            if text is not None and not isinstance(text, str):
                raise WdsgenError(f"{key} must be text or a list of texts, not {repr(text)[:80]}")
            texts += [text.strip()] if text and text.strip() else []
    return list(dict.fromkeys(texts)) if keys else None


def read_labels(rows: Sequence[dict[str, Any]]) -> tuple[Sequence[int | str | None], list[str] | None]:
    """Each row's class, and the classes' names if the labels are names.

    Text that is left stands among numbers, such as "n/a". Labels of any other kind, such as lists or
    ratings, are no classes.
    """
    labels = [_label(values) for values in rows]
    numbers = [number_of(label) for label in labels]
    kinds = Counter(type(number) for number in numbers if number is not None)
    if kinds[str] > kinds.total() / 2:
        names = sorted({str(label) for label in labels if label is not None})
        places = {name: place for place, name in enumerate(names)}
        return [None if label is None else places[str(label)] for label in labels], names
    is_rating = any(type(number) is float and number % 1 > 0 for number in numbers)
    if is_rating or not kinds[int] + kinds[float]:
        return [None] * len(rows), None
    return [
        None if n is None else int(n) if type(n) in (int, float) and n % 1 == 0 else str(n) for n in numbers
    ], None


def _label(values: dict[str, Any]) -> Any:
    labels = (values.get(find_column(values, name)) for name in LABEL_COLUMNS)
    return next((label for label in labels if label not in (None, "")), None)
