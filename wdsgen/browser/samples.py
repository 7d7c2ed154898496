"""One split at one version, with the columns that the page searches, sorts and counts."""

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.codecs.fields import TENSOR, decode_value
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.optional import targets
from wdsgen.codecs.video.codec import video_of
from wdsgen.codecs.video.controls import holds_video, pages_key
from wdsgen.codecs.video.facts import Video
from wdsgen.read.columns import Columns
from wdsgen.read.pending import pending_samples
from wdsgen.read.table import Table
from wdsgen.runtime.errors import MissingError, WdsgenError

T = TypeVar("T")

TEXTS = ("caption", "key", "origin")
"""The columns that hold text."""
CAPTION_LENGTH = "len(caption)"
_TEXTS_AT_ONCE = 1 << 14
_KEPT_TEXT_BYTES = 48 << 20


def release_freed_memory() -> None:
    """Each thread's allocator would hold on to what a pass over a column has freed: 100 MB and more."""
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()


class Keep(Protocol):
    def __call__(self, what: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, which may have been kept from an earlier call."""


class Samples:
    """The page names a sample by its number here. An array has a value for each sample.

    A large column of text is not kept. It is read a part at a time, so long captions take no more memory.
    """

    def __init__(self, table: Table, keep: Keep) -> None:
        self.table, self.keep = table, keep
        self.version, self.split = table.manifest.version, table.name

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.table)

    @property
    def has_captions(self) -> bool:
        return "caption" in self.table.schema.fields

    @cached_property
    def scores(self) -> list[str]:
        return sorted(name.removeprefix(SCORE) for name in self.table.catalog.names if name.startswith(SCORE))

    @cached_property
    def picture_keys(self) -> list[str]:
        """The batch keys of which a sample has one as its picture or video."""
        return sorted(targets(self.table.schema.fields))

    @cached_property
    def latents_key(self) -> str | None:
        """The tensor to draw: the latents, or else the first that has planes, such as noise."""
        fields = self.table.schema.fields
        planes = (
            key for key, one in fields.items() if one.codec is TENSOR and len(one.shape or ()) in (3, 4)
        )
        return "latents" if "latents" in fields else next(planes, None)

    def numbers(self, name: str) -> np.ndarray | None:
        """A numeric column, with NaN where a sample has no value. None if there is no such column."""
        return self.keep(("column", name), lambda: self._numbers(name))

    def value(self, name: str, number: int) -> float | None:
        """One sample's value in a numeric column."""
        column = self.numbers(name)
        return None if column is None or np.isnan(column[number]) else column[number].item()

    def _numbers(self, name: str) -> np.ndarray | None:
        if name == CAPTION_LENGTH:
            return self.of_texts("caption", pc.utf8_length) if self.has_captions else None
        is_stored = name in self.table.catalog.names or name in self.columns
        column = self.columns.find(name) if is_stored and name not in TEXTS else None
        if column is None or column.dtype.kind == "f":
            return column
        if column.dtype == object:
            return column.astype(np.float64)
        return column.astype(np.int32) if np.abs(column).max(initial=0) < 2**31 else column

    def texts(self, name: str, is_wanted: np.ndarray | None = None) -> Iterator[pa.Array]:
        """A text column in parts, for all samples or for those that are wanted."""
        table = self.table
        is_read = np.ones(len(self), bool) if is_wanted is None else is_wanted
        if not table.has_every_row:
            is_read, of_samples = np.zeros(table.split.rows, bool), is_read
            is_read[table.selected_rows()] = of_samples
        start = 0
        for part in self._stored_texts(name):
            own, start = is_read[start : start + len(part)], start + len(part)
            if own.any():
                texts = (part if own.all() else part.filter(pa.array(own))).cast(pa.string()).fill_null("")
                yield from (
                    texts.slice(first, _TEXTS_AT_ONCE) for first in range(0, len(texts), _TEXTS_AT_ONCE)
                )

    def of_texts(
        self, name: str, function: Callable[[pa.Array], Any], is_wanted: np.ndarray | None = None
    ) -> np.ndarray:
        """What an Arrow function gives for those texts."""
        parts = [np.asarray(function(part)) for part in self.texts(name, is_wanted)]
        return np.concatenate(parts) if parts else np.zeros(0, bool)

    def _stored_texts(self, name: str) -> Iterator[pa.Array]:
        if name == "caption" and not (self.columns.is_all_listed and name in self.table.catalog.names):
            yield self._captions_from_tars
            return
        kept = self.keep(("texts", name), lambda: self._if_small(name))
        if kept is not None:
            yield from kept.chunks
            return
        yield from self.table.catalog.parts(name)
        release_freed_memory()

    def _if_small(self, name: str) -> pa.ChunkedArray | None:
        parts, size, rows = [], 0, 0
        for part in self.table.catalog.parts(name):
            parts.append(part.cast(pa.string()))
            size, rows = size + part.nbytes, rows + len(part)
            if size * self.table.split.rows > _KEPT_TEXT_BYTES * rows:
                return None
        return pa.chunked_array(parts, pa.string())

    @cached_property
    def _captions_from_tars(self) -> pa.Array:
        captions = np.full(self.table.split.rows, "", object)
        if self.has_captions:
            captions[self.table.selected_rows()] = self.columns["caption"]
        return pa.array(captions, pa.string())

    def pending(self) -> dict[str, np.ndarray]:
        """By the key of each producer that has work to do, whether it has for each sample."""
        table = self.table
        found = {
            key: self.keep(("pending", key), lambda key=key: pending_samples(table, key))  # type: ignore[misc]
            for key in table.marks.producers
        }
        return {key: is_pending for key, is_pending in found.items() if is_pending is not None}

    def is_pending(self) -> np.ndarray:
        """Whether any producer has work to do for each sample."""
        return np.logical_or.reduce([np.zeros(len(self), bool), *self.pending().values()])

    def repeats(self) -> np.ndarray:
        repeats = self.numbers("repeats")
        return np.ones(len(self)) if repeats is None else np.nan_to_num(repeats, nan=1)

    def with_groups(self, is_chosen: np.ndarray) -> np.ndarray:
        """Whether each sample is chosen, or shares its prompt with one that is, as a pair does."""
        groups = self.numbers("group")
        return is_chosen if groups is None else is_chosen | np.isin(groups, groups[is_chosen])

    def rows_of(self, numbers: Collection[int] | np.ndarray) -> np.ndarray:
        numbers = np.asarray(numbers, np.int64)
        if len(numbers) and not 0 <= numbers.min() <= numbers.max() < len(self):
            raise MissingError(
                f"Version {self.version} has {len(self):,} samples in {self.split}. Reload the page."
            )
        return self.table.rows_of(numbers)

    def keys_of(self, numbers: Collection[int] | np.ndarray) -> list[str]:
        return [key.decode() for key in self.table.reader.locate(self.rows_of(numbers), ()).keys.tolist()]

    def find(self, key: str, likely: int | None = None) -> int:
        """The number of the sample with this key. `likely` is its number in another version."""
        if likely is not None and 0 <= likely < len(self) and self.keys_of([likely]) == [key]:
            return likely
        found = np.flatnonzero(self.of_texts("key", lambda keys: pc.equal(keys, key)))
        if not len(found):
            raise MissingError(
                f"Version {self.version} has no sample {key!r:.200} in {self.split}. "
                "It may have been removed, or moved to another split."
            )
        if len(found) > 1:
            raise WdsgenError(
                f"Several samples have the key {key!r:.200}. Reload the page, and choose one again."
            )
        return int(found[0])

    def read(self, numbers: Collection[int] | np.ndarray, keys: Collection[str]) -> list[dict[str, Any]]:
        """The samples' members, by batch key. A video comes with its pages, and is read as it is used."""
        names, pages = self.table.schema.member_names, map(pages_key, filter(holds_video, keys))
        keys = [key for key in dict.fromkeys([*keys, *pages]) if key in names]
        samples = self.table.reader.read_raw(self.rows_of(numbers), keys, sparing=True, by_page=True)
        return [{key: one[names[key]] for key in keys if names[key] in one} for one in samples]

    def decoded(self, members: dict[str, Any], key: str) -> Any:
        """The value of one of the members that `read` gave, or None if the sample lacks it."""
        return decode_value(self.table.schema.member_names[key], members[key]) if key in members else None


def video_in(members: dict[str, Any], key: str) -> Video:
    """One of the videos that `Samples.read` gave."""
    return video_of(members[key], members.get(pages_key(key)))
