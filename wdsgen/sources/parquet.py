"""Parquet files of captioned or labelled images."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from wdsgen.codecs.fields import CAPTION
from wdsgen.runtime.arguments import check_int, counted
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.base import (
    MEMBER_OVERHEAD,
    InputChunk,
    LazySample,
    ReadOptions,
    Sample,
    SetInfo,
    Source,
    is_too_large,
)
from wdsgen.sources.column_options import ColumnOptions, LabelOptions
from wdsgen.sources.label_map import LabelMap
from wdsgen.sources.listing import Listing, require_regular
from wdsgen.sources.parquet_columns import Columns, choose_columns, class_names, holds_images, is_list
from wdsgen.sources.parquet_file import open_parquet
from wdsgen.sources.paths import locate
from wdsgen.sources.roles import Role
from wdsgen.sources.splits import splits_of
from wdsgen.sources.summary import note_columns, note_splits, note_unread
from wdsgen.sources.tables import find_column
from wdsgen.sources.text import decode_text
from wdsgen.sources.vocabulary import IMAGE_SUFFIXES, PARQUET_SUFFIXES, SPLIT_COLUMN
from wdsgen.storage.location import Entry, Location

_BATCH = 8 << 20
_USUAL_IMAGE = 100_000


class Parquet(Source):
    kind = "parquet"
    looks_for = "*.parquet files with a column of images"

    @dataclass(frozen=True)
    class Options(LabelOptions, ColumnOptions):
        label_map: str | None = option(
            None, "A file of class names, one a line, in the order of their numbers."
        )
        max_files: int | None = option(None, "Take only the first so many files of each split.")

        def __post_init__(self) -> None:
            if self.max_files is not None:
                check_int("max_files", self.max_files)

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        self._labels: LabelMap | None = None
        if options.label_map is not None and options.labels:
            self._labels = LabelMap.read(Location(options.label_map, self.root.options), reading)
        self._has_several_captions = False
        self._footers: dict[str, Any] = {}

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        # img2dataset leaves a table of metadata beside each tar.
        twins = {entry: f"{entry.name.rpartition('.')[0]}.tar" for entry in _tables(listing)}
        tables = [entry for entry, twin in twins.items() if twin not in listing.by_name]
        if not tables or len(tables) >= len(listing.roles.having(Role.IMAGE)):
            return bool(tables)
        # Among many image files, a table may be only their scores or statistics.
        try:
            with open_parquet(listing.root / tables[0].name) as file:
                return holds_images(file, or_paths=not listing.roles.captions)
        except StorageError:
            raise
        except WdsgenError:
            return True  # `read` says what is wrong with it

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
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
            chunk = InputChunk(entry.name, entry.size, stamp=f"{entry.size} {entry.stamp}", split=split)
            try:
                with open_parquet(self.root / entry.name) as file:
                    metadata, schema = file.metadata, file.schema_arrow
            except StorageError:
                raise
            except WdsgenError:
                yield chunk  # `read` says why, and can be skipped
                continue
            columns = self._survey(entry.name, schema, metadata.num_rows)
            has_paths |= not str(schema.field(columns.image).type).endswith("binary")
            if not split and find_column(schema.names, SPLIT_COLUMN) in schema.names:
                self.note(
                    "The column named split is not read, so all rows are train. "
                    "Write each split to files of its own, such as val-0.parquet.",
                    is_warning=True,
                )
            yield from _cut(chunk, metadata, columns, chunk_size)
        # Rows may give only a path, and the images beside the tables are then input too.
        images = listing.ending(*IMAGE_SUFFIXES) if has_paths else []
        note_unread(self, listing, {entry.name for entry in (*tables, *images)})
        self.basis = [self._labels and self._labels.names, self._has_several_captions, images]

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        location = self.root / chunk.name
        if chunk.data is None:
            with open_parquet(location):
                raise StorageError(f"{location} changed during the conversion. Run it again.")
        groups, columns = chunk.data
        row, count = chunk.start, min(max(_BATCH * chunk.samples // chunk.size, 1), 1024)
        with open_parquet(location, self._footers.get(chunk.name)) as file:
            # A footer describes every row group, so parsing it anew for each would take quadratic time.
            self._footers = {chunk.name: file.metadata}
            for batch in file.iter_batches(count, list(groups), columns.names, use_threads=False):
                arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
                for i in range(len(batch)):
                    yield LazySample(f"{chunk.name}, row {row}", partial(self._sample, chunk, arrays, i))
                    row += 1
        if row != chunk.start + chunk.samples:
            raise WdsgenError("it is damaged: it has fewer rows than its footer counts")

    def info(self) -> SetInfo:
        return SetInfo(classes=self._labels.names if self._labels else None)

    def _survey(self, name: str, schema: pa.Schema, rows: int) -> Columns:
        """Choose a file's columns, and note what they mean for the whole set."""
        try:
            columns = choose_columns(schema, self.options)
        except WdsgenError as error:
            raise WdsgenError(f"{self.root / name}: {error}.") from None
        if self.options.label_map is None and (names := class_names(schema, columns.label)):
            if self._labels and self._labels.names != names:
                raise WdsgenError(
                    f"{self.root / name} numbers other classes than the files before it. Convert them apart."
                )
            self._labels = LabelMap(names)
        if columns.captions:
            self.optional = (CAPTION,)
            several = len(columns.captions) > 1 or is_list(schema.field(columns.captions[0]).type)
            self._has_several_captions |= several
        elif not columns.label:
            self.counts["images with no caption or label column"] += rows
            self.note(
                f"No caption was found in a table with the columns {', '.join(schema.names)[:300]}. "
                "Name its column with --caption-columns.",
                is_warning=True,
            )
        labels = [columns.label] if columns.label else []
        note_columns(
            self, "A table", {"image": [columns.image], "caption": columns.captions, "label": labels}
        )
        self.counts.update(
            {f"ignored values of {key}": rows for key in schema.names if key not in columns.names}
        )
        return columns

    def _sample(self, chunk: InputChunk, arrays: dict[str, pa.Array], row: int) -> Sample:
        columns = chunk.data[1]
        sample: Sample = {"jpg": self._image(_cell(arrays, columns.image, row), chunk.name)}
        captions = [text for name in columns.captions for text in self._texts(_cell(arrays, name, row))]
        if captions:
            sample[CAPTION] = captions[0]
        if self._has_several_captions:
            sample["json"] = {"captions": captions}
        if columns.label:
            label = _cell(arrays, columns.label, row)
            # Hugging Face marks the withheld labels of a test split so.
            if label == -1 and chunk.split == "test":
                sample["__notes__"] = ["test images without a label"]
            else:
                sample["cls"] = (self._labels or LabelMap([])).number(label)
        return sample

    def _image(self, value: Any, table: str) -> bytes:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if not value:
            raise WdsgenError("it has no image")
        if isinstance(value, bytes):
            return value
        path = value.replace("\\", "/")
        if "://" in path:
            raise WdsgenError("it has only its image's URL; download the images first, with img2dataset say")
        if path.startswith("/"):  # a remote table has no business with this machine's files
            places = [Location(path)] if self.root.is_local else []
        else:
            paths = (posixpath.join(posixpath.dirname(table), path), path)
            places = [locate(self.root, posixpath.normpath(name)) for name in paths]
        for place in places:
            if "\0" not in path and (entry := place.entry()):
                require_regular(place)
                self.reading.limits.check_size("its image", entry.size)
                return place.read()
        raise WdsgenError(f"it has only its image's path, and there is no file {value}")

    def _texts(self, value: Any) -> Iterator[str]:
        for item in value if isinstance(value, list) else [value]:
            if text := (decode_text(item, self.reading) if isinstance(item, bytes) else item or "").strip():
                yield text


