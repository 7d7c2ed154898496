"""What a worker of a conversion does: look at a split's first sample, divide chunks, and write shards."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import Field
from wdsgen.codecs.optional import targets
from wdsgen.conversion.cutting import ShardJob, is_shuffled, threads_for
from wdsgen.conversion.divide.files import job_samples
from wdsgen.conversion.divide.worker import Divider, DivideRequest
from wdsgen.conversion.hashes import CONTENT, value_hash, with_columns
from wdsgen.conversion.keys import key_of, printable, split_for
from wdsgen.conversion.model_source import ModelSource, input_column
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.spool import Spool
from wdsgen.conversion.update.reuse import Reuse, carry_additions, with_outputs
from wdsgen.format.paths import HOME
from wdsgen.jobs.receipts import Receipt, write_receipt
from wdsgen.jobs.runner import share_noter
from wdsgen.jobs.skipped import Skip, skip
from wdsgen.read.table import Table
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.sources.base import LEFT_OUT, PREFERRED, ROW_BITS, InputChunk, LazySample, Sample, SetInfo, Source
from wdsgen.storage.location import Location
from wdsgen.storage.scratch import Scratch
from wdsgen.write.records import Record, make_record
from wdsgen.write.schema import Schema, fields_of
from wdsgen.write.shard import index_rows, write_shard

MOST_THREADS = 16

Wanted = Mapping[int, Reuse] | None
"""In an update, the samples to write, by their positions among a request's chunks. None is all."""


class ProbeRequest(NamedTuple):
    """Asks for the fields of the first usable sample among these chunks, and for the source's info."""

    chunks: Sequence[InputChunk]
    wanted: Wanted


class ProbeResult(NamedTuple):
    fields: list[Field]
    """Empty if no sample was usable."""
    stacked: str | None
    info: SetInfo


class ConvertRequest(NamedTuple):
    """Asks for a job's shards and receipt."""

    job: ShardJob
    wanted: Wanted
    fields: list[Field]
    optional: Sequence[str]
    """The batch keys that a sample may lack."""
    fingerprint: str
    cores: int

    @property
    def size(self) -> int:
        return self.job.size


class Workspace(NamedTuple):
    """Where a conversion puts its files."""

    root: Location
    receipts: Location
    folders: Mapping[str, str]
    """For each split's shards and index."""

    @property
    def parts(self) -> Location:
        """It goes with the receipts, after the commit."""
        return self.receipts / "parts"


