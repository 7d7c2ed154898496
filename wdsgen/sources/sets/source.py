"""Sets that wdsgen wrote or indexed, to be merged, sharded anew or encoded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import (
    ALIGNED,
    CAPTION,
    GROUP,
    LOSS_MASK,
    REFERENCE,
    ROWS,
    decode_value,
    parse_field_name,
)
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.variants import split_tags
from wdsgen.codecs.video.codec import video_of
from wdsgen.codecs.video.controls import pages_key
from wdsgen.codecs.video.pages import Unread
from wdsgen.format.fragments import first_places
from wdsgen.format.paths import HEAD
from wdsgen.format.stacked import stack_marker
from wdsgen.format.versions import read_manifest
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.text import ReadOptions
from wdsgen.jobs.samples import LazySample
from wdsgen.read.columns import selection
from wdsgen.read.expression import parse_where
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import FUNCTION_GIVEN, option
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import InputChunk, SetInfo, Source
from wdsgen.sources.sets.chosen_tars import chosen_tables, owners_of
from wdsgen.sources.sets.raw_rows import RawRows
from wdsgen.sources.sets.union import Renaming, SetUnion
from wdsgen.sources.webdataset.samples import stored_format
from wdsgen.storage.confined import Confined
from wdsgen.write.sample import Sample
from wdsgen.write.shard import SOURCE_POSITION

_FEW_SAMPLES = 50_000
_LARGE_SAMPLE = 100_000
"""A request for each sample costs little if a split has few samples, or large ones."""
_LARGEST_CHUNK = 32 << 20
_NO_RENAMING = Renaming({})
_MEASURED = (
    *("key", "origin", "shard", "position", "cls", "group", "caption", "text_length", "latent_width"),
    *("latent_height", "shape", "has", "meta", "score", "film", "place"),
)
"""The columns, by name or prefix, that are found again as a sample is written. Others are carried over."""


@stable_form("_Rows", "table rows origins positions is_stacked renaming")
class _Rows(NamedTuple):
    """A chunk's data."""

    table: int
    rows: list[int]
    origins: list[str]
    positions: list[int]
    is_stacked: bool
    renaming: Renaming


