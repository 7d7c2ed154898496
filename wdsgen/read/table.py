"""One split at one version, as the rest of the package sees it. `Dataset` is its public face."""

import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from xxhash import xxh3_64

from wdsgen.codecs.fields import Field
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.optional import may_be_absent, targets
from wdsgen.codecs.tensor.codec import dimension_column
from wdsgen.codecs.variants import chosen_key, is_caption_variant, is_variant, resolution_tag
from wdsgen.codecs.video.codec import PAGES
from wdsgen.format.catalog import HAS, Catalog, Constant
from wdsgen.format.fragments import ColumnGroup, Fragment
from wdsgen.format.locations import Access, Locator
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, read_null
from wdsgen.format.shard_file import ShardFile
from wdsgen.read.choices import Choices, choose_variants
from wdsgen.read.collate import Collator, DecodeOptions, RawSamples
from wdsgen.read.fetched import Fetched, fetch_ranges
from wdsgen.read.gather import Gatherer
from wdsgen.read.open_files import OpenFiles
from wdsgen.read.reads import Located, choose_reads
from wdsgen.read.selection import AllBut, Kept
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

_LOCAL_SAVING = 1 << 13
_REMOTE_SAVING = 1 << 16
"""About how many bytes take as long to read as one more system call does, or one more request."""
_SCAN_BYTES = 32 << 20


