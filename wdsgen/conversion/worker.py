"""What a worker of a conversion does: look at a split's first sample, and write a job's shards."""

import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from wdsgen.codecs.fields import Field
from wdsgen.codecs.optional import targets
from wdsgen.conversion.cutting import ChunkRun, is_shuffled
from wdsgen.conversion.divide.files import job_samples
from wdsgen.conversion.hashes import CONTENT, SUBJECT, content_hash
from wdsgen.conversion.identity import add_identity
from wdsgen.conversion.index_builder import JOB_CHUNK
from wdsgen.conversion.keys import key_of, row_origins, split_for
from wdsgen.conversion.model_source import ModelSource, StoredOutputs, input_column
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.spool import Spool
from wdsgen.conversion.update.carry import Predecessor
from wdsgen.conversion.update.reuse import Reuse, RowPlan, arranged, stored_outputs
from wdsgen.conversion.workspace import Workspace
from wdsgen.format.films import FilmWriter
from wdsgen.format.fragments import PLACE, SOURCE_PLACE
from wdsgen.format.paths import HOME
from wdsgen.format.producers import BY, GIVEN, HAND, ROLE_KEYS, SPLIT, STALE
from wdsgen.jobs.receipts import ListedShard, Receipt
from wdsgen.jobs.runner import Slot
from wdsgen.jobs.samples import MOST_THREADS, LazySample, Position, Skip, load_or_skip, skip, valid_text
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import PREFERRED, AnyChunk, SetInfo, Source
from wdsgen.storage.scratch import Scratch
from wdsgen.write.field_check import FieldCheck, fields_of
from wdsgen.write.records import Record, make_record
from wdsgen.write.sample import Sample
from wdsgen.write.shard import index_rows, write_shard

Wanted = Mapping[Position, Reuse] | None
"""In an update, the samples to write, by their positions among a job's chunks. None is all."""


class LeftOut(NamedTuple):
    """Stands for a sample that its source does not want stored."""

    notes: list[str]


@dataclass
class RecordMaker:
    """Makes records of a source's samples. Each worker has one."""

    source: Source
    settings: Settings
    workspace: Workspace
    content_basis: str | None
    """Goes into each sample's hash. None keeps the hashes that the samples come with."""
    old: Mapping[str, Table] = field(default_factory=dict)
    """In an update, the set's splits."""

    def records(
        self,
        chunks: Sequence[AnyChunk],
        wanted: Wanted,
        threads: int = 1,
        sample_size: int = 1,
        *,
        is_probe: bool = False,
    ) -> Generator[tuple[LazySample, Record | LeftOut | Skip], None, None]:
        settings = self.settings
        options = settings.store_options(self.source.image_format)

        def record_of(lazy: LazySample, sample: Sample) -> Record | LeftOut:
            if sample.is_left_out:
                return LeftOut(sample.notes)
            record = make_record(sample, key_of(sample, lazy.origin), lazy.origin, options)
            record.origins = list(map(valid_text, record.origins))
            if wanted:
                self._carry(record, wanted[lazy.position])
            return record

        samples = self._hashed_samples(chunks, wanted)
        if isinstance(self.source, ModelSource):
            stored = partial(self._stored_outputs, wanted)
            samples = self.source.encode(samples, stored, is_probe=is_probe)
        return load_or_skip(samples, record_of, settings.on_error, threads=threads, sample_size=sample_size)

    def _hashed_samples(self, chunks: Sequence[AnyChunk], wanted: Wanted) -> Iterator[LazySample]:
        for origin, load, position, _ in job_samples(self.source, chunks, self.workspace.parts):
            if wanted is None:
                yield LazySample(origin, partial(self._with_hashes, load), position)
            elif (reuse := wanted.get(position)) and reuse.is_unstacked:
                whole = load()
                for row in reuse.live:
                    own = partial(self._with_hashes, partial(replace, whole), reuse, row)
                    yield LazySample(row_origins(whole, origin)[row.source_row], own, position)
            elif reuse:
                yield LazySample(origin, partial(self._with_hashes, load, reuse), position)

    def _with_hashes(
        self, load: Callable[[], Sample], reuse: Reuse | None = None, row: RowPlan | None = None
    ) -> Sample:
        sample = load()
        if self.content_basis is None or sample.is_left_out:
            return sample
        hashes = {CONTENT: content_hash(self.content_basis, sample)}
        add_identity(sample, self.settings.keeps_authors)
        if reuse:
            sample = arranged(sample, reuse, row)
            for plan in [row] if row else reuse.live:
                if plan.replaces:
                    Predecessor(plan.replaces, self.old).give_fields(sample)
        if isinstance(self.source, ModelSource):
            hashes |= {input_column(role): one for role, one in self.source.input_hashes(sample).items()}
            marks = [STALE + ROLE_KEYS[role] for role in self.source.models]
            # They may have been out of date in a set that is the source, or in the one that is updated.
            hashes |= {name: 0 for name in marks if reuse or name in sample.columns}
        sample.add_columns(hashes)
        return sample

    def _carry(self, record: Record, reuse: Reuse) -> None:
        running = self.source.models if isinstance(self.source, ModelSource) else ()
        plans = reuse.rows if record.stacked else [row for row in reuse.rows if row.key == record.key]
        for number, plan in enumerate(plans):
            if plan.replaces:
                Predecessor(plan.replaces, self.old).give_rest(record, number, running)
        places = [{PLACE: one.places[0], SOURCE_PLACE: one.places[1]} if one.places else {} for one in plans]
        if record.row_columns:
            record.row_columns = [{**row, **own} for row, own in zip(record.row_columns, places, strict=True)]
        elif places:
            record.columns |= places[0]
        if reuse.moved_from is not None:
            record.columns |= {BY + SPLIT: HAND, GIVEN + SPLIT: reuse.moved_from}

    def _stored_outputs(self, wanted: Wanted, position: Position, sample: Sample) -> StoredOutputs:
        return stored_outputs(wanted[position], sample, self.old) if wanted else StoredOutputs({})


