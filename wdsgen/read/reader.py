"""Reading a split's samples: locate their bytes, fetch them if they are remote, and gather them."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.optional import may_be_absent
from wdsgen.codecs.variants import is_variant
from wdsgen.codecs.video.spans import is_span_name
from wdsgen.format.manifest import Split
from wdsgen.read.choices import Choices, choose_variants
from wdsgen.read.collate import Collator, DecodeOptions, RawSamples
from wdsgen.read.fetched import Fetched, fetch_ranges
from wdsgen.read.gather import WithFilms
from wdsgen.read.open_shards import OpenShards
from wdsgen.read.reads import Located, choose_reads
from wdsgen.read.schema import Schema
from wdsgen.read.selection import Selection
from wdsgen.runtime.errors import DamagedError

# A further read is worth making if it skips this many unwanted bytes.
_LOCAL_SAVING = 1 << 13
_REMOTE_SAVING = 1 << 16
_SPARING_SAVING = 256

_SCAN_BYTES = 32 << 20
_ROWS_AT_ONCE = 1 << 16


class SampleReader:
    """Reads samples by row. Threads may share it, but it has locks and open files, so processes may not."""

    def __init__(self, split: Split, schema: Schema, selection: Selection, shards: OpenShards) -> None:
        self._split, self._schema, self._selection, self._shards = split, schema, selection, shards
        self._locator, self.shard_file, self._is_local = shards.locator, shards.shard_file, shards.is_local
        self._saving = _LOCAL_SAVING if shards.is_local else _REMOTE_SAVING
        self._span_keys = {key for key, name in schema.member_names.items() if is_span_name(name)}

    @property
    def shard_sizes(self) -> list[int]:
        """Each shard's size in bytes, by the shard numbers that `locate` gives."""
        return [shard.size for shard in self._locator.shards]

    def locate(
        self,
        rows: np.ndarray,
        keys: Collection[str] | None = None,
        choices: Choices | None = None,
        *,
        sparing: bool = False,
        by_page: bool = False,
    ) -> Located:
        """The byte ranges to read for these batch keys, or for all keys.

        Args:
            choices: Which variant stands for each field. Without choices, variants are fields like any other.
            sparing: Prefer fewer bytes to fewer requests.
            by_page: Leave long videos unread, because their column reads only the pages of a clip.
        """
        found = self._locator.locate(rows, keys)
        if choices and (varied := [records for records in found if records.layout.has_variants]):
            if keys is None:
                keys = [key for key in self._schema.member_names if not is_variant(key)]
            for records in varied:
                choose_variants(records, self._schema.resolution_tag, choices)
        saving = _SPARING_SAVING if sparing else self._saving
        return choose_reads(found, len(rows), keys, saving, by_page)

    def checksums(self, rows: np.ndarray, key: str) -> np.ndarray:
        """The checksum of each row's member for this batch key, or 0 if the index has none."""
        found = np.zeros(len(rows), np.uint64)
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            for layout, places, locations in self._locator.locate(rows[first : first + _ROWS_AT_ONCE], [key]):
                if key in layout.keys and layout.has_full_index:
                    number = layout.keys.index(key)
                    has_key = locations["start"][:, number] > 0
                    found[first + places[has_key]] = locations["member_checksum"][has_key, number]
        return found

    def is_replaced(self, rows: np.ndarray, key: str) -> bool:
        """Whether any of these rows has this field from a later record than its first."""
        later = [one for one in self._locator.locate(rows, [key]) if not one.layout.key_size]
        return any(one.locations["start"][:, one.layout.keys.index(key)].any() for one in later)

    def fetch(self, located: Located) -> Fetched | None:
        """Download the located ranges, merging neighbours into one request. None for a local set."""
        return None if self._is_local else fetch_ranges(located.extents(), self.shard_file)

    def gather(
        self, located: Located, sink: Collator | RawSamples, rows: np.ndarray, fetched: Fetched | None = None
    ) -> None:
        """Read the located samples into the sink's `rows`."""
        if b"" in located.keys.tolist():
            raise DamagedError("A sample has been erased since its set was opened. Open the set again.")
        sink.use_names(self._schema.member_names)
        target = WithFilms(sink, self._span_keys, self._shards.films) if self._span_keys else sink
        self._shards.gatherer.gather(located, target, rows, fetched)

    def read_raw(
        self,
        rows: np.ndarray,
        keys: Collection[str] | None = None,
        *,
        sparing: bool = False,
        by_page: bool = False,
    ) -> list[dict[str, Any]]:
        """Undecoded samples. Each row of a stacked record is a sample like any other."""
        located = self.locate(rows, keys, sparing=sparing, by_page=by_page)
        sink = RawSamples([key.decode() for key in located.keys.tolist()])
        self.gather(located, sink, np.arange(len(rows)), self.fetch(located))
        return sink.samples

    def read_batch(
        self, rows: np.ndarray, options: DecodeOptions, *, only_present: bool = False, sparing: bool = False
    ) -> dict[str, Any]:
        """A decoded batch, without a Loader. `only_present` leaves out optional fields that no row has."""
        schema = self._schema
        wanted = options.stored_keys(schema.member_names.values())
        located = self.locate(rows, wanted, Choices(), sparing=sparing, by_page=bool(options.frames))
        options = replace(options, text_length=options.text_length or schema.text_length)
        options = replace(options, repeats_padding=schema.repeats_padding)
        keys = [key.decode() for key in located.keys.tolist()]
        optional = {key for key, field in schema.fields.items() if may_be_absent(field, schema.fields)}
        absent = {*self._split.added, *optional} - located.present_keys() if only_present else ()
        names = [name for key, name in schema.member_names.items() if key not in absent]
        collator = Collator(options, names, keys, int(located.text_lengths.max()))
        self.gather(located, collator, np.arange(len(rows)), self.fetch(located))
        return {"__key__": keys, "group": located.groups, **collator.finish()}

    def scan(
        self, keys: Collection[str] | None = None, part: range | None = None
    ) -> Iterator[dict[str, Any]]:
        """Every selected sample, or those with the numbers in `part`, undecoded and in stored order."""
        for rows in self.stretches(part):
            yield from self.read_raw(rows, keys)

    def stretches(self, part: range | None = None) -> Iterator[np.ndarray]:
        """The rows that `scan` reads, as many at a time as are worth one read."""
        start, stop = (0, self._selection.samples) if part is None else (part.start, part.stop)
        step = min(max(_SCAN_BYTES * self._split.rows // self._split.size, 1), 8192)
        for first in range(start, stop, step):
            yield self._selection.rows_of(np.arange(first, min(first + step, stop)))
