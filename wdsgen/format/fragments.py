"""Fragments: runs of samples that are never changed once written. docs/format.md describes each key.

A set can have 100,000 of them. So the classes that each one needs are not `frozen`, which would make them
several times slower to create. Never assign to their attributes: use `replace`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from wdsgen.codecs.fields import Field, merge_fields, stored_fields
from wdsgen.codecs.variants import is_variant, split_tags
from wdsgen.format.paths import HOME
from wdsgen.format.runs import varying_columns
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

PLACE, SOURCE_PLACE = "place:stored", "place:source"
"""The columns in which a sample that is written anew has its predecessor's place and position."""


@dataclass(slots=True, unsafe_hash=True)
class Shard:
    """One tar."""

    name: str
    """Its path from the set's folder."""
    size: int
    samples: int
    records: int
    checksum: str
    staged: str | None = None
    """Where it was written, if it is moved to `name` after its commit."""

    @property
    def is_hidden(self) -> bool:
        """Whether it stays under `.wdsgen/`, where other readers do not look."""
        return self.name.startswith(f"{HOME}/")

    @property
    def content(self) -> str:
        """Its id in a cache."""
        return f"{self.checksum} {self.size}"


@dataclass(frozen=True)
class Layout:
    """What a column group holds. The many fragments of a set share a few of these."""

    fields: tuple[Field, ...] = ()
    columns: tuple[str, ...] | None = ()
    """The names of its catalog's columns. None in format 1, where only the catalog itself tells."""
    partial: tuple[str, ...] = ()
    """The batch keys of the fields that some of its rows lack."""
    key_size: int = 0
    stacked: str | None = None
    index_format: int = 3
    lists_metadata: bool = True
    """Whether its catalog has the captions, and every number at the top of the metadata."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Layout":
        columns = values["columns"]
        return replace(
            cls(**values),
            fields=tuple(stored_fields(values["fields"])),
            columns=None if columns is None else tuple(columns),
            partial=tuple(values["partial"]),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"fields": [one.to_json() for one in self.fields]}

    @property
    def has_full_index(self) -> bool:
        """Whether its index has a checksum for each member and row, and every dimension. Format 1 has not."""
        return self.index_format > 1

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The batch keys of its fields."""
        return tuple(one.key for one in self.fields)

    @cached_property
    def plain_keys(self) -> tuple[str, ...]:
        """Those keys without the tags of variants."""
        return tuple(split_tags(key)[0] for key in self.keys)

    @cached_property
    def fixed_shapes(self) -> dict[str, tuple[int | None, ...]]:
        """By batch key, the shapes of the tensors that every row has."""
        return {one.key: one.shape for one in self.fields if one.shape and one.key not in self.partial}

    @cached_property
    def run_columns(self) -> list[str]:
        return varying_columns(self.fields)

    @cached_property
    def has_variants(self) -> bool:
        return any(map(is_variant, self.keys))


@dataclass(slots=True, unsafe_hash=True)
class ColumnGroup:
    """Some fields and catalog columns of a fragment, with an entry for each of its rows or for some."""

    layout: Layout
    catalog: SideFile
    locations: SideFile | None = None
    """None, like `shards`, in a group of catalog columns alone."""
    shards: tuple[Shard, ...] = ()
    runs: str | None = None
    """The encoded runs of equal values in the layout's `run_columns`."""
    rows: SideFile | None = None
    """In a patch: the row of each entry, as uint32. Of several entries for one row, the later one counts."""
    original: tuple[str, str] | None = None
    """Once an erasure has rewritten its files: the `name` and `content` that it had."""

    @property
    def name(self) -> str:
        return self.original[0] if self.original else self.catalog.name

    @property
    def content(self) -> str:
        """Identifies its samples as they were written. Saved states hold a hash of it."""
        return self.original[1] if self.original else (self.locations or self.catalog).checksums

    def patched_rows(self, root: Location, cache: Cache | None = None) -> np.ndarray:
        return np.frombuffer(SideFileReader(root, self.rows, cache).read() if self.rows else b"", "<u4")


@dataclass(frozen=True, slots=True)
class Erased:
    """A fragment's erased rows, which every version leaves out."""

    file: SideFile
    """For each, as uint32: its row, and the number of its erasure. Earlier erasures come first."""
    count: int
    """How many of the file's rows count: all, but in the view of a run that began before an erasure."""
    unlisted: int
    """How many of those the version's deletion list lacks."""