class WdsgenSet(Source[_Rows]):
    """Reads sets as a source. Their keys, origins, scores, classes and records of models are kept."""

    kind = "wdsgen"
    looks_for = f"sets that wdsgen wrote or indexed, with {HEAD}"

    @dataclass(frozen=True)
    class Options:
        where: Any = option(None, "Take only the samples that pass this condition, such as 'aesthetic > 5'.")

    def __init__(
        self, listing: Listing, options: Any, reading: ReadOptions, tables: Sequence[Sequence[Table]] = ()
    ) -> None:
        """`tables` has the splits to read of each set. By default, all of every set in the listing."""
        super().__init__(listing, options, reading)
        self._chosen_tars = {} if tables else owners_of(listing)
        if not tables:
            where = options.where
            select = selection(parse_where(where) if isinstance(where, str) else where)
            if self._chosen_tars:
                chosen = chosen_tables(listing, self._chosen_tars)
                tables = [[one.narrowed(select(one)) if select else one for one in own] for own in chosen]
                self.note(f"The tars belong to {chosen[0][0].root}, and are read through its index.")
            else:
                names = [""] if "" in listing.sets or not listing.sets else listing.sets
                roots = [Confined(self.root / name if name else self.root) for name in names]
                tables = [
                    [Table(root, manifest, split, select=select) for split in manifest.splits]
                    for root, manifest in zip(roots, map(read_manifest, roots), strict=True)
                ]
            tables = [list(filter(len, own)) for own in tables]
            if not (tables := list(filter(None, tables))):
                raise WdsgenError(f"No sample of {self.root} passes --where, which says what to take.")
        self.union = SetUnion(tables)
        self._tables = self.union.tables
        fields = {key: field for table in self._tables for key, field in table.schema.fields.items()}
        if "image" in fields:
            self.image_format = stored_format(fields["image"].name)
        self._lossless_names = _lossless_names(self._tables)
        may_lack = [table for table in self._tables if table.manifest.foreign or table.split.partial_keys]
        if may_lack or len(tables) > 1:
            self.optional = [name for name in (CAPTION, LOSS_MASK) if parse_field_name(name)[0] in fields]

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        if not listing.sets:
            return bool(owners_of(listing))
        # An unfinished set counts too, or its tars would pass for all of its data. But a set that was
        # made inside a folder of pictures does not hide them.
        inside = _files_in_sets(listing)
        others = [
            entry for entry in listing.files if not entry.name.lower().endswith((".md", ".json", ".log"))
        ]
        return "" in listing.sets or len(others) - inside <= inside // 2

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[_Rows]]:
        shards = {
            Confined(table.root).through_links(shard.name).url
            for table in self._tables
            for one in table.fragments
            for shard in one.shards
        }
        strays = [entry.name for entry in listing.files if (self.root / entry.name).url not in shards]
        strays = [name for name in strays if name not in self._chosen_tars]
        self.counts["files outside the set ignored"] += len(strays)
        if (
            listing.sets
            and "" not in listing.sets
            and (tars := [name for name in strays if name.endswith(".tar")])
        ):
            folders = tuple(f"{name}/" for name in listing.sets)
            if loose := [name for name in tars if not name.startswith(folders)]:
                raise WdsgenError(
                    f"{self.root / loose[0]} is in none of the sets. Convert or index it first."
                )
        first_position = 0
        for number, (table, renaming) in enumerate(
            zip(self._tables, self.union.renamings(self.counts), strict=True)
        ):
            together = bonds(table)
            parts = in_chunks(
                table, reading_order(table, np.arange(len(table)), together), together, chunk_size
            )
            yield from self.chunks_of(number, parts, renaming, first_position)
            first_position += first_places(table.fragments)[-1] + table.fragments[-1].rows

    def chunks_of(
        self,
        number: int,
        parts: Sequence[np.ndarray],
        renaming: Renaming = _NO_RENAMING,
        first_position: int = 0,
    ) -> Iterator[InputChunk[_Rows]]:
        """A chunk for each part, which has the numbers of some samples of this table."""
        table, size, first = self._tables[number], _sample_size(self._tables[number]), 0
        all_rows = table.rows_of(np.concatenate(parts))
        keys, origins = (table.catalog.arrow(one).take(all_rows).to_numpy() for one in ("key", "origin"))
        positions = table.catalog.column("position")[all_rows] + first_position
        is_stacked = self.union.stays_stacked(table.name)
        name = table.name if not number or len(self.union.sets) == 1 else f"{table.name} of set {number + 1}"
        split = None if {one.name for one in self._tables} == {"train"} else table.name
        for part in parts:
            own = slice(first, first + len(part))
            rows, names, places = (one[own].tolist() for one in (all_rows, origins, positions))
            data = _Rows(number, rows, names, places, is_stacked, renaming.of(keys[own]))
            yield InputChunk(name, size * len(part), len(part), first, table.fingerprint, split, data)
            first += len(part)

    def read(self, chunk: InputChunk[_Rows]) -> Iterator[LazySample]:
        data = chunk.data
        table, rows = self._tables[data.table], np.array(data.rows)
        samples = RawRows(table, rows, sample_size=chunk.size // len(rows))
        columns = _carried_columns(table, rows, data.positions)
        for places in _records(samples.keys, data.is_stacked):
            yield LazySample(data.origins[places.start], partial(self._load, data, samples, columns, places))

    def option_values(self) -> dict[str, Any]:
        return {"where": FUNCTION_GIVEN if callable(self.options.where) else self.options.where}

    def info(self) -> SetInfo:
        return self.union.info()

    def _load(self, data: _Rows, samples: RawRows, columns: list[dict[str, Any]], places: slice) -> Sample:
        """The record at these places of a chunk: one sample, or the rows that it stacks."""
        table, rows = self._tables[data.table], samples.read(places)
        fields = {self._lossless_names.get(name, name): value for name, value in rows[0].items()}
        key = fields.pop("__key__")
        for member, value in fields.items():
            if isinstance(value, Unread):
                fields[member] = video_of(value, fields[pages_key(member)]).file
        sample = Sample(fields, key, hash_order=f"__key__ * __columns__ {ROWS} __stored_key__ __group__")
        if data.is_stacked:
            stacked = table.fragments[0].groups[0].layout.stacked or ""
            fields[stacked], fields[ROWS] = (
                np.stack([row[stacked] for row in rows]),
                stack_marker(len(rows), stacked),
            )
            if "json" in fields:
                fields["json"] = [row["json"] for row in rows]
            sample.name = key.rpartition("_")[0]
            sample.row_origins, sample.row_columns = data.origins[places], columns[places]
        else:
            sample.columns = columns[places.start]
        sample.key = data.renaming.key(key, sample.name)
        if GROUP in fields:
            sample.group = self.union.group(data.table, int(fields.pop(GROUP)))
        if (name := table.schema.member_names.get("cls")) in fields:
            fields[name] = self.union.label(data.table, decode_value(name, fields[name]))
        return sample


def _records(keys: Sequence[str], is_stacked: bool) -> list[slice]:
    """The places of each record's samples among these keys. A stacked row's key is its record's, with _N."""
    starts = list(range(len(keys)))
    if is_stacked:
        records = [key.rpartition("_")[0] for key in keys]
        starts = [i for i in starts if i == 0 or records[i] != records[i - 1]]
    return [slice(start, stop) for start, stop in pairwise([*starts, len(keys)])]


def _lossless_names(tables: Sequence[Table]) -> dict[str, str]:
    """A further image that the sets have in several formats becomes a PNG, which loses nothing of any."""
    names = {
        one.name
        for table in tables
        for one in table.schema.fields.values()
        if one.codec in (ALIGNED, REFERENCE)
    }
    as_png = {name: f"{name.rpartition('.')[0]}.png" for name in names}
    formats = Counter(as_png.values())
    return {name: png for name, png in as_png.items() if formats[png] > 1}


def _files_in_sets(listing: Listing) -> int:
    folders = tuple(f"{name}/" for name in listing.sets)
    return sum(entry.name.startswith(folders) for entry in listing.files)


def bonds(table: Table) -> np.ndarray:
    """For each sample, a number that it shares with the rest of its group or its stacked record."""
    groups = table.index.column("group")
    if groups is not None:
        return groups
    return np.cumsum(table.index.stacked_rows() == 0) if table.schema.is_stacked else np.arange(len(table))


def reading_order(table: Table, numbers: np.ndarray, together: np.ndarray) -> np.ndarray:
    """These samples in the order of the set's source where that is cheap, and otherwise as they are stored.

    Args:
        together: The table's `bonds`. Samples that share a bond stay together.
    """
    if len(numbers) > _FEW_SAMPLES and _sample_size(table) < _LARGE_SAMPLE:
        rank = np.arange(len(numbers))
    else:
        rank = np.argsort(table.selected(table.catalog.column("position"))[numbers], kind="stable")
    ordered = numbers[rank]
    _, firsts, which = np.unique(together[ordered], return_index=True, return_inverse=True)
    # An update may store a group in another order than its positions, as when a pair's winner changes.
    return ordered[np.lexsort((ordered, firsts[which]))]


def in_chunks(table: Table, numbers: np.ndarray, together: np.ndarray, chunk_size: int) -> list[np.ndarray]:
    """These samples in parts of about `chunk_size` bytes. Samples that share a bond stay in one part."""
    starts = np.flatnonzero(np.diff(together[numbers], prepend=-1))
    step = max(min(chunk_size, _LARGEST_CHUNK) // _sample_size(table), 1)
    return np.split(numbers, starts[np.unique(starts // step, return_index=True)[1]][1:])


def _sample_size(table: Table) -> int:
    return max(table.split.size // table.split.rows, 1)


def _carried_names(table: Table) -> list[str]:
    """The catalog's columns that samples take along, because writing them does not find the values again."""
    names = [name for name in table.catalog.names if split_tags(name)[0].partition(":")[0] not in _MEASURED]
    names = [name for name in names if not name.startswith(("width:", "height:"))]  # sizes of references
    return names + [SCORE + name for name in table.index.added_scores]


def _carried_columns(table: Table, rows: np.ndarray, positions: Sequence[int]) -> list[dict[str, Any]]:
    """For each row, the values that its sample brings to the new index."""
    cells = table.index.cells(_carried_names(table), rows)
    has_images = "image" in table.schema.fields
    for row, position in zip(cells, positions, strict=True):
        row[SOURCE_POSITION] = position
        is_cropped = row.pop("image_width", None) is not None
        row.pop("image_height", None)
        if has_images and not is_cropped and "frames" not in row:  # the stored image is measured again
            row.pop("width", None)
            row.pop("height", None)
    return cells
