"""`ls`: a set's samples, from its index."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from wdsgen.codecs.metadata import SCORE
from wdsgen.editing.opened import OpenedSet
from wdsgen.inputs.tables.columns import Given, comma_list
from wdsgen.read.columns import Columns, Where
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_int
from wdsgen.sources.base import PREFERRED
from wdsgen.storage.location import Options, Url

_USUAL_COLUMNS = ("width", "height", "frames", "fps", "duration", "motion", "cls", PREFERRED)
_ROWS_AT_ONCE = 4096


def ls(
    url: Url,
    *,
    where: Where | str | None = None,
    split: str | None = None,
    columns: Given = None,
    limit: int | None = None,
    version: int | None = None,
    storage_options: Options = None,
) -> list[dict[str, Any]]:
    """List a set's samples from its index: split by split, in the order of the source.

    Args:
        where: Selects samples, as in 'aesthetic < 4 and "cat" in caption'.
        split: Only this split. By default, all.
        columns: What to give beside "key" and "split". By default: origin, size, class, scores and caption.
        limit: List at most this many samples.
        version: By default, the newest.

    Returns:
        A dict for each sample, with None for a value that the sample lacks.
    """
    _, rows = list_samples(OpenedSet(url, storage_options, version), split, where, columns, limit)
    return list(rows)


def list_samples(
    opened: OpenedSet, split: str | None, where: Where | str | None, columns: Given, limit: int | None
) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """The names of the columns, and the rows of `ls` one at a time, so that a command can stream them."""
    if limit is not None:
        limit = check_int("limit", limit)
    tables = list(opened.tables(split, where).values())
    chosen = comma_list(columns)
    names = list(dict.fromkeys(["key", "split", *(chosen or _usual_columns(tables))]))
    splits = [_rows(table, names) for table in tables]
    return names, islice(chain.from_iterable(splits), limit)


def _usual_columns(tables: Sequence[Table]) -> list[str]:
    stored = dict.fromkeys(name for table in tables for name in table.catalog.names)
    scores = [name.removeprefix(SCORE) for name in stored if name.startswith(SCORE)]
    names = ["origin", *(name for name in _USUAL_COLUMNS if name in stored), *scores]
    if any("caption" in table.schema.fields for table in tables):
        names.append("caption")
    return names


def _rows(table: Table, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A split's samples in the order of the source.

    The columns are read before this returns, so that a wrong name fails before anything is printed.
    """
    index = Columns(table)
    columns = {name: index[name] for name in names if name != "split"}
    if "caption" not in index:  # only another split has captions
        columns.pop("caption", None)
    order = np.argsort(index["position"], kind="stable")
    empty = dict.fromkeys(names) | {"split": table.name}

    def part(numbers: np.ndarray) -> Iterator[dict[str, Any]]:
        for values in zip(*(column[numbers].tolist() for column in columns.values()), strict=True):
            yield empty | dict(zip(columns, map(_or_none, values), strict=True))

    return chain.from_iterable(
        part(order[first : first + _ROWS_AT_ONCE]) for first in range(0, len(order), _ROWS_AT_ONCE)
    )


def _or_none(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
