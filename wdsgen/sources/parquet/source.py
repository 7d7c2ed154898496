"""Parquet files of captioned or labelled images, of preference pairs, or of FastVideo's latents."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from wdsgen.codecs.fields import CAPTION
from wdsgen.inputs.img2dataset import download_folders
from wdsgen.inputs.labels import LabelMap
from wdsgen.inputs.listing import Listing, is_litter
from wdsgen.inputs.media import media_word
from wdsgen.inputs.paths import Finder, plain_path
from wdsgen.inputs.roles import Role
from wdsgen.inputs.sidecars import Sidecars
from wdsgen.inputs.splits import splits_of
from wdsgen.inputs.tables.columns import find_column
from wdsgen.inputs.tables.parquet_file import open_parquet
from wdsgen.inputs.tables.spans import span_columns
from wdsgen.inputs.text import ReadOptions
from wdsgen.inputs.vocabulary import MEDIA_SUFFIXES, PARQUET_SUFFIXES, SPLIT_COLUMN
from wdsgen.jobs.samples import LazySample, unusable
from wdsgen.runtime.arguments import check_int, counted
from wdsgen.runtime.errors import StorageError, WdsgenError, errors_about
from wdsgen.runtime.options import option
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, SetInfo, Source, is_too_large
from wdsgen.sources.further.columns import note_unused
from wdsgen.sources.further.fields import (
    PAIRS_LOOKED_AT,
    FurtherField,
    FurtherImageOptions,
    check_apart,
    choose_field,
    requests_of,
)
from wdsgen.sources.options import ColumnOptions, LabelOptions
from wdsgen.sources.parquet.columns import (
    Columns,
    choose_columns,
    class_names,
    first_rows,
    holds_images,
    is_list,
    is_video_cell,
    paths_in,
    unused_pictures,
    video_column,
)
from wdsgen.sources.parquet.pairs import PairColumns
from wdsgen.sources.parquet.rows import Cell, RowReader, rows_in
from wdsgen.sources.summary import note_columns, note_outside, note_spans, note_splits, note_unread
from wdsgen.storage.large import AnyBytes
from wdsgen.storage.location import Entry, Location

_PATHS_LOOKED_AT = 16
_BATCH = 8 << 20
_USUAL_IMAGE = 100_000


@stable_form("_RowGroups", "groups rows columns")
class _RowGroups(NamedTuple):
    """A chunk's data."""

    groups: range
    rows: int
    columns: Columns


_Chunk = InputChunk[_RowGroups | None]
"""A chunk of this source. Its data is None for a file that could not be opened."""