@dataclass(slots=True, unsafe_hash=True)
class Fragment:
    rows: int
    """The number of its samples, the deleted ones included."""
    groups: tuple[ColumnGroup, ...]
    """The first has the keys. Where several have a value for one sample, the last one's counts."""
    key_range: tuple[str, str] | None = None
    """Its least and greatest key, where known."""
    deleted: SideFile | None = None
    """The rows that this version leaves out, as ascending uint32."""
    first_place: int | None = None
    """The place of its first row, if that is not where the fragment before it ends."""
    erased: Erased | None = None

    @property
    def id(self) -> str:
        """A name for the fragment that is the same in every version."""
        return self.groups[0].name

    @property
    def samples(self) -> int:
        unlisted = self.erased.unlisted if self.erased else 0
        return self.rows - (self.deleted.size // 4 if self.deleted else 0) - unlisted

    @property
    def shards(self) -> list[Shard]:
        return [shard for group in self.groups for shard in group.shards]

    @property
    def is_flat(self) -> bool:
        """Whether a reader that knows only the visible tars gets its samples as they are."""
        return self._holds_no_deleted and not any(one.is_hidden and one.records for one in self.shards)

    @property
    def is_whole(self) -> bool:
        """Whether the tars of its first group, visible or not, hold its samples as they are."""
        return self._holds_no_deleted and not any(group.shards for group in self.groups[1:])

    @property
    def _holds_no_deleted(self) -> bool:
        """An erased sample has left its tar, unless that is another tool's or its record is stacked."""
        first = self.groups[0]
        if self.samples == self.rows:
            return True
        return not first.layout.stacked and sum(shard.records for shard in first.shards) == self.samples

    @property
    def has_places(self) -> bool:
        """Whether some of its rows have taken the places of earlier rows."""
        return PLACE in (self.groups[0].layout.columns or ())

    @property
    def complete_keys(self) -> set[str]:
        """The batch keys that every one of its samples has."""
        return {key for one in self.groups for key in one.layout.keys if key not in one.layout.partial}

    def side_files(self) -> Iterator[SideFile]:
        for group in self.groups:
            yield from filter(None, (group.catalog, group.locations, group.rows))
        if self.deleted:
            yield self.deleted
        if self.erased:
            yield self.erased.file

    def deleted_rows(self, root: Location, cache: Cache | None = None) -> np.ndarray:
        """The rows that this version leaves out, the erased ones included, in ascending order."""
        rows = np.frombuffer(SideFileReader(root, self.deleted, cache).read() if self.deleted else b"", "<u4")
        if self.erased and self.erased.unlisted:
            return np.union1d(rows, self.erased_rows(root, cache)[:, 0])
        return rows

    def erased_rows(self, root: Location, cache: Cache | None = None) -> np.ndarray:
        """uint32 [rows, 2]: each erased row, and the number of its erasure."""
        if not self.erased:
            return np.empty((0, 2), "<u4")
        data = SideFileReader(root, self.erased.file, cache).read()
        return np.frombuffer(data, "<u4").reshape(-1, 2)[: self.erased.count]

    def recounted(
        self, root: Location, cache: Cache | None = None, erasures: int | None = None
    ) -> "Fragment":
        """The fragment with true counts in `erased`. With `erasures`, only the set's first so many count."""
        if not self.erased:
            return self
        rows = self.erased_rows(root, cache)
        rows = rows[:, 0] if erasures is None else rows[rows[:, 1] <= erasures, 0]
        unlisted = np.setdiff1d(rows, replace(self, erased=None).deleted_rows(root, cache))
        return replace(self, erased=Erased(self.erased.file, len(rows), len(unlisted)))

    def without(self, rows: np.ndarray, root: Location, folder: str) -> "Fragment | None":
        """The fragment with these rows deleted too, or None if that leaves none. It writes the new list."""
        deleted = np.union1d(self.deleted_rows(root), rows).astype("<u4")
        if len(deleted) == self.rows:
            return None
        listed = write_side_bytes(root, folder, "deleted.bin", deleted.tobytes())
        return replace(self, deleted=listed, erased=self.erased and replace(self.erased, unlisted=0))


def first_places(fragments: Sequence[Fragment]) -> list[int]:
    """The place in its split's order that each fragment's rows are counted from."""
    firsts, end = [], 0
    for fragment in fragments:
        firsts.append(end if fragment.first_place is None else fragment.first_place)
        end = firsts[-1] + fragment.rows
    return firsts


@dataclass
class FragmentList:
    """A file that lists some of a split's fragments, and the totals that spare most readers from opening it.

    A commit writes only the lists that it changes.
    """

    file: SideFile | None
    """None for a split of format 1, whose manifest describes its one fragment."""
    fragments: int
    rows: int
    samples: int
    shards: int
    size: int
    """The total size of the shards, in bytes."""
    fields: list[Field]
    complete: list[str]
    """The batch keys that every sample has."""
    flat: bool
    _loaded: Sequence[Fragment] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, fragments: Sequence[Fragment], file: SideFile | None) -> "FragmentList":
        shards = [shard for fragment in fragments for shard in fragment.shards]
        layouts = dict.fromkeys(group.layout for fragment in fragments for group in fragment.groups)
        return cls(
            file=file,
            fragments=len(fragments),
            rows=sum(fragment.rows for fragment in fragments),
            samples=sum(fragment.samples for fragment in fragments),
            shards=len(shards),
            size=sum(shard.size for shard in shards),
            fields=merge_fields(one for layout in layouts for one in layout.fields),
            complete=sorted(set.intersection(*(fragment.complete_keys for fragment in fragments))),
            flat=all(fragment.is_flat for fragment in fragments),
            _loaded=fragments,
        )

    @classmethod
    def write(cls, fragments: Sequence[Fragment], root: Location, folder: str) -> "FragmentList":
        return cls.of(fragments, write_side_bytes(root, folder, "fragments.json", _encode(fragments)))

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "FragmentList":
        parsed: dict[str, Any] = {
            "file": SideFile(**values["file"]),
            "fields": stored_fields(values["fields"]),
        }
        return cls(**values | parsed)

    def to_json(self) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if name != "_loaded"}
        return totals | {
            "file": self.file and asdict(self.file),
            "fields": [one.to_json() for one in self.fields],
        }

    def read(self, root: Location, cache: Cache | None = None) -> Sequence[Fragment]:
        if self._loaded is None and self.file:
            self._loaded = _decode(SideFileReader(root, self.file, cache).read())
        return self._loaded or ()


