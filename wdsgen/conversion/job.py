"""What a worker does: look at a split's first sample, and turn a unit into shards."""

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

from wdsgen.conversion.receipts import Receipt, write_receipt
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.skipped import Skip, skip
from wdsgen.conversion.spool import Spool
from wdsgen.conversion.units import Unit
from wdsgen.conversion.work import share_noter
from wdsgen.plan.hashing import derive
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.shards.destination import shard_name
from wdsgen.shards.fields import Field
from wdsgen.shards.manifest import WORK
from wdsgen.shards.records import Encoding, Record, make_record
from wdsgen.shards.schema import Schema
from wdsgen.shards.shard import ShardWriter, index_rows
from wdsgen.sources.base import Facts, Lead, Piece, Source
from wdsgen.storage.location import Location
from wdsgen.storage.scratch import Scratch

_MOST_THREADS = 16
_SLUG = 24


class Probe(NamedTuple):
    """Asks for the fields of the first usable sample among these pieces, and for the source's facts."""

    pieces: Sequence[Piece]


class Finding(NamedTuple):
    fields: list[Field]
    """Empty if no sample was usable."""
    stacked: str | None
    facts: Facts


class Task(NamedTuple):
    """Asks for a unit's shards and receipt."""

    unit: Unit
    fields: list[Field]
    fingerprint: str
    cores: int

    @property
    def size(self) -> int:
        return self.unit.size


@dataclass
class Job:
    source: Source
    settings: Settings
    dest: Location

    def __call__(self, task: Probe | Task, notify: Notify) -> Any:
        return self._probe(task.pieces) if isinstance(task, Probe) else self._convert(task, notify)

    def _probe(self, pieces: Sequence[Piece]) -> Finding:
        with closing(self._records(pieces, threads=1, chunk=1)) as records:
            for _, record in records:
                if isinstance(record, Record):
                    fields = Schema.like(record, self.source.optional).fields
                    return Finding(list(fields.values()), record.stacked, self.source.facts())
        return Finding([], None, self.source.facts())

    def _convert(self, task: Task, notify: Notify) -> None:
        unit, settings, staging = task.unit, self.settings, self.dest / WORK
        receipt = Receipt(tolerance=settings.tolerance)
        keys = list(Schema(task.fields).fields)
        with closing(Scratch(staging)) as scratch:
            spool = Spool(scratch)
            self._gather(task, keys, spool, receipt, notify)
            for split in receipt.fields:
                seed = settings.seed if settings.shuffle and split == "train" else None
                shards = spool.shards(split, unit.shards, settings.shard_size, seed)
                for number, records in enumerate(shards, unit.first_shard):
                    name = shard_name(split, number)
                    with (self.dest / name).create(staging) as out:
                        writer = ShardWriter(out, keys)
                        for data, rows in records:
                            writer.add(data, rows)
                        receipt.shards.append((split, *writer.finish(name)))
        write_receipt(staging, task.fingerprint, receipt)

    def _gather(self, task: Task, keys: list[str], spool: Spool, receipt: Receipt, notify: Notify) -> None:
        unit, expected, note = task.unit, Schema(task.fields), share_noter(task, notify)
        samples = max(unit.samples, 1)
        sample_size = max(unit.size // samples, 1)
        # Threads help where the interpreter lock is free: in image decoders, large copies and the network.
        threads = min(task.cores, _MOST_THREADS) if "image" in keys or sample_size > 1 << 16 else 1
        threads = threads if self.source.root.is_local else _MOST_THREADS
        chunk = min(max((1 << 20) // sample_size, 1), 16)
        seen: dict[str, Schema] = {}
        with closing(self._records(unit.pieces, 1 if self.source.runs_models else threads, chunk)) as records:
            for done, (lead, record) in enumerate(records):
                note(done / samples)
                if isinstance(record, Skip):
                    receipt.skipped.append(record)
                    continue
                try:
                    expected.admit(record)
                    data, starts = record.packed()
                    rows = index_rows(record, data, starts, keys, lead.position)
                except WdsgenError as error:
                    receipt.skipped.append(self._skip(lead, error))
                    continue
                split = self._split(unit, record, lead)
                if split not in seen:
                    seen[split] = Schema.like(record)
                seen[split].admit(record)
                spool.add(split, record, lead.position, data, rows)
                if record.notes:
                    receipt.counts.update(record.notes)
        receipt.fields = {split: list(seen[split].fields.values()) for split in sorted(seen)}

    def _records(
        self, pieces: Sequence[Piece], threads: int, chunk: int
    ) -> Generator[tuple[Lead, Record | Skip], None, None]:
        settings = self.settings
        image_format = settings.image_format or self.source.image_format
        encoding = Encoding(settings.dtype, image_format, settings.max_side, settings.reading.limits)

        def record_of(lead: Lead) -> tuple[Lead, Record | Skip]:
            try:
                sample = lead.load()
                record = make_record(sample, _key(sample.get("__key__"), lead.origin), lead.origin, encoding)
            except StorageError:
                raise
            except WdsgenError as error:
                return lead, self._skip(lead, error)
            record.origins = list(map(_printable, record.origins))
            record.notes += sample.get("__notes__", ())
            return lead, record

        leads = iter(self.source.leads(pieces))
        if threads == 1:
            yield from map(record_of, leads)
            return
        chunks: Iterator[list[Lead]] = iter(lambda: list(islice(leads, chunk)), [])
        results = ordered_map(
            lambda some: list(map(record_of, some)), chunks, threads=threads, ahead=2 * threads
        )
        with closing(results):
            for result in results:
                yield from result

    def _skip(self, lead: Lead, error: WdsgenError) -> Skip:
        return skip(lead.position, _printable(lead.origin), error, self.settings.on_error)

    def _split(self, unit: Unit, record: Record, lead: Lead) -> str:
        shares = self.settings.split
        if not shares or unit.split != "train":
            return unit.split
        names = sorted(name for name in shares if shares[name])
        draw = derive("split", _printable(lead.origin) if record.group is None else record.group) / 2**64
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