def _tables(listing: Listing) -> list[Entry]:
    """The Parquet files, except the metadata of a Hugging Face image folder."""
    files = listing.ending(*PARQUET_SUFFIXES)
    return [entry for entry in files if posixpath.basename(entry.name).lower() != "metadata.parquet"]


def _cell(arrays: dict[str, pa.Array], name: str, row: int) -> Any:
    try:
        return arrays[name][row].as_py()
    except UnicodeError:
        raise WdsgenError(f"{name} is not UTF-8, which Parquet's text must be") from None


def _cut(file: InputChunk, metadata: Any, columns: Columns, chunk_size: int) -> Iterator[InputChunk]:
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
        size += _USUAL_IMAGE * _images_elsewhere(stored, columns.image, group.num_rows)
        if rows and (size >= chunk_size or number == metadata.num_row_groups - 1):
            data, is_coarse = (range(first, number + 1), columns), rows > 1 and is_too_large(size, chunk_size)
            yield file._replace(size=size, samples=rows, start=start, data=data, is_coarse=is_coarse)
            first, start, rows, size = number + 1, start + rows, 0, 0


def _images_elsewhere(stored: dict[str, Any], image: str, rows: int) -> int:
    column = stored.get(f"{image}.bytes") or stored.get(image)
    if column is None:
        return rows
    if column.statistics is None:
        return 0
    return rows if column.statistics.logical_type.type == "STRING" else column.statistics.null_count or 0