_OPTIONAL = ("first_place", "erased", "original")


def _encode(fragments: Sequence[Fragment]) -> bytes:
    layouts: dict[Layout, int] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Layout):
            return layouts.setdefault(value, len(layouts))
        values = {name: getattr(value, name) for name in value.__slots__}
        return {name: one for name, one in values.items() if name not in _OPTIONAL or one is not None}

    listed = json.dumps(fragments, default=plain, separators=(",", ":"))
    return f'{{"layouts":{json.dumps([one.to_json() for one in layouts])},"fragments":{listed}}}'.encode()


def _decode(data: bytes) -> list[Fragment]:
    """Arguments are passed by position, which takes half the time of `**values`."""
    body = json.loads(data)
    layouts = list(map(Layout.from_json, body["layouts"]))
    fragments = []
    for values in body["fragments"]:
        groups = []
        for group in values["groups"]:
            groups.append(_decode_group(group, layouts))
        key_range, deleted, erased = values["key_range"], values["deleted"], values.get("erased")
        fragment = Fragment(
            values["rows"],
            tuple(groups),
            key_range and tuple(key_range),
            deleted and _decode_file(deleted),
            values.get("first_place"),
            erased and Erased(_decode_file(erased["file"]), erased["count"], erased["unlisted"]),
        )
        fragments.append(fragment)
    return fragments


def _decode_group(values: dict[str, Any], layouts: list[Layout]) -> ColumnGroup:
    shards = []
    for one in values["shards"]:
        shards.append(
            Shard(
                one["name"], one["size"], one["samples"], one["records"], one["checksum"], one.get("staged")
            )
        )
    locations, rows, original = values["locations"], values.get("rows"), values.get("original")
    return ColumnGroup(
        layouts[values["layout"]],
        _decode_file(values["catalog"]),
        locations and _decode_file(locations),
        tuple(shards),
        values.get("runs"),
        rows and _decode_file(rows),
        original and tuple(original),
    )


def _decode_file(values: dict[str, Any]) -> SideFile:
    return SideFile(values["name"], values["size"], values["page_size"], values["checksums"])
