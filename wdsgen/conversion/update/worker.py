"""What a worker of an update does first: hash the samples of the chunks that look changed. No model runs."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from wdsgen.codecs.fields import ROWS, decode_value
from wdsgen.codecs.integer import GROUP, group_id
from wdsgen.conversion.cutting import ShardJob, threads_for
from wdsgen.conversion.hashes import value_hash
from wdsgen.conversion.keys import key_of, printable, split_for
from wdsgen.conversion.model_source import ModelSource
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.worker import MOST_THREADS
from wdsgen.format.stacked import row_key, stacked_values
from wdsgen.jobs.skipped import skip
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.sources.base import LEFT_OUT, LazySample, Source


class Found(NamedTuple):
    """A record that the source has now."""

    position: int
    split: str
    keys: Sequence[str]
    """One for each of its samples, and none if it is unusable."""
    group: int | None = None
    content: int = 0
    inputs: dict[str, int] | None = None
    """By role, the hash of each model's input."""


@dataclass
class Comparer:
    source: Source
    settings: Settings
    content_basis: str

    def __call__(self, job: ShardJob, notify: Notify) -> list[Found]:
        threads = threads_for(
            job.size // max(job.samples, 1), 0 if self.source.root.is_local else MOST_THREADS
        )
        samples = self.source.samples(job.chunks)
        with closing(
            ordered_map(lambda one: self._look(job, one), samples, threads=threads, ahead=2 * threads)
        ) as found:
            return list(filter(None, found))

    def _look(self, job: ShardJob, lazy: LazySample) -> Found | None:
        try:
            sample = lazy.load()
            if LEFT_OUT in sample:
                return None
            key, group = key_of(sample, lazy.origin), sample.get("__group__")
            group = decode_value(GROUP, sample.get(GROUP)) if group is None else group_id(group)
            keys = (
                [row_key(key, i) for i in range(len(stacked_values(sample)[1]))] if ROWS in sample else [key]
            )
            inputs = self.source.input_hashes(sample) if isinstance(self.source, ModelSource) else None
            content = value_hash(self.content_basis, sample)
        except StorageError:
            raise
        except WdsgenError as error:
            skip(lazy.position, printable(lazy.origin), error, self.settings.on_error)
            return Found(lazy.position, job.split, ())
        split = split_for(job.split, self.settings.split, lazy.origin, group)
        return Found(lazy.position, split, keys, group, content, inputs)