class Table:
    """A *row* is a number among all the split's stored samples. A *sample's number* counts the selected ones.

    Safe for threads and across forks. It reads the index only as far as it is asked to.

    Args:
        select: Gives a mask of the samples to keep, for the table of those that the version has not deleted.
        resolution: Which of those that `encode` stored to read. By default, the largest.
    """

    def __init__(
        self,
        root: Location,
        manifest: Manifest,
        split: str,
        cache: Cache | None = None,
        select: "Callable[[Table], np.ndarray] | None" = None,
        resolution: int | None = None,
    ) -> None:
        if split not in manifest.splits:
            raise WdsgenError(
                f"{root} has no split {split!r}. Pass one that it has: {', '.join(manifest.splits)}."
            )
        self.root, self.manifest, self.name, self.cache = root, manifest, split, cache
        self.split = manifest.splits[split]
        self.select, self.resolution = select, resolution
        if resolution is not None and resolution not in self.resolutions:
            stored = ", ".join(map(str, self.resolutions))
            cure = (
                f"Pass one that it has: {stored}" if stored else "`wdsgen encode --resolutions` stores them"
            )
            raise WdsgenError(f"{root} has no resolution {resolution!r}. {cure}.")
        deleted = (
            self.catalog.deleted_rows() if self.split.samples < self.split.rows else np.empty(0, np.int64)
        )
        self._selection: AllBut | Kept = AllBut(self.split.rows, deleted)
        self._access = Access()
        if select and not (mask := select(self)).all():
            self._selection = Kept(self.rows_of(np.flatnonzero(mask)))

    def __len__(self) -> int:
        return self._selection.samples

    def __str__(self) -> str:
        return f"Dataset({str(self.root)!r}, {self.name!r})"

    def __getstate__(self) -> dict[str, Any]:
        names = ("root", "manifest", "name", "cache", "split", "resolution", "_selection", "_access")
        kept = {name: getattr(self, name) for name in names}
        return kept | {"select": _lost if self.select else None}  # a lambda cannot be pickled

    def with_cache(self, cache: Cache | None) -> "Table":
        """A copy that reads through this cache."""
        other = object.__new__(Table)
        vars(other).update(self.__getstate__(), cache=cache, select=self.select)
        return other

    def expect(self, access: Access) -> None:
        """Say how the rows will be asked for."""
        if access != self._access:
            self._access = access
            vars(self).pop("_readers", None)

    @property
    def has_every_row(self) -> bool:
        return len(self) == self.split.rows

    @cached_property
    def fragments(self) -> list[Fragment]:
        return self.split.fragments(self.root, self.cache)

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self.root, self.fragments, self.cache)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """By batch key, without variants and those that only describe the format."""
        stored = {field.key: field for field in self.split.fields}
        return {
            key: replace(stored[self._stored_key(key)], name=field.name)
            for key, field in stored.items()
            if key not in ("group", "rows", PAGES) and not is_variant(key)
        }

    @property
    def resolutions(self) -> list[int]:
        """Those that `encode` stored, from the largest down."""
        return next((one["resolutions"] for one in self.manifest.models.values() if "resolutions" in one), [])

    @cached_property
    def resolution_tag(self) -> str:
        """That of the variants to read. The largest resolution has none."""
        is_smaller = self.resolution and self.resolution != self.resolutions[0]
        return resolution_tag(self.resolution) if self.resolution and is_smaller else ""

    @property
    def text_length(self) -> int | None:
        """The length that the text's own pipeline pads it to, where that padding is not stored."""
        return self.manifest.models.get("text_encoder", {}).get("text_length")

    @property
    def has_caption_variants(self) -> bool:
        """Whether `encode` has embedded every caption, even if no sample turned out to have a second."""
        is_encoded = "fields" in self.manifest.models.get("text_encoder", {})
        return is_encoded or any(map(is_caption_variant, self.member_names))

    def _stored_key(self, key: str) -> str:
        return chosen_key(key, self.member_names, self.resolution_tag)

    @cached_property
    def member_names(self) -> dict[str, str]:
        """By batch key, every field's name in the tars."""
        return {field.key: field.name for field in self.split.fields}

    @property
    def is_stacked(self) -> bool:
        return "rows" in self.member_names

    @cached_property
    def is_local(self) -> bool:
        elsewhere = self.manifest.shard_root
        return self.root.is_local and (not elsewhere or Location(elsewhere).is_local)

    @cached_property
    def null(self) -> Null:
        """With the null class, which by default is the number of classes."""
        null = read_null(self.root, self.manifest, self.cache)
        if self.manifest.class_count is not None:
            null.setdefault("cls", np.array(max(len(self.manifest.classes or ()), self.manifest.class_count)))
        return null

    @cached_property
    def fingerprint(self) -> str:
        """Names the selected samples by their content, wherever the set lies."""
        digest = xxh3_64(self.resolution_tag.encode())
        for fragment in self.fragments:
            for group in fragment.groups:
                digest.update((group.locations or group.catalog).checksums.encode())
        digest.update(self._selection.identity())
        return digest.hexdigest()

    @cached_property
    def stats(self) -> dict[str, dict[str, float]]:
        """Of each score, over the selected samples that have it."""
        stats = {}
        for name in sorted(name for name in self.catalog.names if name.startswith(SCORE)):
            scores = self.selected(self.catalog.column(name))
            if len(values := scores[~np.isnan(scores)]):
                measures = {
                    "mean": values.mean(),
                    "std": values.std(),
                    "min": values.min(),
                    "max": values.max(),
                }
                stats[name.removeprefix(SCORE)] = {"count": len(values)} | {
                    measure: float(value) for measure, value in measures.items()
                }
        return stats

    @cached_property
    def train_stats(self) -> dict[str, dict[str, float]]:
        """Those of the whole train split, or of this one in a set without it."""
        name = "train" if "train" in self.manifest.splits else self.name
        return Table(self.root, self.manifest, name, self.cache).stats

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        return self._selection.rows_of(numbers)

    def selected_rows(self) -> np.ndarray:
        return self.rows_of(np.arange(len(self)))

    def selected(self, column: np.ndarray) -> np.ndarray:
        return self._selection.of(column)

    def column(self, name: str) -> np.ndarray | None:
        """A column of the catalog for the selected samples, if there is one of that name."""
        name = chosen_key(name, self.catalog.names, self.resolution_tag)
        return self.selected(self.catalog.column(name)) if name in self.catalog.names else None

    def latent_grids(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The latents' widths and heights, if every selected sample has latents."""
        if "latents" not in self.fields or not self.all_have("latents"):
            return None
        return self.dimension("latents", -1), self.dimension("latents", -2)

    def image_sizes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The widths and heights of the pictures and videos as stored, after any crop by `encode`."""
        if not targets(self.fields) or "width" not in self.catalog.names:
            return None

        def side(name: str) -> np.ndarray:
            whole, cut = self.selected(self.catalog.column(name)), self.column(f"image_{name}")
            return whole if cut is None else np.where(np.isnan(cut), whole, cut).astype(np.int32)

        return side("width"), side("height")

    def dimension(self, key: str, axis: int) -> np.ndarray:
        """One dimension of a tensor, for each selected sample. It is 0 where a sample lacks the tensor."""
        sizes = self.catalog.column(*self._dimension_column(key, axis))
        return np.nan_to_num(self.selected(sizes), copy=False).astype(np.int32, copy=False)

    def dimension_runs(self, dimensions: Sequence[tuple[str, int]]) -> np.ndarray | None:
        """int64 [runs, 1 + dimensions]: the length of each run of selected samples, and then its values.

        None if the manifest does not tell them.
        """
        runs = self.catalog.runs(dict(self._dimension_column(*one) for one in dimensions))
        if runs is None:
            return None
        lengths = np.diff(self._selection.count_before(np.cumsum(runs[:, 0], dtype=np.int64)), prepend=0)
        return np.column_stack([lengths, runs[:, 1:]])[lengths > 0]

    def _dimension_column(self, key: str, axis: int) -> tuple[str, Constant]:
        rank = len(self.fields[key].shape or ()) if key in self.fields else 0
        if axis < -rank:  # a latent grid is one cell where the latents have no such side
            name = ("latent_height", "latent_width")[axis]
            return name, lambda group: 1 if key in group.layout.keys else None
        axis += rank * (axis < 0)
        name = chosen_key(dimension_column(key, axis, rank), self.catalog.names, self.resolution_tag)
        stored = self._stored_key(key)
        return name, lambda group: _fixed_size(group, stored, axis)

    def knows_dimension(self, key: str, axis: int) -> bool:
        """An index of format 1 has the latent grid, and no other dimension that varies."""
        groups = [one.groups[0] for one in self.fragments if one.groups[0].layout.index_format == 1]
        return all(key not in one.layout.keys or _fixed_size(one, key, axis) is not None for one in groups)

    def cells(self, names: Collection[str], rows: np.ndarray) -> list[dict[str, Any]]:
        """For each row, its values in those of these columns where it has one. Whole columns are kept."""
        kept = vars(self).setdefault("_columns", {})
        for name in set(names) - kept.keys():
            kept[name] = self.catalog.arrow(name).combine_chunks()
        columns = {name: kept[name].take(rows).to_pylist() for name in names}
        return [
            {name: column[i] for name, column in columns.items() if column[i] is not None}
            for i in range(len(rows))
        ]

    def scores(self, names: Collection[str], rows: np.ndarray) -> list[dict[str, float]]:
        """For each row, those of these scores that it has."""
        cells = self.cells([SCORE + name for name in names], rows)
        return [{name.removeprefix(SCORE): value for name, value in row.items()} for row in cells]

    @property
    def added_scores(self) -> list[str]:
        """The scores that `add` gave, which only the index has."""
        return [name for name in self.split.added if SCORE + name in self.catalog.names]

    def stacked_rows(self) -> np.ndarray:
        """In a stacked split, each selected sample's number within its record."""
        return np.array([int(key.rpartition("_")[2]) for key in self.selected(self.catalog.column("key"))])

    def has(self, key: str) -> np.ndarray:
        """Whether each selected sample has a field."""
        flags = self.catalog.arrow(HAS + key).is_valid().to_numpy()
        is_complete = [key in fragment.complete_keys for fragment in self.fragments]
        return self.selected(flags | np.repeat(is_complete, np.diff(self.catalog.starts)))

    def all_have(self, key: str) -> bool:
        return key not in self.split.partial_keys or bool(self.has(key).all())

    def require_complete(self, keys: Collection[str]) -> None:
        """Refuse to decode a field that `add` has given to only some of the selected samples."""
        for key in sorted(self.split.partial_keys.intersection(keys, self.split.added)):
            if missing := len(self) - int(self.has(key).sum()):
                raise WdsgenError(
                    f"{missing:,} of the {len(self):,} samples of {self} have no {key}. Add it to them, "
                    "leave it out of decode's fields, or select the others with "
                    f"where=lambda s: s[{'has_' + key!r}]."
                )

    def locate(
        self,
        rows: np.ndarray,
        keys: Collection[str] | None = None,
        choices: Choices | None = None,
        *,
        sparing: bool = False,
        by_page: bool = False,
    ) -> Located:
        """What to read for these batch keys, or for all.

        Args:
            choices: Which variant stands for each field. Without them, variants are fields like any other.
            sparing: Prefer fewer bytes to fewer requests.
            by_page: Leave long videos unread, for the column that reads only the pages of a clip.
        """
        found = self._reader.locator.locate(rows, keys)
        if choices and (varied := [records for records in found if records.layout.has_variants]):
            keys = [key for key in self.member_names if not is_variant(key)] if keys is None else keys
            for records in varied:
                choose_variants(records, self.resolution_tag, choices)
        saving = 256 if sparing else _LOCAL_SAVING if self.is_local else _REMOTE_SAVING
        return choose_reads(found, len(rows), keys, saving, by_page)

    def gather(
        self, located: Located, sink: Collator | RawSamples, rows: np.ndarray, fetched: Fetched | None = None
    ) -> None:
        """Read the located samples into the sink's `rows`."""
        sink.use_names(self.member_names)
        self._reader.gatherer.gather(located, sink, rows, fetched)

    def fetch(self, located: Located) -> Fetched | None:
        """The located ranges of a remote set, with as few requests as neighbours allow."""
        return None if self.is_local else fetch_ranges(located.extents(), self.shard_file)

    def read_raw(
        self, rows: np.ndarray, keys: Collection[str] | None = None, *, sparing: bool = False
    ) -> list[dict[str, Any]]:
        """Undecoded samples. A stacked record's row is a sample like any other."""
        located = self.locate(rows, keys, sparing=sparing)
        sink = RawSamples([key.decode() for key in located.keys.tolist()])
        self.gather(located, sink, np.arange(len(rows)), self.fetch(located))
        return sink.samples

    def read_batch(
        self, rows: np.ndarray, options: DecodeOptions, *, only_present: bool = False, sparing: bool = False
    ) -> dict[str, Any]:
        """Decoded arrays, outside any Loader. `only_present` leaves out the fields that no row has."""
        wanted = options.stored_keys(self.member_names.values())
        located = self.locate(rows, wanted, Choices(), sparing=sparing, by_page=bool(options.frames))
        options = replace(options, text_length=options.text_length or self.text_length)
        keys = [key.decode() for key in located.keys.tolist()]
        optional = {key for key, one in self.fields.items() if may_be_absent(one, self.fields)}
        absent = {*self.split.added, *optional} - located.present_keys() if only_present else ()
        names = [name for key, name in self.member_names.items() if key not in absent]
        collator = Collator(options, names, keys, int(located.text_lengths.max()))
        self.gather(located, collator, np.arange(len(rows)), self.fetch(located))
        return {"__key__": keys, "group": located.groups, **collator.finish()}

    def scan(self, keys: Collection[str] | None = None) -> Iterator[dict[str, Any]]:
        """Every selected sample undecoded, in stored order."""
        step = min(max(_SCAN_BYTES * self.split.rows // self.split.size, 1), 8192)
        for first in range(0, len(self), step):
            yield from self.read_raw(self.rows_of(np.arange(first, min(first + step, len(self)))), keys)

    def shard_file(self, number: int) -> ShardFile:
        return self._reader.shard_file(number)

    @property
    def shard_sizes(self) -> list[int]:
        """By the shards' numbers in what `locate` gives."""
        return [shard.size for shard in self._reader.locator.shards]

    @property
    def _reader(self) -> "_Reader":
        # A forked child has the locks of its parent's reader, but not the threads that may hold them.
        readers = vars(self).setdefault("_readers", {})
        return readers.get(os.getpid()) or readers.setdefault(os.getpid(), _Reader(self, self._access))


class _Reader:
    """A table's caches and open files in one process."""

    def __init__(self, table: Table, access: Access) -> None:
        self.locator = locator = Locator(table.root, table.fragments, table.cache, access)
        self._thread = threading.local()
        root, manifest, cache = table.root, table.manifest, table.cache
        files: dict[int, ShardFile] = {}

        # It refers to neither the table nor this reader, so dropping the table closes the files at once.
        def shard_file(number: int) -> ShardFile:
            return files.get(number) or files.setdefault(
                number, ShardFile(root, manifest, locator.shards[number], cache)
            )

        self.shard_file = shard_file
        self._files = OpenFiles(shard_file) if table.is_local else None

    @property
    def gatherer(self) -> Gatherer:
        if not hasattr(self._thread, "gatherer"):
            self._thread.gatherer = Gatherer(self.shard_file, self._files)
        return self._thread.gatherer


def _fixed_size(group: ColumnGroup, key: str, axis: int) -> int | None:
    shape = group.layout.fixed_shapes.get(key)
    return shape[axis] if shape else None


def _lost(table: Table) -> np.ndarray:
    raise WdsgenError(
        f"{table} was pickled, so its `where` cannot be applied to another version. "
        f"Open it again with version={table.manifest.version}."
    )