class ProbeResult(NamedTuple):
    fields: list[Field]
    """Empty if no sample was usable."""
    stacked: str | None
    info: SetInfo


def probe(chunks: Sequence[AnyChunk], wanted: Wanted, maker: RecordMaker) -> ProbeResult:
    """The fields of the first usable sample among these chunks, and the source's info."""
    with closing(maker.records(chunks, wanted, is_probe=True)) as records:
        record = next((record for _, record in records if isinstance(record, Record)), None)
    if record is None:
        return ProbeResult([], None, maker.source.info())
    return ProbeResult(fields_of(record, maker.source.optional), record.stacked, maker.source.info())


class ShardJob(NamedTuple):
    """Writes a run of chunks as shards. Its receipt's result is how many samples each chunk had."""

    chunks: ChunkRun
    wanted: Wanted
    fields: list[Field]
    optional: Sequence[str]
    """The batch keys that a sample may lack."""
    fingerprint: str

    @property
    def size(self) -> int:
        return self.chunks.size

    def run(self, maker: RecordMaker, slot: Slot) -> Receipt:
        settings, workspace = maker.settings, maker.workspace
        receipt = Receipt(result=[0] * len(self.chunks.chunks))
        with closing(Scratch(workspace.root / HOME)) as scratch:
            spool = Spool(scratch)
            for split, field_check in sorted(self._fill(spool, maker, receipt, slot).items()):
                receipt.fields[split] = list(field_check.seen.values())
                seed = settings.seed if is_shuffled(split, settings) and not self.chunks.keeps_order else None
                # How many clips a video gives, or how large pictures get, was not known when jobs were cut.
                most = sys.maxsize if settings.clips or settings.resizes_files else self.chunks.shards
                for records in spool.shards(split, most, settings.shard_size, seed):
                    shard, rows = write_shard(
                        workspace.root, workspace.folders[split], field_check.keys, records
                    )
                    receipt.shards.append(ListedShard(split, shard, rows))
        return receipt

    def _fill(self, spool: Spool, maker: RecordMaker, receipt: Receipt, slot: Slot) -> dict[str, FieldCheck]:
        """Check the job's samples and put them in the spool. Returns the fields that each split got."""
        run, settings = self.chunks, maker.settings
        field_checks: dict[str, FieldCheck] = {}
        halves: dict[int, tuple[str, LazySample]] = {}
        records = maker.records(
            run.chunks, self.wanted, self._thread_count(maker.source, slot), run.sample_size
        )
        samples, films = max(run.samples, 1), FilmWriter(maker.workspace.root)
        with closing(records):
            for done, (lazy, record) in enumerate(records):
                slot.note(done / samples)
                if isinstance(record, LeftOut):
                    receipt.counts.update(record.notes)
                    continue
                if isinstance(record, Skip):
                    receipt.result[lazy.position.chunk] += 1
                    receipt.skipped.append(record)
                    continue
                receipt.result[lazy.position.chunk] += len(record.origins)
                if self.wanted:
                    split = self.wanted[lazy.position].split
                else:
                    subject = record.columns.get(SUBJECT)
                    split = split_for(run.split, settings.split, lazy.origin, record.group, subject)
                field_check = field_checks.get(split) or FieldCheck(self.fields, self.optional)
                record.columns[JOB_CHUNK] = lazy.position.chunk
                try:
                    field_check.admit(record)
                    data, starts = record.packed()
                    rows = index_rows(record, data, starts, field_check.keys, lazy.position.row)
                except WdsgenError as error:
                    receipt.skipped.append(skip(lazy, error, settings.on_error))
                    continue
                field_checks[split] = field_check
                if record.films:
                    films.add(record.films)
                spool.add(split, record, lazy.position, data, rows)
                if record.notes:
                    receipt.counts.update(record.notes)
                pair = record.group if PREFERRED in record.columns else None
                if pair is not None and not halves.pop(pair, None):
                    halves[pair] = (split, lazy)
        receipt.other_files = films.files
        # A trainer can do nothing with half of a preference pair.
        for pair, (split, lazy) in halves.items():
            spool.discard(split, pair)
            receipt.skipped.append(skip(lazy, "the other sample of its pair is unusable", "skip"))
        return {split: field_check for split, field_check in field_checks.items() if spool.has(split)}

    def _thread_count(self, source: Source, slot: Slot) -> int:
        """Threads help where the interpreter lock is free: in decoders, large copies and the network."""
        if source.runs_models:
            return 1
        if not source.root.is_local:
            return MOST_THREADS
        is_heavy = self.chunks.sample_size > 1 << 16 or targets([one.key for one in self.fields])
        return min(slot.cores, MOST_THREADS) if is_heavy else 1
