"""What a worker of `index` does: read one tar, check its samples, and note where they lie."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field
from wdsgen.codecs.limits import LARGEST_RECORD
from wdsgen.codecs.optional import targets
from wdsgen.conversion.cutting import BYTES_IN_FLIGHT
from wdsgen.conversion.settings import Settings
from wdsgen.format.tar import TarRecord, decompressed
from wdsgen.jobs.receipts import Receipt, write_receipt
from wdsgen.jobs.runner import share_noter
from wdsgen.jobs.skipped import skip
from wdsgen.read.verify import HashedStream
from wdsgen.runtime.errors import DamagedError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.sources.webdataset.samples import InferredSchema, peek, records_in, records_of, require_adjacent
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location
from wdsgen.write.records import Record, make_record
from wdsgen.write.schema import Schema, fields_of
from wdsgen.write.shard import ShardIndex, index_rows


class ExpectedFields(NamedTuple):
    """What all of a split's samples must be like."""

    inferred: InferredSchema
    fields: list[Field]
    stacked: str | None

    @property
    def identity(self) -> tuple[object, ...]:
        """All of it that bears on a scan, in values whose repr is always the same."""
        return sorted(self.inferred.keys), self.fields, self.stacked


class ScanRequest(NamedTuple):
    """Asks for a receipt, which has no shard if the tar has no usable sample."""

    name: str
    size: int
    split: str
    expected: ExpectedFields
    fingerprint: str
    cores: int = 1


class Scanner:
    def __init__(self, root: Location, settings: Settings, receipts: Location) -> None:
        self._root, self._on_error, self._limits = root, settings.on_error, settings.reading.limits
        self._receipts, self._tolerance = receipts, settings.tolerance

    def expected(self, names: Sequence[str]) -> ExpectedFields:
        """From the first usable sample. What is wrong with others is left for their scan to say."""
        inferred = peek([self._root / name for name in names], self._limits)
        for name in names:
            with suppress(DamagedError), closing(records_of(self._root / name, self._limits)) as found:
                for _, record in (self._check(name, item, inferred) for item in found):
                    if isinstance(record, Record):
                        fields = {
                            one.key: one for one in (*map(Field, inferred.optional), *fields_of(record))
                        }
                        return ExpectedFields(inferred, list(fields.values()), record.stacked)
        return ExpectedFields(inferred, [], None)

    def __call__(self, tar: ScanRequest, notify: Notify) -> None:
        try:
            receipt = self._scan(tar, notify)
        except DamagedError as error:
            # All of it is left out, or `verify` could never pass the set.
            receipt = Receipt(skipped=[skip(0, tar.name, error, self._on_error)])
        receipt.tolerance = self._tolerance
        write_receipt(self._receipts, tar.fingerprint, receipt)

    def _scan(self, tar: ScanRequest, notify: Notify) -> Receipt:
        location, inferred = self._root / tar.name, tar.expected.inferred
        schema, receipt, note = (
            Schema(tar.expected.fields, is_foreign=True, fills=False),
            Receipt(),
            share_noter(tar, notify),
        )
        keys = schema.keys
        rows = ShardIndex(keys)
        with open_stream(location) as file:
            if decompressed(file) is not file:
                raise WdsgenError(
                    f"{location} is compressed, so its samples cannot be read in place. "
                    "Use `wdsgen convert`, or unpack it to a plain .tar."
                )
            stream = HashedStream(file)
            records = records_in(stream, location, self._limits)
            # Only image and video decoders leave the interpreter lock for long enough.
            threads = tar.cores if targets(keys) and tar.cores > 1 else 0
            check = partial(self._check, tar.name, inferred=inferred)
            least = BYTES_IN_FLIGHT / max(4 * threads, 1)
            checked = ordered_map(
                check,
                records,
                threads=threads,
                ahead=BYTES_IN_FLIGHT,
                weigh=lambda one: max(sum(map(len, one.raw)), least),
            )
            with closing(checked):
                for position, (found, record) in enumerate(checked):
                    try:
                        if isinstance(record, WdsgenError):
                            raise record
                        schema.admit(record)
                        data = b"".join(found.raw)
                        rows.add(index_rows(record, data, found.starts, keys, position), found.offset)
                        receipt.counts.update(record.notes)
                    except WdsgenError as error:
                        if self._on_error == "stop" and not inferred.fits(found):
                            require_adjacent(location, self._limits)
                        receipt.skipped.append(
                            skip(position, f"{tar.name}, {found.key}", error, self._on_error)
                        )
                    receipt.counts["hidden files ignored"] += found.ignored
                    note(found.offset / max(tar.size, 1))
        shard, table = rows.finish(tar.name, stream.size, stream.hash.hexdigest())
        if shard.samples:
            receipt.shards = [(tar.split, shard, table)]
            receipt.fields = {tar.split: list(schema.seen.values())}
        else:
            receipt.counts["tars with no usable sample left out"] += 1
        return receipt

    def _check(
        self, name: str, found: TarRecord, inferred: InferredSchema
    ) -> tuple[TarRecord, Record | WdsgenError]:
        try:
            inferred.check(found)
            if sum(map(len, found.raw)) > LARGEST_RECORD:
                raise WdsgenError("it takes over 4 GiB, which is the format's limit")
            encoding = StoreOptions(limits=self._limits, in_place=True)
            return found, make_record(found.members, found.key, f"{name}, {found.key}", encoding)
        except WdsgenError as error:
            return found, error
