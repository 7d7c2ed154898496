"""URLs to raw samples."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, groupby
from typing import Any

import numpy as np

from wdsgen.codecs.fields import GROUP
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.variants import chosen_members
from wdsgen.format.tar import decompressed, read_records
from wdsgen.read.dataset import CACHE_SIZE, Dataset, table_of
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import parse_bytes
from wdsgen.stages.base import SCORES, TEXT_LENGTH, Stage, wrong_order
from wdsgen.storage.blob import open_stream
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location, Options, Url
from wdsgen.storage.patterns import expand

MEMBERSHIP = "__membership__"
"""On a grouped sample: a number for this reading of its group, and the group's size."""


class read_shards(Stage):
    """Reads tars in a plain pipeline, from fsspec URLs, brace patterns and globs.

    It yields what webdataset's `tarfile_to_samples` does. Unlike that, it raises on a cut or malformed tar,
    continues from the same byte after a network fault, and never hands a URL to a shell. Given a `Dataset` in
    place of a URL, it streams that version, with its `where` and `resolution`, and checks every checksum.

    Args:
        cache_dir, cache_size: A local folder that keeps what is fetched from remote storage, and its limit.
        max_array_size: The largest tar member to accept.
    """

    stored_name = "read_shards"

    def __init__(
        self,
        *,
        storage_options: Options = None,
        cache_dir: Url | None = None,
        cache_size: int | str = CACHE_SIZE,
        max_array_size: int | str = Limits.max_array_size,
    ) -> None:
        super().__init__()
        self._options = storage_options
        self._cache = None if cache_dir is None else Cache(cache_dir, cache_size)
        self._limits = Limits(max_array_size=parse_bytes("max_array_size", max_array_size))

    def __call__(self, shards: Iterable[Any] | None = None) -> Iterator[dict[str, Any]]:
        if shards is None:
            raise wrong_order(
                "read_shards needs URLs before it, such as from wds.SimpleShardList(dataset.urls)"
            )
        numbers = count()
        for shard in [shards] if isinstance(shards, str | os.PathLike | Dataset) else shards:
            for stream in self._streams(shard.get("url") if isinstance(shard, Mapping) else shard):
                for group, samples in groupby(stream, lambda sample: sample.get(GROUP)):
                    if group is None:
                        yield from samples
                        continue
                    # With this, a batching stage can put the group together again after a shuffle.
                    members, number = list(samples), next(numbers)
                    yield from (member | {MEMBERSHIP: (number, len(members))} for member in members)

    def _streams(self, url: Any) -> Iterator[Iterator[dict[str, Any]]]:
        if isinstance(url, Dataset):
            table = table_of(url)
            return iter([_joined(table.with_cache(self._cache) if self._cache else table)])
        if not isinstance(url, str | os.PathLike):
            raise wrong_order("read_shards takes URLs, so it comes straight after the list of shards")
        return map(self._samples, expand(url, self._options))

    def _samples(self, location: Location) -> Iterator[dict[str, Any]]:
        with open_stream(location, self._cache) as stream:
            name = str(location)
            for record in read_records(decompressed(stream), name, self._limits):
                yield {"__key__": record.key, "__url__": name, **record.members}


def _joined(table: Table) -> Iterator[dict[str, Any]]:
    """The selected samples of one version, with the fields of all column groups."""
    scores, url = table.index.added_scores, str(table.root)
    padding = {TEXT_LENGTH: table.schema.text_length} if table.schema.text_length else {}
    for number, sample in enumerate(table.reader.scan()):
        added = {SCORES: table.index.scores(scores, table.rows_of(np.array([number])))[0]} if scores else {}
        chosen = (
            chosen_members(sample, table.schema.resolution_tag) if table.schema.resolution_tag else sample
        )
        yield chosen | {"__url__": url} | padding | added
