"""What a worker of `index` does: read one tar, check its samples, and note where they lie."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from wdsgen.conversion.settings import Settings
from wdsgen.conversion.skipped import Skip, skip
from wdsgen.runtime.errors import DamagedError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.shards.fields import Field
from wdsgen.shards.limits import LARGEST_RECORD
from wdsgen.shards.manifest import Shard
from wdsgen.shards.records import Encoding, Record, make_record
from wdsgen.shards.schema import Schema
from wdsgen.shards.shard import ShardIndex, index_rows
from wdsgen.shards.tar import TarRecord, decompressed
from wdsgen.shards.verify import HashedStream
from wdsgen.sources.base import ROW_BITS
from wdsgen.sources.tar_samples import Usual, peek, records_in, records_of, require_adjacent
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location


class Layout(NamedTuple):
    """What all of a split's samples must be like."""

    usual: Usual
    fields: list[Field]
    stacked: str | None


class Tar(NamedTuple):
    """Asks for a `Scan`. Its notes are the name and the bytes read."""

    name: str
    number: int
    layout: Layout
    cores: int


@dataclass
class Scan:
    indexed: tuple[Shard, pa.Table] | None = None
    """None if the tar has no usable sample."""
    fields: list[Field] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class Scanner:
    def __init__(self, root: Location, settings: Settings) -> None:
        self._root, self._on_error, self._limits = root, settings.on_error, settings.reading.limits

    def layout(self, names: Sequence[str]) -> Layout:
        """From the first usable sample. What is wrong with others is left for their scan to say."""
        usual = peek([self._root / name for name in names], self._limits)
        for name in names:
            with suppress(DamagedError), closing(records_of(self._root / name, self._limits)) as found:
                for _, record in (self._check(name, item, usual) for item in found):
                    if isinstance(record, Record):
                        schema = Schema.like(record, usual.optional, in_place=True)
                        return Layout(usual, list(schema.fields.values()), record.stacked)
        return Layout(usual, [], None)

    def __call__(self, tar: Tar, notify: Notify) -> Scan:
        try:
            return self._scan(tar, notify)
        except DamagedError as error:
            # All of it is left out, or `verify` could never pass the set.
            return Scan(skipped=[skip(tar.number << ROW_BITS, tar.name, error, self._on_error)])

    def _scan(self, tar: Tar, notify: Notify) -> Scan:
        location, usual = self._root / tar.name, tar.layout.usual
        schema, scan, noted = Schema(tar.layout.fields, in_place=True), Scan(), time.monotonic()
        keys = list(schema.fields)
        rows = ShardIndex(keys)
        with open_stream(location) as file:
            if decompressed(file) is not file:
                raise WdsgenError(
                    f"{location} is compressed, so its samples cannot be read in place. "
                    "Use `wdsgen convert`, or unpack it to a plain .tar."
                )
            stream = HashedStream(file)
            records = records_in(stream, location, self._limits)
            # Only image decoders leave the interpreter lock for long enough.
            threads = tar.cores if "image" in keys else 1
            checked = (
                (self._check(tar.name, found, usual) for found in records)
                if threads == 1
                else ordered_map(
                    lambda found: self._check(tar.name, found, usual),
                    records,
                    threads=threads,
                    ahead=4 * threads,
                )
            )
            with closing(checked):
                for position, (found, record) in enumerate(checked, tar.number << ROW_BITS):
                    try:
                        if isinstance(record, WdsgenError):
                            raise record
                        schema.admit(record)
                        data = b"".join(found.pieces)
                        rows.add(index_rows(record, data, found.starts, keys, position), found.offset)
                        scan.counts.update(record.notes)
                    except WdsgenError as error:
                        if self._on_error == "stop" and not usual.fits(found):
                            require_adjacent(location, self._limits)
                        scan.skipped.append(skip(position, f"{tar.name}, {found.key}", error, self._on_error))
                    scan.counts["hidden files ignored"] += found.ignored
                    if time.monotonic() > noted + 0.2:
                        noted = time.monotonic()
                        notify((tar.name, found.offset))
        shard, table = rows.finish(tar.name, stream.size, stream.hash.hexdigest())
        if shard.samples:
            scan.indexed, scan.fields = (shard, table), list(schema.fields.values())
        else:
            scan.counts["tars with no usable sample left out"] += 1
        return scan

    def _check(self, name: str, found: TarRecord, usual: Usual) -> tuple[TarRecord, Record | WdsgenError]:
        try:
            usual.check(found)
            if sum(map(len, found.pieces)) > LARGEST_RECORD:
                raise WdsgenError("it takes over 4 GiB, which is the format's limit")
            encoding = Encoding(limits=self._limits, in_place=True)
            return found, make_record(found.members, found.key, f"{name}, {found.key}", encoding)
        except WdsgenError as error:
            return found, error