@dataclass
class Converter:
    source: Source
    settings: Settings
    workspace: Workspace
    content_basis: str | None
    """Goes into each sample's hash. None keeps the hashes that the samples come with."""
    old: Mapping[str, Table] = field(default_factory=dict)
    """In an update, the set's splits."""

    def __call__(self, request: ProbeRequest | DivideRequest | ConvertRequest, notify: Notify) -> Any:
        if isinstance(request, DivideRequest):
            return Divider(self.source, self.settings, self.workspace.parts)(request, notify)
        return self._probe(request) if isinstance(request, ProbeRequest) else self._convert(request, notify)

    def _probe(self, request: ProbeRequest) -> ProbeResult:
        with closing(
            self._records(request.chunks, request.wanted, threads=1, batch_size=1, is_probe=True)
        ) as records:
            record = next((record for _, record in records if isinstance(record, Record)), None)
        if record is None:
            return ProbeResult([], None, self.source.info())
        return ProbeResult(fields_of(record, self.source.optional), record.stacked, self.source.info())

    def _convert(self, request: ConvertRequest, notify: Notify) -> None:
        job, settings, (root, receipts, folders) = request.job, self.settings, self.workspace
        receipt = Receipt(chunk_samples=[0] * len(job.chunks), tolerance=settings.tolerance)
        with closing(Scratch(root / HOME)) as scratch:
            spool = Spool(scratch)
            schemas = self._fill(spool, request, receipt, notify)
            for split, schema in sorted(schemas.items()):
                receipt.fields[split] = list(schema.seen.values())
                seed = settings.seed if is_shuffled(split, settings) else None
                for records in spool.shards(split, job.shards, settings.shard_size, seed):
                    receipt.shards.append((split, *write_shard(root, folders[split], schema.keys, records)))
        write_receipt(receipts, request.fingerprint, receipt)

    def _fill(
        self, spool: Spool, request: ConvertRequest, receipt: Receipt, notify: Notify
    ) -> dict[str, Schema]:
        """Check the job's samples and put them in the spool. Returns the fields that each split got."""
        job, note = request.job, share_noter(request, notify)
        schemas: dict[str, Schema] = {}
        samples = max(job.samples, 1)
        sample_size = max(job.size // samples, 1)
        # Threads help where the interpreter lock is free: in image decoders, large copies and the network.
        is_heavy = sample_size > 1 << 16 or bool(targets([one.key for one in request.fields]))
        threads = min(request.cores, MOST_THREADS) if is_heavy else 1
        threads = 1 if self.source.runs_models else threads if self.source.root.is_local else MOST_THREADS
        threads = threads_for(sample_size, threads)
        batch_size = min(max((1 << 20) // sample_size, 1), 16)
        halves: dict[int, tuple[str, int, str]] = {}
        with closing(self._records(job.chunks, request.wanted, threads, batch_size)) as records:
            for done, (lazy, record) in enumerate(records):
                note(done / samples)
                if isinstance(record, list):
                    receipt.counts.update(record)
                    continue
                receipt.chunk_samples[lazy.position >> ROW_BITS] += (
                    1 if isinstance(record, Skip) else len(record.origins)
                )
                if isinstance(record, Skip):
                    receipt.skipped.append(record)
                    continue
                split = split_for(job.split, self.settings.split, lazy.origin, record.group)
                schema = schemas.get(split) or Schema(request.fields, request.optional)
                try:
                    schema.admit(record)
                    data, starts = record.packed()
                    rows = index_rows(record, data, starts, schema.keys, lazy.position)
                except WdsgenError as error:
                    receipt.skipped.append(self._skip(lazy, error))
                    continue
                schemas[split] = schema
                spool.add(split, record, lazy.position, data, rows)
                if record.notes:
                    receipt.counts.update(record.notes)
                pair = record.group if PREFERRED in record.columns else None
                if pair is not None and not halves.pop(pair, None):
                    halves[pair] = (split, lazy.position, printable(lazy.origin))
        # A trainer can do nothing with half of a preference pair.
        for pair, (split, position, origin) in halves.items():
            spool.discard(split, pair)
            receipt.skipped.append(Skip(position, origin, "the other sample of its pair is unusable"))
        return {split: schema for split, schema in schemas.items() if spool.has(split)}

    def _records(
        self,
        chunks: Sequence[InputChunk],
        wanted: Wanted,
        threads: int,
        batch_size: int,
        is_probe: bool = False,
    ) -> Generator[tuple[LazySample, Record | Skip | list[str]], None, None]:
        """For a sample that its source leaves out, it gives what the summary should count."""
        settings = self.settings
        image_format = settings.image_format or self.source.image_format
        options = StoreOptions(
            settings.dtype,
            image_format,
            settings.max_side,
            settings.reading.limits,
            keep_metadata=settings.keep_metadata,
        )

        def record_of(lazy: LazySample) -> tuple[LazySample, Record | Skip | list[str]]:
            try:
                sample = lazy.load()
                if LEFT_OUT in sample:
                    return lazy, sample[LEFT_OUT]
                record = make_record(sample, key_of(sample, lazy.origin), lazy.origin, options)
            except StorageError:
                raise
            except WdsgenError as error:
                return lazy, self._skip(lazy, error)
            record.origins = list(map(printable, record.origins))
            record.notes += sample.get("__notes__", ())
            if wanted:
                carry_additions(record, wanted[lazy.position], self.old)
            return lazy, record

        samples = self._samples(chunks, wanted)
        if isinstance(self.source, ModelSource):
            samples = self.source.encode(samples, is_probe=is_probe)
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

    def _samples(self, chunks: Sequence[InputChunk], wanted: Wanted) -> Iterator[LazySample]:
        return (
            LazySample(origin, partial(self._load, load, wanted[position] if wanted else None), position)
            for origin, load, position, _ in job_samples(self.source, chunks, self.workspace.parts)
            if wanted is None or position in wanted
        )

    def _load(self, load: Callable[[], Sample], reuse: Reuse | None) -> Sample:
        sample = load()
        if self.content_basis is None:
            return sample
        hashes = {CONTENT: value_hash(self.content_basis, sample)}
        if isinstance(self.source, ModelSource):
            hashes |= {input_column(role): one for role, one in self.source.input_hashes(sample).items()}
        sample = with_columns(sample, hashes)
        return with_outputs(sample, reuse, self.old) if reuse else sample

    def _skip(self, lazy: LazySample, error: WdsgenError) -> Skip:
        return skip(lazy.position, printable(lazy.origin), error, self.settings.on_error)
