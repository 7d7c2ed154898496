"""Making samples of the rows of a Parquet file."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from wdsgen.codecs.fields import CAPTION
from wdsgen.inputs.labels import LabelMap
from wdsgen.inputs.media import member_for
from wdsgen.inputs.paths import Finder, locate
from wdsgen.inputs.text import ReadOptions, decode_text
from wdsgen.jobs.samples import LazySample, unusable
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import AnyChunk
from wdsgen.sources.further.columns import cells_at
from wdsgen.sources.further.fields import FurtherField, Request, joined
from wdsgen.sources.parquet.columns import Columns
from wdsgen.sources.parquet.pairs import PairColumns, half_of_pair
from wdsgen.storage.location import Location
from wdsgen.write.sample import Sample

Cell = Callable[[str], Any]
"""Gives one row's value in a column."""


def rows_in(batch: pa.RecordBatch) -> Iterator[Cell]:
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    return (partial(_cell, arrays, row) for row in range(len(batch)))


def _cell(arrays: dict[str, pa.Array], row: int, name: str) -> Any:
    try:
        return arrays[name][row].as_py()
    except UnicodeError:
        raise WdsgenError(f"{name} is not UTF-8, which Parquet's text must be") from None


@dataclass
class RowReader:
    """For the rows of one chunk, with what the source has found out about the whole set."""

    root: Location
    finder: Finder
    reading: ReadOptions
    chunk: AnyChunk
    columns: Columns
    requests: Sequence[Request]
    fields: Sequence[FurtherField]
    """One for each request."""
    labels: LabelMap | None
    has_several_captions: bool

    def samples(self, number: int, cell: Cell) -> list[LazySample]:
        """A row has one sample. In a table of preferences it has two, the winner first, or none."""
        origin, pair = f"{self.chunk.name}, row {number}", self.columns.pair
        if not pair:
            return [LazySample(origin, partial(self._sample, cell))]
        try:
            winner = pair.outcome(cell)
        except WdsgenError as error:
            return [LazySample(f"{origin}, {name}", unusable(error)) for name in pair.pictures]
        if isinstance(winner, str):
            return []
        load = partial(self._half, pair, cell, origin, winner)
        return [
            LazySample(f"{origin}, {pair.pictures[one]}", partial(load, one == winner))
            for one in (winner, 1 - winner)
        ]

    def further_pictures(self, cell: Cell, request: int) -> list[bytes]:
        wanted, places = self.requests[request], self.columns.further[request]
        values = joined(wanted, [cells_at(place, cell) for place in places])
        return [self.picture(value, wanted.name) for value in values]

    def picture(self, value: Any, what: str = "image") -> bytes:
        """The file that a cell holds or names."""
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if not value:
            raise WdsgenError(f"it has no {what}")
        if isinstance(value, bytes):
            return value
        if "://" in value:
            raise WdsgenError(
                f"it has only its {what}'s URL; download the images first, with img2dataset say"
            )
        if not (file := self.finder.file(value, posixpath.dirname(self.chunk.name), also_from_root=True)):
            raise WdsgenError(f"it has only its {what}'s path, and there is no file {value}")
        self.reading.limits.check_size(f"its {what}", file.size)
        return locate(self.root, file.name).read()

    def _sample(self, cell: Cell) -> Sample:
        columns = self.columns
        if columns.tensors:
            return self._described(columns.tensors.sample(cell), cell)
        data = self.picture(cell(columns.image or ""))
        return self._described(Sample({member_for(data): data}), cell)

    def _half(self, pair: PairColumns, cell: Cell, group: str, winner: int, is_winner: bool) -> Sample:
        pictures = [
            self.picture(cell(pair.pictures[one]), pair.pictures[one]) for one in (winner, 1 - winner)
        ]
        return half_of_pair(self._described(Sample({}), cell), pictures, group, is_winner)

    def _described(self, sample: Sample, cell: Cell) -> Sample:
        """With the row's captions, its label and its further images."""
        columns, fields = self.columns, sample.fields
        captions = [text for name in columns.captions for text in self._texts(cell(name))]
        if captions:
            fields[CAPTION] = captions[0]
        if self.has_several_captions:
            fields["json"] = fields.get("json", {}) | {"captions": captions}
        if columns.label:
            label = cell(columns.label)
            # Hugging Face marks the withheld labels of a test split so.
            if label == -1 and self.chunk.split == "test":
                sample.notes.append("test images without a label")
            else:
                fields["cls"] = (self.labels or LabelMap([])).number(label)
        for number, field in enumerate(self.fields):
            fields |= field.members(self.further_pictures(cell, number))
        return sample

    def _texts(self, value: Any) -> Iterator[str]:
        for item in value if isinstance(value, list) else [value]:
            if text := (decode_text(item, self.reading) if isinstance(item, bytes) else item or "").strip():
                yield text
