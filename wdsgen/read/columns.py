"""The columns that `where` selects on."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from wdsgen.codecs.fields import decode_value
from wdsgen.codecs.metadata import META, ROUNDED_FROM, SCORE, columns_of, whole_number_of
from wdsgen.codecs.variants import is_variant
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError

INDEX_COLUMNS = (
    *("key", "origin", "shard", "position", "cls", "group"),
    *("width", "height", "latent_width", "latent_height", "text_length"),
)
"""A score or a number of the metadata with one of these names is reached by its prefix: s["meta:width"]."""
_ROWS_AT_ONCE = 4096


class TextColumn(np.ndarray):
    """An array of `str`, with the tests that text needs."""

    def contains(self, text: str, *, case: bool = True) -> np.ndarray:
        """Whether each value has `text` in it, as literal text. `case=False` ignores letter case."""
        if case:
            return self._test(lambda value: text in value)
        return self._test(lambda value: text.casefold() in value.casefold())

    def startswith(self, text: str) -> np.ndarray:
        return self._test(lambda value: value.startswith(text))

    def endswith(self, text: str) -> np.ndarray:
        return self._test(lambda value: value.endswith(text))

    def _test(self, test: Callable[[str], bool]) -> np.ndarray:
        return np.fromiter(map(test, self.tolist()), bool, len(self))


class Columns(Mapping[str, np.ndarray]):
    """A value for each sample, by item or attribute. Each column is read when it is asked for.

    A column that only other splits have is missing from every sample. Whole numbers that a float would round,
    such as ids, come as int64. If some are missing or do not fit, they come as Python's own numbers.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        stored = table.catalog.names
        # Later entries win.
        self._names = {name.removeprefix(META): name for name in stored if name.startswith(META)}
        self._names |= {name: name for name in stored if ":" not in name and not is_variant(name)}
        if "caption" in table.schema.fields:
            self._names["caption"] = "caption"
        self._names |= {name.removeprefix(SCORE): name for name in stored if name.startswith(SCORE)}
        self._names |= {name: name for name in stored if name in INDEX_COLUMNS}
        self._names |= {f"has_{key}": f"has_{key}" for key in table.split.added if key in table.schema.fields}
        self.is_all_listed = all(one.groups[0].layout.lists_metadata for one in table.fragments)
        """Whether the catalog has every caption and number of the metadata."""

    def __getitem__(self, name: str) -> np.ndarray:
        if (column := self.find(name)) is not None:
            return column
        table, names = self._table, set(self._names)
        for split in table.manifest.splits:
            if split == table.name:
                continue
            other = Columns(Table(table.root, table.manifest, split, table.cache))
            if (column := other.find(name)) is not None:
                return _all_missing(column, len(table))
            names.update(other)
        raise WdsgenError(f"The index of {table} has no column {name!r}. It has {', '.join(sorted(names))}.")

    def find(self, name: str) -> np.ndarray | None:
        """The column, or None if this split has no such column."""
        table, stored = self._table, self.stored_name(name)
        if stored.startswith("has_") and stored.removeprefix("has_") in table.schema.fields:
            return table.index.has(stored.removeprefix("has_"))
        column = table.index.column(stored)
        if not self.is_all_listed and (column is None or stored == "caption" or stored.startswith(META)):
            column = self._from_tars(stored)
        if stored.startswith(SCORE) and column is not None:
            in_source = table.index.column(META + name)
            if in_source is not None:  # a sample that `add` gave no score keeps the source's value
                column = np.where(np.isnan(column), in_source, column)
        if column is None:
            return None
        if stored == "frames" and "image" in table.schema.fields:  # a picture is a clip of one frame
            column = np.nan_to_num(column, nan=1)
        if column.dtype == object:
            texts: Any = column
            if stored == "caption":
                texts = [text if isinstance(text, str) else "" for text in column.tolist()]
            return np.asarray(texts, object).view(TextColumn)
        if column.dtype.kind == "f":
            return self._with_all_digits(stored.removeprefix(SCORE).removeprefix(META), column)
        # Integers are widened, so that products cannot overflow.
        return column.astype(np.int64) if column.dtype.kind in "iu" else column

    def stored_name(self, name: str) -> str:
        """The column's name in the catalog, such as "score:aesthetic" for "aesthetic"."""
        return self._names.get(name, name)

    def __getattr__(self, name: str) -> np.ndarray:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _with_all_digits(self, name: str, column: np.ndarray) -> np.ndarray:
        """Replace the whole numbers that the index has rounded by the exact numbers in the samples' JSON."""
        table = self._table
        rounded = np.flatnonzero((column >= ROUNDED_FROM) | (column <= -ROUNDED_FROM))
        if not len(rounded) or "meta" not in table.schema.fields:
            return column
        member, values = table.schema.member_names["meta"], column.tolist()
        for first in range(0, len(rounded), _ROWS_AT_ONCE):
            numbers = rounded[first : first + _ROWS_AT_ONCE]
            samples = table.reader.read_raw(table.rows_of(numbers), ["meta"], sparing=True)
            for number, sample in zip(numbers.tolist(), samples, strict=True):
                meta = decode_value(member, sample.get(member))
                values[number] = whole_number_of(meta, name, values[number])
        if not any(isinstance(value, int) for value in values):
            return column
        if all(value % 1 == 0 and -(2**63) <= value < 2**63 for value in values):
            return np.array(list(map(int, values)), np.int64)
        return np.array(values, object)

    def _from_tars(self, name: str) -> np.ndarray | None:
        """Read a column from the tars. The index lacks it in format 1, or if metadata has many names."""
        if name == "caption" and name in self._table.schema.fields:
            return np.array(list(self._values("caption")), object)
        name = META + name.removeprefix(META)
        numbers = np.array([row.get(name, np.nan) for row in self._metadata])
        return None if np.isnan(numbers).all() else numbers

    @cached_property
    def _metadata(self) -> list[dict[str, float]]:
        return list(map(columns_of, self._values("meta"))) if "meta" in self._table.schema.fields else []

    def _values(self, key: str) -> Iterator[Any]:
        name = self._table.schema.member_names[key]
        return (decode_value(name, sample.get(name)) for sample in self._table.reader.scan([key]))


def _all_missing(like: np.ndarray, count: int) -> np.ndarray:
    """A column of the same kind as `like`, for samples that have no value in it."""
    if isinstance(like, TextColumn):
        return np.full(count, "", object).view(TextColumn)
    if like.dtype == bool:
        return np.zeros(count, bool)
    return np.full(count, np.nan)


Where = Callable[[Columns], Any]


def selection(where: Where | None) -> Callable[[Table], np.ndarray] | None:
    """Turn a user's `where` into the `select` that a `Table` takes."""

    def select(table: Table) -> np.ndarray:
        mask = np.asarray(where(Columns(table))) if callable(where) else np.empty(0)
        if mask.dtype != bool or mask.shape != (len(table),):
            raise WdsgenError(
                "where must be a function that gives True or False for each sample, "
                "such as lambda s: (s.width >= 512) & (s.cls < 100)."
            )
        return mask

    return None if where is None else select
