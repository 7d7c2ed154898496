"""Parquet files of captioned or labelled images."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.codecs.fields import CAPTION
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import StorageError, WdsgenError, cause_of
from wdsgen.runtime.options import option
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, LazySample, ReadOptions, Sample, SetInfo, Source
from wdsgen.sources.label_map import LabelMap
from wdsgen.sources.listing import Listing
from wdsgen.sources.parquet_columns import Columns, choose_columns, class_names, is_list
from wdsgen.sources.paths import IMAGE_SUFFIXES, locate
from wdsgen.sources.splits import splits_of
from wdsgen.sources.text import decode_text
from wdsgen.storage.blob import open_file
from wdsgen.storage.location import Entry, Location

_SUFFIXES = (".parquet", ".pq", ".parq")
_BATCH = 8 << 20
_USUAL_IMAGE = 100_000


class Parquet(Source):
    kind = "parquet"
    looks_for = "*.parquet files with a column of images"

    @dataclass(frozen=True)
    class Options:
        image_column: str = option("image", "The column of encoded images, or of {bytes, path} structs.")
        caption_columns: Sequence[str] = option(
            (), "Columns of text or of lists of text, the preferred first. Default: caption, prompt, text."
        )
        labels: bool = option(True, "Take classes from the label column.")
        label_column: str | None = option(None, "Of class numbers or names. Default: class_label or label.")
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
        twins = (f"{entry.name.rpartition('.')[0]}.tar" for entry in _tables(listing))
        return any(name not in listing.by_name for name in twins)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
        tables = _tables(listing) or listing.ending(*_SUFFIXES)
        splits = splits_of(entry.name for entry in tables)
        taken = dict.fromkeys(splits.values(), 0)
        for entry in tables:
            split = splits[entry.name]
            if taken[split] == self.options.max_files:
                self.counts["files past --max-files left out"] += 1
                continue
            taken[split] += 1
            chunk = InputChunk(entry.name, entry.size, stamp=f"{entry.size} {entry.stamp}", split=split)
            try:
                with _open(self.root / entry.name) as file:
                    metadata, schema = file.metadata, file.schema_arrow
            except StorageError:
                raise
            except WdsgenError:
                yield chunk  # `read` says why, and can be skipped
                continue
            yield from _cut(chunk, metadata, self._survey(entry.name, schema, metadata.num_rows), chunk_size)
        # Rows may give only a path, and the images beside the tables are then input too.
        images = listing.ending(*IMAGE_SUFFIXES)
        self.counts["other files ignored"] += len(listing.files) - len(tables) - len(images)
        self.basis = [self._labels and self._labels.names, self._has_several_captions, images]

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        location = self.root / chunk.name
        if chunk.data is None:
            with _open(location):
                raise StorageError(f"{location} changed during the conversion. Run it again.")
        groups, columns = chunk.data
        row, count = chunk.start, min(max(_BATCH * chunk.samples // chunk.size, 1), 1024)
        with _open(location, self._footers.get(chunk.name)) as file:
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
                self.reading.limits.check_size("its image", entry.size)
                return place.read()
        raise WdsgenError(f"it has only its image's path, and there is no file {value}")

    def _texts(self, value: Any) -> Iterator[str]:
        for item in value if isinstance(value, list) else [value]:
            if text := (decode_text(item, self.reading) if isinstance(item, bytes) else item or "").strip():
                yield text


def _tables(listing: Listing) -> list[Entry]:
    """Without the metadata of a Hugging Face image folder."""
    return [
        entry for entry in listing.ending(*_SUFFIXES) if posixpath.basename(entry.name) != "metadata.parquet"
    ]


def _cell(arrays: dict[str, pa.Array], name: str, row: int) -> Any:
    try:
        return arrays[name][row].as_py()
    except UnicodeError:
        raise WdsgenError(f"{name} is not UTF-8, which Parquet's text must be") from None


def _cut(file: InputChunk, metadata: Any, columns: Columns, chunk_size: int) -> Iterator[InputChunk]:
    """Runs of row groups. A group cannot be entered in its middle, so a large one is a large chunk."""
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
            yield file._replace(
                size=size, samples=rows, start=start, data=(range(first, number + 1), columns)
            )
            first, start, rows, size = number + 1, start + rows, 0, 0


def _images_elsewhere(stored: dict[str, Any], image: str, rows: int) -> int:
    column = stored.get(f"{image}.bytes") or stored.get(image)
    if column is None:
        return rows
    if column.statistics is None:
        return 0
    return rows if column.statistics.logical_type.type == "STRING" else column.statistics.null_count or 0


@contextmanager
def _open(location: Location, footer: Any = None) -> Iterator[Any]:
    try:
        # Through a Python file, each page is held once more, and one page can have a thousand images.
        with pa.OSFile(location.url) if location.is_local else open_file(location) as stream:
            # With a buffer Arrow reads a page at a time, and without one a row group's whole column.
            yield pq.ParquetFile(
                stream,
                metadata=footer,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if location.read(0, 16).startswith(b"version https://"):
            raise WdsgenError("it is only a Git LFS pointer; `git lfs pull` fetches the data") from None
        raise WdsgenError(f"it is cut or damaged ({cause_of(error).partition('. ')[0]})") from None
