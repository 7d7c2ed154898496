"""URLs to raw samples."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, groupby
from typing import Any

from wdsgen.codecs.fields import GROUP
from wdsgen.codecs.limits import Limits
from wdsgen.format.tar import decompressed, read_records
from wdsgen.read.dataset import CACHE_SIZE
from wdsgen.runtime.arguments import parse_bytes
from wdsgen.stages.base import Stage, wrong_order
from wdsgen.storage.blob import open_stream
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location, Options, Url
from wdsgen.storage.patterns import expand

MEMBERSHIP = "__membership__"
"""On a grouped sample: a number for this reading of its group, and the group's size."""


class read_shards(Stage):
    """Reads tars in a plain pipeline, from fsspec URLs, brace patterns and globs.

    It yields what webdataset's `tarfile_to_samples` does, but raises on a cut or malformed tar, goes on
    from the same byte after a network fault, and never hands a URL to a shell.

    Args:
        cache_dir: Keeps what is fetched from remote storage, up to `cache_size`.
        max_array_size: The largest member to accept.
    """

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
        for shard in [shards] if isinstance(shards, str | os.PathLike) else shards:
            url = shard.get("url") if isinstance(shard, Mapping) else shard
            if not isinstance(url, str | os.PathLike):
                raise wrong_order("read_shards takes URLs, so it comes straight after the list of shards")
            for location in expand(url, self._options):
                for group, samples in groupby(self._samples(location), lambda sample: sample.get(GROUP)):
                    if group is None:
                        yield from samples
                        continue
                    # With this, a batching stage can put the group together again after a shuffle.
                    members, number = list(samples), next(numbers)
                    yield from (member | {MEMBERSHIP: (number, len(members))} for member in members)

    def _samples(self, location: Location) -> Iterator[dict[str, Any]]:
        with open_stream(location, self._cache) as stream:
            name = str(location)
            for record in read_records(decompressed(stream), name, self._limits):
                yield {"__key__": record.key, "__url__": name, **record.members}
