"""What a worker does: look at a split's first sample, and turn a job into shards."""

import re
import unicodedata
from base64 import b32encode
from bisect import bisect
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from wdsgen.codecs.fields import Field
from wdsgen.conversion.jobs import ShardJob
from wdsgen.conversion.progress import share_noter
from wdsgen.conversion.receipts import Receipt, write_receipt
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.skipped import Skip, skip
from wdsgen.conversion.spool import Spool
from wdsgen.format.manifest import WORK
from wdsgen.plan.hashing import derive
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.sources.base import InputChunk, LazySample, SetInfo, Source
from wdsgen.storage.location import Location
from wdsgen.storage.scratch import Scratch
from wdsgen.write.destination import shard_name
from wdsgen.write.records import Record, StoreOptions, make_record
from wdsgen.write.schema import Schema
from wdsgen.write.shard import ShardWriter, index_rows

_MOST_THREADS = 16
_SLUG = 24


class ProbeRequest(NamedTuple):
    """Asks for the fields of the first usable sample among these chunks, and for the source's info."""

    chunks: Sequence[InputChunk]


class ProbeResult(NamedTuple):
    fields: list[Field]
    """Empty if no sample was usable."""
    stacked: str | None
    info: SetInfo


class ConvertRequest(NamedTuple):
    """Asks for a job's shards and receipt."""

    job: ShardJob
    fields: list[Field]
    fingerprint: str
    cores: int

    @property
    def size(self) -> int:
        return self.job.size


@dataclass
class Converter:
    source: Source
    settings: Settings
    dest: Location

    def __call__(self, task: ProbeRequest | ConvertRequest, notify: Notify) -> Any:
        return self._probe(task.chunks) if isinstance(task, ProbeRequest) else self._convert(task, notify)

    def _probe(self, chunks: Sequence[InputChunk]) -> ProbeResult:
        with closing(self._records(chunks, threads=1, batch_size=1)) as records:
            for _, record in records:
                if isinstance(record, Record):
                    fields = Schema.like(record, self.source.optional).fields
                    return ProbeResult(list(fields.values()), record.stacked, self.source.info())
        return ProbeResult([], None, self.source.info())

    def _convert(self, task: ConvertRequest, notify: Notify) -> None:
        job, settings, staging = task.job, self.settings, self.dest / WORK
        receipt = Receipt(tolerance=settings.tolerance)
        keys = list(Schema(task.fields).fields)
        with closing(Scratch(staging)) as scratch:
            spool = Spool(scratch)
            self._gather(task, keys, spool, receipt, notify)
            for split in receipt.fields:
                seed = settings.seed if settings.shuffle and split == "train" else None
                shards = spool.shards(split, job.shards, settings.shard_size, seed)
                for number, records in enumerate(shards, job.first_shard):
                    name = shard_name(split, number)
                    with (self.dest / name).create(staging) as out:
                        writer = ShardWriter(out, keys)
                        for data, rows in records:
                            writer.add(data, rows)
                        receipt.shards.append((split, *writer.finish(name)))
        write_receipt(staging, task.fingerprint, receipt)

    def _gather(
        self, task: ConvertRequest, keys: list[str], spool: Spool, receipt: Receipt, notify: Notify
    ) -> None:
        job, expected, note = task.job, Schema(task.fields), share_noter(task, notify)
        samples = max(job.samples, 1)
        sample_size = max(job.size // samples, 1)
        # Threads help where the interpreter lock is free: in image decoders, large copies and the network.
        threads = min(task.cores, _MOST_THREADS) if "image" in keys or sample_size > 1 << 16 else 1
        threads = threads if self.source.root.is_local else _MOST_THREADS
        batch_size = min(max((1 << 20) // sample_size, 1), 16)
        seen: dict[str, Schema] = {}
        with closing(
            self._records(job.chunks, 1 if self.source.runs_models else threads, batch_size)
        ) as records:
            for done, (lazy, record) in enumerate(records):
                note(done / samples)
                if isinstance(record, Skip):
                    receipt.skipped.append(record)
                    continue
                try:
                    expected.admit(record)
                    data, starts = record.packed()
                    rows = index_rows(record, data, starts, keys, lazy.position)
                except WdsgenError as error:
                    receipt.skipped.append(self._skip(lazy, error))
                    continue
                split = self._split(job, record, lazy)
                if split not in seen:
                    seen[split] = Schema.like(record)
                seen[split].admit(record)
                spool.add(split, record, lazy.position, data, rows)
                if record.notes:
                    receipt.counts.update(record.notes)
        receipt.fields = {split: list(seen[split].fields.values()) for split in sorted(seen)}

    def _records(
        self, chunks: Sequence[InputChunk], threads: int, batch_size: int
    ) -> Generator[tuple[LazySample, Record | Skip], None, None]:
        settings = self.settings
        image_format = settings.image_format or self.source.image_format
        encoding = StoreOptions(settings.dtype, image_format, settings.max_side, settings.reading.limits)

        def record_of(lazy: LazySample) -> tuple[LazySample, Record | Skip]:
            try:
                sample = lazy.load()
                record = make_record(sample, _key(sample.get("__key__"), lazy.origin), lazy.origin, encoding)
            except StorageError:
                raise
            except WdsgenError as error:
                return lazy, self._skip(lazy, error)
            record.origins = list(map(_printable, record.origins))
            record.notes += sample.get("__notes__", ())
            return lazy, record

        samples = iter(self.source.samples(chunks))
        if threads == 1:
            yield from map(record_of, samples)
            return
        batches: Iterator[list[LazySample]] = iter(lambda: list(islice(samples, batch_size)), [])
        results = ordered_map(
            lambda some: list(map(record_of, some)), batches, threads=threads, ahead=2 * threads
        )
        with closing(results):
            for result in results:
                yield from result

    def _skip(self, lazy: LazySample, error: WdsgenError) -> Skip:
        return skip(lazy.position, _printable(lazy.origin), error, self.settings.on_error)

    def _split(self, job: ShardJob, record: Record, lazy: LazySample) -> str:
        shares = self.settings.split
        if not shares or job.split != "train":
            return job.split
        names = sorted(name for name in shares if shares[name])
        draw = derive("split", _printable(lazy.origin) if record.group is None else record.group) / 2**64
        return names[min(bisect(list(accumulate(shares[name] for name in names)), draw), len(names) - 1)]


def _printable(origin: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return origin if origin.isascii() else origin.encode("utf-8", "backslashreplace").decode()


def _key(hint: Any, origin: str) -> str:
    """Readable at its start, and unique by 80 bits of the origin's hash."""
    code = b32encode(xxh3_128_digest(origin.encode("utf-8", "backslashreplace"))[:10]).decode().lower()
    text = unicodedata.normalize("NFKD", str(hint or "")).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9]+", "-", text)[-_SLUG:].strip("-")
    return f"{slug}-{code}" if slug else code