class Parquet(Source[_RowGroups | None]):
    kind = "parquet"
    looks_for = "*.parquet files with images, Pick-a-Pic's pairs or FastVideo's latents"

    @dataclass(frozen=True)
    class Options(FurtherImageOptions, LabelOptions, ColumnOptions):
        label_map: str | None = option(
            None, "A file of class names, one a line, in the order of their numbers."
        )
        max_files: int | None = option(None, "Take only the first so many files of each split.")

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.max_files is not None:
                check_int("max_files", self.max_files)

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        self._labels: LabelMap | None = None
        if options.label_map is not None and options.labels:
            self._labels = LabelMap.read(Location(options.label_map, self.root.options), reading)
        self._finder = Finder(listing, uses_listing=False)
        self._sidecars = Sidecars(self.root)
        self._has_several_captions = False
        self._fields: list[FurtherField] = []
        self._footers: dict[str, Any] = {}

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        # img2dataset leaves a table of metadata beside each tar or folder.
        if download_folders(listing):
            return False
        twins = {entry: f"{entry.name.rpartition('.')[0]}.tar" for entry in _tables(listing)}
        tables = [entry for entry, twin in twins.items() if twin not in listing.by_name]
        if not tables or len(tables) >= len(listing.roles.having(Role.IMAGE, Role.VIDEO)):
            return bool(tables)
        # Among many image files, a table may be only their scores or statistics.
        try:
            with open_parquet(listing.root / tables[0].name) as file:
                return holds_images(file, or_paths=not listing.roles.captions)
        except StorageError:
            raise
        except WdsgenError:
            return True  # `read` says what is wrong with it

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[_Chunk]:
        tables = _tables(listing) or listing.ending(*PARQUET_SUFFIXES)
        splits = splits_of(entry.name for entry in tables)
        taken = dict.fromkeys(splits.values(), 0)
        self.note(f"The samples are the rows of {counted(len(tables), 'Parquet file')}.")
        note_splits(self, splits)
        has_paths = False
        for entry in tables:
            split = splits[entry.name]
            if taken[split] == self.options.max_files:
                self.counts["files past --max-files left out"] += 1
                continue
            taken[split] += 1
            chunk: _Chunk = InputChunk(
                entry.name, entry.size, stamp=f"{entry.size} {entry.stamp}", split=split
            )
            try:
                with open_parquet(self.root / entry.name) as file:
                    metadata, schema = file.metadata, file.schema_arrow
                    video = video_column(file)
            except StorageError:
                raise
            except WdsgenError:
                yield chunk  # `read` says why, and can be skipped
                continue
            columns = self._survey(entry.name, schema, metadata.num_rows, video)
            has_paths |= any(not str(schema.field(one).type).endswith("binary") for one in columns.pictures)
            if has_paths and not listing.is_folder:
                self._look_for_other_folders(entry.name, columns)
            if columns.further and not self._fields and metadata.num_rows:
                self._fields = self._choose_fields(chunk, schema, columns)
            if not split and find_column(schema.names, SPLIT_COLUMN) in schema.names:
                self.note(
                    "The column named split is not read, so all rows are train. "
                    "Write each split to files of its own, such as val-0.parquet.",
                    is_warning=True,
                )
            cut = _cut(chunk, metadata, columns, chunk_size)
            yield from self._with_pairs_counted(entry.name, cut, columns.pair) if columns.pair else cut
        # Rows may give only a path, and the images beside the tables are then input too.
        images = listing.ending(*MEDIA_SUFFIXES) if has_paths else []
        if images and self.optional:
            images += [text for texts in listing.roles.captions.values() for text in texts]
        note_outside(self, self._finder)
        note_unread(self, listing, {entry.name for entry in (*tables, *images)})
        self.basis = [self._labels and self._labels.names, self._has_several_captions, self._fields, images]

    def read(self, chunk: _Chunk) -> Iterator[LazySample]:
        location = self.root / chunk.name
        if chunk.data is None:
            with open_parquet(location):
                raise StorageError(f"{location} changed during the conversion. Run it again.")
        groups, rows, columns = chunk.data
        reader, row = self._reader(chunk, columns), chunk.start
        count = min(max(_BATCH * chunk.samples // chunk.size, 1), 1024)
        try:
            with open_parquet(location, self._footers.get(chunk.name)) as file:
                # A footer describes every row group, so parsing it anew for each would take quadratic time.
                self._footers = {chunk.name: file.metadata}
                for batch in file.iter_batches(count, list(groups), columns.names, use_threads=False):
                    for cell in rows_in(batch):
                        yield from reader.samples(row, cell)
                        row += 1
            if row != chunk.start + rows:
                raise WdsgenError("it is damaged: it has fewer rows than its footer counts")
        except StorageError:
            raise
        except WdsgenError as error:  # only here is the row known, as one may have two samples
            yield LazySample(chunk.name + (f", from row {row}" if row else ""), unusable(error))

    def info(self) -> SetInfo:
        return SetInfo(classes=self._labels.names if self._labels else None)

    def _survey(self, name: str, schema: pa.Schema, rows: int, video: str | None) -> Columns:
        """Choose a file's columns, and note what they mean for the whole set."""
        with errors_about(self.root / name):
            columns = choose_columns(schema, self.options, video)
        if self.options.label_map is None and (names := class_names(schema, columns.label)):
            if self._labels and self._labels.names != names:
                raise WdsgenError(
                    f"{self.root / name} numbers other classes than the files before it. Convert them apart."
                )
            self._labels = LabelMap(names)
        paths = self._first_paths(name, columns)
        what = media_word(paths) if paths else columns.target_word
        if self.options.spans and (span := span_columns(schema.names)) and self._has_videos(name, columns):
            columns = columns._replace(span=span)
            note_spans(self, span)
        if columns.captions:
            self.optional = (CAPTION,)
            several = len(columns.captions) > 1 or is_list(schema.field(columns.captions[0]).type)
            self._has_several_captions |= several
        elif any(self._has_caption_file(name, path) for path in paths):
            self.optional = (CAPTION,)
        elif not columns.label and not columns.tensors:
            self.counts[f"{what}s with no caption or label column"] += rows
            self.note(
                f"No caption was found in a table with the columns {', '.join(schema.names)[:300]}. "
                "Name its column with --caption-columns.",
                is_warning=True,
            )
        self._note_columns(schema, columns, what)
        self._note_first_frames(name, columns)
        self.counts.update(
            {f"ignored values of {key}": rows for key in schema.names if key not in columns.names}
        )
        return columns

    def _first_paths(self, name: str, columns: Columns) -> list[str]:
        """The first paths of images or videos in the table's target column."""
        if not columns.image:
            return []
        with suppress(WdsgenError), open_parquet(self.root / name) as file:  # `read` says what is wrong
            if "binary" not in str(file.schema_arrow.field(columns.image).type):
                return list(islice(paths_in(file, Columns(columns.image, ())), _PATHS_LOOKED_AT))
        return []

    def _has_videos(self, name: str, columns: Columns) -> bool:
        with suppress(WdsgenError), open_parquet(self.root / name) as file:  # `read` says what is wrong
            rows = first_rows(file, [columns.image], _PATHS_LOOKED_AT) if columns.image else []
            return any(is_video_cell(row[columns.image or ""]) for row in rows)
        return False

    def _note_first_frames(self, name: str, columns: Columns) -> None:
        """Warn if the first rows have a picture beside their video, since only the video is stored."""
        if not (columns.image and columns.still):
            return
        with suppress(WdsgenError), open_parquet(self.root / name) as file:  # `read` says what is wrong
            if any(all(row.values()) for row in first_rows(file, [columns.image, columns.still], 4)):
                note_unused(self, [columns.still])

    def _has_caption_file(self, table: str, path: str) -> bool:
        with suppress(WdsgenError):  # `read` says what is wrong
            file = self._finder.file(path, posixpath.dirname(table), also_from_root=True)
            return bool(file and self._sidecars.of(file.name))
        return False

    def _note_columns(self, schema: pa.Schema, columns: Columns, what: str) -> None:
        uses = {
            what: [columns.image] if columns.image else [],
            "preference pair": columns.pair.pictures if columns.pair else [],
            "caption": columns.captions,
            "label": [columns.label] if columns.label else [],
        }
        if any(uses.values()):
            note_columns(self, "A table", uses)
        if columns.pair:
            self.note("A pair is a group of two samples, the winner first, for group_by_prompt.")
        if columns.tensors:
            self.note(f"The tensors are stored as they are, with no scale or shift: {columns.tensors}.")
        else:
            note_unused(self, unused_pictures(schema, columns))

    def _choose_fields(self, chunk: _Chunk, schema: pa.Schema, columns: Columns) -> list[FurtherField]:
        """The fields of the further images, chosen from the first rows of the first file."""
        reader, rows = self._reader(chunk, columns), list[Cell]()
        with suppress(WdsgenError), open_parquet(self.root / chunk.name) as file:  # `read` says what is wrong
            for batch in islice(file.iter_batches(PAIRS_LOOKED_AT, columns=columns.pictures), 1):
                rows += rows_in(batch)

        def pairs(request: int) -> Iterator[tuple[bytes, AnyBytes]]:
            for cell in rows:
                with suppress(WdsgenError):
                    yield reader.picture(cell(columns.pictures[0])), reader.further_pictures(cell, request)[0]

        fields = []
        for number, (request, places) in enumerate(zip(reader.requests, columns.further, strict=True)):
            kinds = [schema.field(name).type for place in places for _, name in place]
            fields.append(choose_field(self, request, len(kinds) > 1 or is_list(kinds[0]), pairs(number)))
        check_apart(fields)
        return fields

    def _look_for_other_folders(self, name: str, columns: Columns) -> None:
        """Find one file in each folder that a table's paths lead out to, so that the summary can name it."""
        examples: dict[str, str] = {}
        with suppress(WdsgenError), open_parquet(self.root / name) as file:  # `read` says what is wrong
            for path in paths_in(file, columns):
                if path.startswith("/") or ".." in path or is_litter(plain_path(path)):
                    examples.setdefault(posixpath.dirname(plain_path(path)), path)
        for path in examples.values():
            self._finder.file(path, posixpath.dirname(name), also_from_root=True)

    def _with_pairs_counted(self, name: str, chunks: Iterable[_Chunk], pair: PairColumns) -> Iterator[_Chunk]:
        """One file's chunks, each with two samples for every row that is not left out."""
        reasons: dict[int, str] = {}
        with suppress(WdsgenError), open_parquet(self.root / name) as file:  # `read` says what is wrong
            batches = file.iter_batches(columns=pair.verdict_names)
            for number, cell in enumerate(cell for batch in batches for cell in rows_in(batch)):
                with suppress(WdsgenError):
                    if isinstance(outcome := pair.outcome(cell), str):
                        reasons[number] = outcome
        self.counts.update(reasons.values())
        for chunk in chunks:
            rows = chunk.samples
            if kept := sum(number not in reasons for number in range(chunk.start, chunk.start + rows)):
                yield chunk._replace(samples=2 * kept, size=chunk.size * kept // rows)

    def _reader(self, chunk: _Chunk, columns: Columns) -> RowReader:
        whole_set = (requests_of(self.options), self._fields, self._labels, self._has_several_captions)
        sidecars = self._sidecars if self.optional else None
        return RowReader(self.root, self._finder, self.reading, chunk, columns, *whole_set, sidecars)


def _tables(listing: Listing) -> list[Entry]:
    """The Parquet files, except the metadata of a Hugging Face image folder."""
    files = listing.ending(*PARQUET_SUFFIXES)
    return [entry for entry in files if posixpath.basename(entry.name).lower() != "metadata.parquet"]


def _cut(file: _Chunk, metadata: Any, columns: Columns, chunk_size: int) -> Iterator[_Chunk]:
    """Cut a file into runs of row groups. A large group is coarse, as it cannot be entered in its middle."""
    paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
    used = [i for i, path in enumerate(paths) if path in columns.names or path.split(".")[0] in columns.names]
    overhead = MEMBER_OVERHEAD * min(len(columns.names), 3)
    first = start = rows = size = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        stored = {paths[i]: group.column(i) for i in used}
        rows += group.num_rows
        size += sum(column.total_uncompressed_size for column in stored.values()) + overhead * group.num_rows
        size += _USUAL_IMAGE * sum(_images_elsewhere(stored, one, group.num_rows) for one in columns.pictures)
        if rows and (size >= chunk_size or number == metadata.num_row_groups - 1):
            data = _RowGroups(range(first, number + 1), rows, columns)
            is_coarse = rows > 1 and is_too_large(size, chunk_size) and not columns.span
            yield file._replace(size=size, samples=rows, start=start, data=data, is_coarse=is_coarse)
            first, start, rows, size = number + 1, start + rows, 0, 0


def _images_elsewhere(stored: dict[str, Any], image: str, rows: int) -> int:
    column = stored.get(f"{image}.bytes") or stored.get(image)
    if column is None:  # only paths, or a list
        lists_bytes = any(path.startswith(f"{image}.") and not path.endswith(".path") for path in stored)
        return 0 if lists_bytes else rows
    if column.statistics is None:
        return 0
    return rows if column.statistics.logical_type.type == "STRING" else column.statistics.null_count or 0
