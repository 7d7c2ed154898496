"""What a worker of an update does first: hash the samples of the chunks that look changed. No model runs."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

from wdsgen.codecs.fields import ROWS
from wdsgen.conversion.cutting import ChunkRun
from wdsgen.conversion.hashes import SUBJECT, content_hash
from wdsgen.conversion.identity import add_identity
from wdsgen.conversion.keys import group_of, key_of, row_keys, row_origins, split_for
from wdsgen.conversion.model_source import ModelSource
from wdsgen.conversion.settings import Settings
from wdsgen.jobs.receipts import Receipt
from wdsgen.jobs.runner import Slot
from wdsgen.jobs.samples import MOST_THREADS, LazySample, Position, Skip, load_or_skip, valid_text
from wdsgen.sources.base import Source
from wdsgen.write.sample import Sample


class Found(NamedTuple):
    """A record that the source has now."""

    position: Position
    split: str
    keys: Sequence[str]
    """One for each of its samples, and none if it is unusable."""
    group: int | None = None
    content: int = 0
    inputs: dict[str, int] | None = None
    """By role, the hash of each model's input."""
    origins: Sequence[str] = ()
    subjects: Sequence[int] = ()
    is_stacked: bool = False
    has_own_key: bool = False
    """Its keys come from another set, and not from its origin."""
    is_dealt: bool = False
    """Its split was drawn, and is not one that the source names."""

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Found":
        return cls(Position(*values[0]), *values[1:])


class Hashing(NamedTuple):
    """What all `HashJob`s share."""

    source: Source
    settings: Settings
    content_basis: str


class HashJob(NamedTuple):
    """Hashes the records of some chunks. Its receipt's result is a `Found` for each."""

    chunks: ChunkRun
    fingerprint: str

    @property
    def size(self) -> int:
        return self.chunks.size

    def run(self, hashing: Hashing, slot: Slot) -> Receipt:
        (source, settings, basis), run = hashing, self.chunks

        def found(lazy: LazySample, sample: Sample) -> Found | None:
            if sample.is_left_out:
                return None
            group, keys = group_of(sample), row_keys(sample, key_of(sample, lazy.origin))
            content = content_hash(basis, sample)
            add_identity(sample)
            subjects = [columns[SUBJECT] for columns in sample.row_columns or [sample.columns]]
            return Found(
                lazy.position,
                split_for(run.split, settings.split, lazy.origin, group, subjects[0]),
                keys,
                group,
                content,
                source.input_hashes(sample) if isinstance(source, ModelSource) else None,
                list(map(valid_text, row_origins(sample, lazy.origin))),
                subjects,
                is_stacked=ROWS in sample.fields,
                has_own_key=bool(sample.key),
                is_dealt=bool(source.split_options or (settings.split and run.split == "train")),
            )

        receipt, samples = Receipt(result=[]), max(run.samples, 1)
        threads = 1 if source.root.is_local else MOST_THREADS
        results = load_or_skip(
            source.samples(run.chunks), found, settings.on_error, threads=threads, sample_size=run.sample_size
        )
        with closing(results):
            for done, (lazy, result) in enumerate(results):
                slot.note(done / samples)
                if isinstance(result, Skip):
                    receipt.skipped.append(result)
                    receipt.result.append(Found(lazy.position, run.split, ()))
                elif result:
                    receipt.result.append(result)
        return receipt
