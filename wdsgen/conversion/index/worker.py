"""What a worker of `index` does: read one tar, check its samples, and note where they lie."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field
from wdsgen.codecs.limits import LARGEST_RECORD, Limits
from wdsgen.codecs.optional import targets
from wdsgen.conversion.index_builder import JOB_CHUNK
from wdsgen.format.tar import TarRecord, decompressed
from wdsgen.jobs.receipts import ListedShard, Receipt
from wdsgen.jobs.runner import Slot
from wdsgen.jobs.samples import LazySample, Position, Skip, load_or_skip, skip, unusable
from wdsgen.read.verify import HashedStream
from wdsgen.runtime.errors import DamagedError, WdsgenError
from wdsgen.sources.webdataset.samples import InferredSchema, peek, records_in, records_of, require_adjacent
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location
from wdsgen.write.field_check import FieldCheck, fields_of
from wdsgen.write.records import Record, make_record
from wdsgen.write.sample import Sample
from wdsgen.write.shard import ShardIndex, index_rows


class ExpectedFields(NamedTuple):
    """What all of a split's samples must be like."""

    inferred: InferredSchema
    fields: list[Field]
    stacked: str | None

    @property
    def identity(self) -> tuple[object, ...]:
        """The values that decide a scan's result, in a form whose repr is always the same."""
        return sorted(self.inferred.keys), self.fields, self.stacked


class Scanning(NamedTuple):
    """What all `ScanJob`s share."""

    root: Location
    """The folder that the tars' names start from."""
    on_error: str
    limits: Limits

    def expected(self, names: Sequence[str]) -> ExpectedFields:
        """The fields of the first usable sample of these tars. The jobs report the unusable samples."""
        inferred = peek([self.root / name for name in names], self.limits)
        for name in names:
            with suppress(DamagedError), closing(records_of(self.root / name, self.limits)) as found:
                for _, _, record in self.checked(name, found, inferred):
                    if isinstance(record, Record):
                        fields = {
                            one.key: one for one in (*map(Field, inferred.optional), *fields_of(record))
                        }
                        return ExpectedFields(inferred, list(fields.values()), record.stacked)
        return ExpectedFields(inferred, [], None)

    def checked(
        self, name: str, records: Iterable[TarRecord], inferred: InferredSchema, threads: int = 1
    ) -> Generator[tuple[TarRecord, LazySample, Record | Skip], None, None]:
        """Each record of the tar `name`, with what the codecs find out about it or why it is unusable."""
        options = StoreOptions(limits=self.limits, in_place=True)
        waiting: deque[TarRecord] = deque()

        def samples() -> Iterator[LazySample]:
            for row, found in enumerate(records):
                waiting.append(found)
                yield LazySample(f"{name}, {found.key}", partial(_sample, found, inferred), Position(0, row))

        def check(lazy: LazySample, sample: Sample) -> Record:
            return make_record(sample, sample.name, lazy.origin, options)

        results = load_or_skip(samples(), check, "skip", threads=threads, sample_size=inferred.size)
        with closing(results):
            for lazy, record in results:
                yield waiting.popleft(), lazy, record


def _sample(found: TarRecord, inferred: InferredSchema) -> Sample:
    inferred.check(found)
    if sum(map(len, found.raw)) > LARGEST_RECORD:
        raise WdsgenError("it takes over 4 GiB, which is the format's limit")
    return Sample(found.members, name=found.key)


class ScanJob(NamedTuple):
    """Indexes one tar. Its receipt has no shard if the tar has no usable sample."""

    name: str
    size: int
    split: str
    expected: ExpectedFields
    fingerprint: str

    def run(self, scanning: Scanning, slot: Slot) -> Receipt:
        try:
            return self._scan(scanning, slot)
        except DamagedError as error:
            # The whole tar is left out, or `verify` could never pass the set.
            return Receipt(skipped=[skip(LazySample(self.name, unusable(error)), error, scanning.on_error)])

    def _scan(self, scanning: Scanning, slot: Slot) -> Receipt:
        location, inferred = scanning.root / self.name, self.expected.inferred
        field_check, receipt = FieldCheck(self.expected.fields, is_foreign=True, fills=False), Receipt()
        rows = ShardIndex(field_check.keys)
        with open_stream(location) as file:
            if decompressed(file) is not file:
                raise WdsgenError(
                    f"{location} is compressed, so its samples cannot be read in place. "
                    "Use `wdsgen convert`, or unpack it to a plain .tar."
                )
            stream = HashedStream(file)
            # Only image and video decoders leave the interpreter lock for long enough.
            threads = slot.cores if targets(field_check.keys) else 1
            records = records_in(stream, location, scanning.limits)
            with closing(scanning.checked(self.name, records, inferred, threads)) as checked:
                for found, lazy, record in checked:
                    try:
                        if isinstance(record, Skip):
                            raise WdsgenError(record.cause)
                        field_check.admit(record)
                        record.columns[JOB_CHUNK] = 0
                        data = b"".join(found.raw)
                        own = index_rows(record, data, found.starts, field_check.keys, lazy.position.row)
                        rows.add(own, found.offset)
                        receipt.counts.update(record.notes)
                    except WdsgenError as error:
                        if scanning.on_error == "stop" and not inferred.fits(found):
                            require_adjacent(location, scanning.limits)
                        receipt.skipped.append(skip(lazy, error, scanning.on_error))
                    receipt.counts["hidden files ignored"] += found.ignored
                    slot.note(found.offset / max(self.size, 1))
        shard, table = rows.finish(self.name, stream.size, stream.hash.hexdigest())
        if shard.samples:
            receipt.shards = [ListedShard(self.split, shard, table)]
            receipt.fields = {self.split: list(field_check.seen.values())}
        else:
            receipt.counts["tars with no usable sample left out"] += 1
        return receipt
