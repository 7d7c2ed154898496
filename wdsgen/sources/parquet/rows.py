"""Making samples of the rows of a Parquet file."""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from wdsgen.codecs.fields import CAPTION
from wdsgen.codecs.video.films import Film, Films
from wdsgen.inputs.labels import LabelMap
from wdsgen.inputs.media import is_video_name, media_word, member_for
from wdsgen.inputs.paths import Finder, locate
from wdsgen.inputs.sidecars import Sidecars, best_caption
from wdsgen.inputs.tables.spans import bounds_of
from wdsgen.inputs.text import ReadOptions, decode_text
from wdsgen.jobs.samples import LazySample, unusable
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import AnyChunk
from wdsgen.sources.further.columns import cells_at
from wdsgen.sources.further.fields import FurtherField, Request, joined
from wdsgen.sources.parquet.columns import Columns
from wdsgen.sources.parquet.pairs import PairColumns, half_of_pair
from wdsgen.sources.pictures.tables import names_a_video
from wdsgen.sources.spans import listed_span, video_bytes
from wdsgen.storage.large import AnyBytes
from wdsgen.storage.location import Entry, Location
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


def _content(cell: Any) -> Any:
    """The bytes or the path in a cell, which may be a Hugging Face struct of both."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


@dataclass
class RowReader:
    """Reads the rows of one chunk, with what the source has found out about the whole set."""

    root: Location
    finder: Finder
    reading: ReadOptions
    chunk: AnyChunk
    columns: Columns
    requests: Sequence[Request]
    fields: Sequence[FurtherField]
    """The field that each request became."""
    labels: LabelMap | None
    has_several_captions: bool
    sidecars: Sidecars | None
    """Finds the caption file of a row that has no caption. None if the set has no captions."""
    _films: Films = field(default_factory=partial(Films, 8))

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

    def further_pictures(self, cell: Cell, request: int) -> list[AnyBytes]:
        wanted, places = self.requests[request], self.columns.further[request]
        values = joined(wanted, [cells_at(place, cell) for place in places])
        # A chunk that is divided holds its samples' bytes, and no files.
        return [
            self._video(one)
            if names_a_video(one) and not self.chunk.is_coarse
            else self.picture(one, wanted.name)
            for one in values
        ]

    def picture(self, value: Any, what: str = "") -> bytes:
        """The file that a cell holds or names."""
        value = _content(value)
        if not value:
            raise WdsgenError(f"it has no {what or self.columns.target_word}")
        if isinstance(value, bytes):
            return value
        what = what or media_word([value])
        file = self._file(value, what)
        self.reading.limits.check_size(f"its {what}", file.size)
        return locate(self.root, file.name).read()

    def _file(self, value: str, what: str) -> Entry:
        if "://" in value:
            tool = "video2dataset" if what == "video" else "img2dataset"
            raise WdsgenError(
                f"it has only its {what}'s URL; download the files first, with {tool} for example"
            )
        if not (file := self.finder.file(value, posixpath.dirname(self.chunk.name), also_from_root=True)):
            raise WdsgenError(f"it has only its {what}'s path, and there is no file {value}")
        return file

    def _video(self, path: str) -> AnyBytes:
        """The video at a row's path. Rows that are spans of it share one `Film`."""
        file = self._file(path, "video")

        def read() -> AnyBytes:
            return video_bytes(locate(self.root, file.name), file.size, self.reading.limits)

        def film() -> Film:
            return Film(data := read(), member_for(data))

        return self._films.get(file, film) if self.columns.span else read()

    def _sample(self, cell: Cell) -> Sample:
        columns = self.columns
        if columns.tensors:
            return self._described(columns.tensors.sample(cell), cell)
        value = _content(cell(columns.image or ""))
        if not value and columns.still:
            value = _content(cell(columns.still))
        path = value if isinstance(value, str) else ""
        # A chunk that is divided holds its samples' bytes, and no files.
        is_video = is_video_name(path.strip()) and not self.chunk.is_coarse
        data = self._video(path) if is_video else self.picture(value)
        sample = self._described(Sample({member_for(data): data}), cell, path)
        bounds = bounds_of({name: cell(name) for name in columns.span.names}) if columns.span else None
        return listed_span(sample, bounds, self._films, self.reading.limits)

    def _caption_beside(self, path: str) -> list[str]:
        """The text of the caption file of the image or video at this path, if it has any."""
        file = self.finder.file(path, posixpath.dirname(self.chunk.name), also_from_root=True)
        if not file or not self.sidecars:
            return []
        if not (caption := best_caption(self.root, self.sidecars.of(file.name), self.reading)):
            return []
        if caption.size > self.reading.limits.max_line_size:
            raise WdsgenError(self.reading.limits.too_long(f"its caption {caption.name}"))
        return list(self._texts(locate(self.root, caption.name).read()))

    def _half(self, pair: PairColumns, cell: Cell, group: str, winner: int, is_winner: bool) -> Sample:
        pictures = [
            self.picture(cell(pair.pictures[one]), pair.pictures[one]) for one in (winner, 1 - winner)
        ]
        return half_of_pair(self._described(Sample({}), cell), pictures, group, is_winner)

    def _described(self, sample: Sample, cell: Cell, path: str = "") -> Sample:
        """Add the row's captions, label and further images. `path` is its file's, if it has no bytes."""
        columns, fields = self.columns, sample.fields
        captions = [text for name in columns.captions for text in self._texts(cell(name))]
        if not captions and path:
            captions = self._caption_beside(path)
        if captions:
            fields[CAPTION] = captions[0]
        if self.has_several_captions:
            fields["json"] = fields.get("json", {}) | {"captions": captions}
        if columns.label:
            label = cell(columns.label)
            # Hugging Face marks the withheld labels of a test split so.
            if label == -1 and self.chunk.split == "test":
                sample.notes.append(f"test {'images' if 'jpg' in fields else 'videos'} without a label")
            else:
                fields["cls"] = (self.labels or LabelMap([])).number(label)
        for number, further in enumerate(self.fields):
            fields |= further.members(self.further_pictures(cell, number))
        return sample

    def _texts(self, value: Any) -> Iterator[str]:
        for item in value if isinstance(value, list) else [value]:
            if text := (decode_text(item, self.reading) if isinstance(item, bytes) else item or "").strip():
                yield text
