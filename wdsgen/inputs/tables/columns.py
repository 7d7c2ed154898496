"""Choosing a table's columns by their names, however those are spelt. The same for every format."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from wdsgen.inputs.vocabulary import CAPTION_COLUMNS, OTHER_CAPTION_COLUMNS
from wdsgen.runtime.errors import WdsgenError

Given = str | Sequence[str] | None
"""Names in an option: "a,b", or a list of such."""


@lru_cache(1024)
def column_name(text: str) -> str:
    """One spelling for `Image Path`, `imagePath` and `image-path`: `image_path`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", text.strip()).lower()


def find_column(present: Collection[str], name: str) -> str:
    """The column that stands for `name`, however it is spelt. `name` itself if there is none."""
    if name in present:
        return name
    return next((key for key in present if _squashed(key) == _squashed(name)), name)


def first_column(present: Collection[str], names: Sequence[str]) -> str:
    """The column that stands for the first of `names` that is present. The first name if there is none."""
    return next((key for name in names if (key := find_column(present, name)) in present), names[0])


def usual_columns(present: Collection[str], names: Sequence[str]) -> list[str]:
    """The columns that stand for any of `names`, in their order."""
    return list(dict.fromkeys(key for name in names if (key := find_column(present, name)) in present))


def named_columns(present: Collection[str], given: Given, flag: str) -> list[str]:
    """The columns that the option `flag` names. The caller adds the table's name to an error."""
    names = []
    for text in _as_list(given):
        names += [text] if text in present else comma_list(text)
    for name in names:
        if find_column(present, name) not in present:
            found = ", ".join(present)[:300] or "none"
            raise WdsgenError(f"it has no column {name!r}, only {found}. Name one of these with {flag}")
    return usual_columns(present, names)


def target_column(
    present: Collection[str], names: Sequence[str], holds_files: Callable[[str], bool]
) -> str | None:
    """The column of the samples' pictures or videos. A column that `holds_files` is preferred."""
    found = usual_columns(present, names)
    return next(filter(holds_files, found), next(iter(found), None))


def caption_columns(present: Collection[str], given: Given) -> list[str]:
    """The caption columns that the user names, or else the usual columns, the preferred first."""
    return (
        named_columns(present, given, "--caption-columns")
        or usual_columns(present, CAPTION_COLUMNS)
        or usual_columns(present, OTHER_CAPTION_COLUMNS)
    )


def comma_list(given: Given) -> list[str]:
    parts = ",".join(_as_list(given)).split(",")
    return [part.strip() for part in parts if part.strip()]


def number_of(value: Any) -> Any:
    """The number that a cell's text spells. Any other value as it is."""
    if isinstance(value, str) and "_" not in value:  # Python would read the name 1_2 as 12
        with suppress(ValueError):
            return int(value) if value.isdecimal() else float(value)
    return value


def _as_list(given: Given) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


def _squashed(name: str) -> str:
    return column_name(name).replace("_", "")
