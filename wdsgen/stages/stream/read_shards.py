"""URLs to raw samples."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.format.films import SetFilms
from wdsgen.format.meaning import Meaning, are_mixable
from wdsgen.format.tar import decompressed, read_records
from wdsgen.read.choices import chosen_members
from wdsgen.read.dataset import CACHE_SIZE, Dataset, PinnedUrl, table_of
from wdsgen.read.owners import Owners
from wdsgen.read.pending import require_current
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import parse_bytes
from wdsgen.runtime.ranks import find_rank, shared_store
from wdsgen.stages.base import Stage
from wdsgen.stages.order import Place, wrong_order
from wdsgen.stages.samples import FACTS, RawSample, SampleFacts, with_facts
from wdsgen.stages.stream.division import Division
from wdsgen.stages.stream.groups import marked_groups
from wdsgen.storage.blob import open_stream
from wdsgen.storage.cache import Cache
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location, Options, Url
from wdsgen.storage.patterns import expand


class read_shards(Stage):
    """Reads tars in a plain pipeline, from fsspec URLs, brace patterns and globs.

    It yields what webdataset's `tarfile_to_samples` does. It also raises on a cut or malformed tar,
    continues from the same byte after a network fault, and never hands a URL to a shell. Given a `Dataset` in
    place of a URL, it streams that version, with its `where` and `resolution`, and checks every checksum.
    Each rank and worker then reads one run of its samples, with whole groups. A tar whose set has since
    removed samples from it or added values is read through the set's index, so those changes apply.

    Args:
        divide: Whether to divide a Dataset among ranks or workers for which none of webdataset's splitters
            comes straight before this stage. Pass False if each has data of its own, or must read all of it.
            By default a plain list is divided with a warning, and the output of any other stage is refused.
        cache_dir, cache_size: A local folder that keeps what is fetched from remote storage, and its limit.
        max_array_size: The largest tar member to accept.
    """

    stored_name = "read_shards"
    place = Place.READ_SHARDS

    def __init__(
        self,
        *,
        divide: bool | None = None,
        storage_options: Options = None,
        cache_dir: Url | None = None,
        cache_size: int | str = CACHE_SIZE,
        max_array_size: int | str = Limits.max_array_size,
    ) -> None:
        super().__init__()
        self._divide, self._options = None if divide is None else bool(divide), storage_options
        self._rank: tuple[int, int] | None = None
        """The rank and world size of the process that pickled it."""
        self._cache = None if cache_dir is None else Cache(cache_dir, cache_size)
        largest = parse_bytes("max_array_size", max_array_size)
        self._limits = Limits(max_line_size=largest, max_array_size=largest)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no torch.distributed, and its launcher may have set no variables.
        return vars(self) | {"_rank": find_rank(None, None) if shared_store() is not None else self._rank}

    def __call__(self, shards: Iterable[Any] | None = None) -> Iterator[RawSample]:
        if shards is None:
            raise wrong_order(
                "read_shards needs URLs before it, such as from wds.SimpleShardList(dataset.urls)"
            )
        numbers, sets = count(), _SetsOfTars(self._cache)
        division = Division(shards, self._divide, self._rank if _is_spawned_worker() else None)
        for shard in division.shards():
            for stream in self._streams(shard, division, sets):
                yield from marked_groups(stream, numbers)

    def _streams(self, url: Any, division: Division, sets: "_SetsOfTars") -> Iterator[Iterator[RawSample]]:
        """The samples of each tar that a URL names, or of a Dataset."""
        if isinstance(url, Dataset):
            table = table_of(url).with_cache(self._cache or table_of(url).cache)
            return iter([_joined(table, division.share(table))])
        if not isinstance(url, str | os.PathLike):
            raise wrong_order("read_shards takes URLs, so it comes straight after the list of shards")
        tars = expand(url, self._options)
        if isinstance(url, PinnedUrl):
            return map(self._samples, tars)
        return (sets.current(tar, self._samples(tar)) for tar in tars)

    def _samples(self, location: Location) -> Iterator[RawSample]:
        with open_stream(location, self._cache) as stream:
            name, films = str(location), SetFilms(Confined(location.parent.parent), self._cache)
            for record in read_records(decompressed(stream), name, self._limits):
                yield {"__key__": record.key, "__url__": name, **films.with_spans(record.members)}


class _SetsOfTars:
    """Heeds the sets that the tars of one pass belong to."""

    def __init__(self, cache: Cache | None) -> None:
        self._owners = Owners(cache)
        self._met: list[Meaning] = []

    def current(self, tar: Location, stored: Iterator[RawSample]) -> Iterator[RawSample]:
        """The tar's samples as its set has them now, which are mostly the `stored` samples."""
        if (owner := self._owners.of(tar)) is None:
            return stored
        split, number = owner
        if not split.is_whole[number]:
            table = split.samples_in([number])
            return (sample | {"__url__": str(tar)} for sample in _joined(table, range(len(table))))
        if split.meaning not in self._met:
            self._met.append(split.meaning)
        # Only `decode` knows if the values are used. Samples stay as other readers give them where they can.
        if others := [one for one in self._met if not are_mixable(one, split.meaning)]:
            lines = "\n".join(one.to_text() for one in (*others, split.meaning))
            return (with_facts(sample, meaning=lines) for sample in stored)
        return stored


def _is_spawned_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info()) and shared_store() is None


def _left(table: Table, part: range) -> Iterator[tuple[int, RawSample]]:
    """The samples with these numbers, each with its row, but for those that have been erased meanwhile."""

    def read(rows: np.ndarray) -> list[tuple[int, RawSample]]:
        return list(zip(rows.tolist(), table.reader.read_raw(rows), strict=True))

    table.shared.look_for_erasures()
    for rows in table.reader.stretches(part):
        yield from table.read_left(rows, read)


def _joined(table: Table, part: range) -> Iterator[RawSample]:
    """The selected samples with these numbers, with the fields of all column groups."""
    require_current(table, table.schema.fields, if_stored=True)
    scores, url = table.index.added_scores, str(table.root)
    schema = table.schema
    facts = SampleFacts(
        text_length=schema.text_length or 0,
        meaning=Meaning.of(table, table.manifest, schema.fields).to_text(),
        spatial=json.dumps(schema.spatial) if schema.spatial else "",
        is_uncropped=bool(schema.uncropped),
        repeats_padding=schema.repeats_padding,
    )
    has_facts = bool(scores) or facts != SampleFacts()
    for row, sample in _left(table, part):
        sample = chosen_members(sample, table.schema.resolution_tag)
        sample["__url__"] = url
        found = {}
        if scores:
            # Every sample gets every score's name, so that stock stages can collate the samples.
            found = dict.fromkeys(scores, math.nan)
            found |= table.index.scores(scores, np.array([row]))[0]
        if has_facts:
            sample[FACTS] = facts._replace(scores=found)
        yield sample
