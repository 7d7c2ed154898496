"""What a worker does with coarse chunks: read each once, and cut it into parts that any job can read."""

import json
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.fields import ROWS, decode_value
from wdsgen.codecs.integer import GROUP, group_id
from wdsgen.conversion.cutting import chunk_size, threads_for
from wdsgen.conversion.divide.files import Part, PartWriter, list_name
from wdsgen.conversion.keys import printable
from wdsgen.conversion.settings import Settings
from wdsgen.format.stacked import stacked_values
from wdsgen.jobs.runner import share_noter
from wdsgen.jobs.skipped import skip
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.runtime.worker import Notify
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, LazySample, Sample, Source
from wdsgen.storage.blob import Blob
from wdsgen.storage.location import Location

_LARGEST_PART = 16 << 20
"""A part is read whole, so even a group is cut at this size."""
_THREADS = 16


class DivideRequest(NamedTuple):
    """Asks for the parts of these chunks, and for a file that lists them."""

    chunks: Sequence[InputChunk]
    wanted: Sequence[Collection[int] | None]
    """For each chunk, the numbers of the samples to take. None is all."""
    fingerprint: str

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


class ListedPart(NamedTuple):
    size: int
    samples: int
    """Each row of a stacked record counts."""
    tied_to: int
    """The number of the first part that shares a group with this one, or else its own."""
    part: Part


class _Loaded(NamedTuple):
    lazy: LazySample
    sample: Sample | WdsgenError
    group: int | None = None
    rows: int = 1


@dataclass
class Divider:
    source: Source
    settings: Settings
    folder: Location

    def __call__(self, request: DivideRequest, notify: Notify) -> None:
        note, done, lists = share_noter(request, notify), 0, []
        total = max(request.size, 1)
        with PartWriter(self.folder, request.fingerprint) as writer:
            for chunk, wanted in zip(request.chunks, request.wanted, strict=True):
                parts: list[ListedPart] = []
                for part in self._parts(chunk, wanted, writer):
                    parts.append(part)
                    note((done := done + part.size) / total)
                lists.append(parts)
        listed = {"sizes": writer.sizes, "chunks": lists}
        (self.folder / list_name(request.fingerprint)).write(json.dumps(listed).encode())

    def _parts(
        self, chunk: InputChunk, wanted: Collection[int] | None, writer: PartWriter
    ) -> Iterator[ListedPart]:
        """Where they are cut depends on the samples alone, and not on whether their bytes are copied."""
        limit, usual = chunk_size(self.settings), max(chunk.size // max(chunk.samples, 1), 1)
        is_read_twice = cache(lambda: self._is_read_twice(chunk))
        first_part_of: dict[int, int] = {}
        number = tied_to = first = stop = size = held = samples = 0
        last_group = None
        with closing(self._loaded(chunk, wanted, usual)) as loaded:
            for lazy, sample, group, rows in loaded:
                own = usual if isinstance(sample, WdsgenError) else _size_in_tar(sample)
                # A model's output is as large as the source has estimated, whatever the input's size.
                weight = usual if self.source.runs_models else own
                is_full = size + weight // 2 >= limit and (group is None or group != last_group)
                if samples and (is_full or held >= _LARGEST_PART or lazy.position != stop):
                    yield ListedPart(size, samples, tied_to, writer.finish_part(first, stop))
                    number, size, held, samples = number + 1, 0, 0, 0
                if not samples:
                    first, tied_to = lazy.position, number
                if isinstance(sample, WdsgenError):
                    skip(lazy.position, printable(lazy.origin), sample, self.settings.on_error)
                    writer.add_unusable(lazy.origin, str(sample))
                else:
                    writer.add(lazy.origin, sample, lazy.offsets if lazy.offsets and is_read_twice() else {})
                if group is not None:
                    tied_to = min(tied_to, first_part_of.setdefault(group, number))
                size, held, samples = size + weight, held + own, samples + rows
                stop, last_group = lazy.position + 1, group
        if samples:
            yield ListedPart(size, samples, tied_to, writer.finish_part(first, stop))

    def _is_read_twice(self, chunk: InputChunk) -> bool:
        """Whether jobs had better take the chunk's values from its file, where they can, than from a copy."""
        root = self.source.root
        if root.is_local:
            return True
        # A copy on disk beats a second download, except that models take far longer than either.
        is_copy_faster = self.folder.is_local and not self.source.runs_models
        is_in_archive = "::" in root.url
        return not is_copy_faster and not is_in_archive and Blob.current(root / chunk.name).has_ranges

    def _loaded(
        self, chunk: InputChunk, wanted: Collection[int] | None, sample_size: int
    ) -> Generator[_Loaded, None, None]:
        samples = (one for one in self.source.samples([chunk]) if wanted is None or one.position in wanted)
        if self.source.root.is_local:
            yield from map(_load, samples)
            return
        # A table's row may name an image, which takes a request of its own.
        count = min(max((1 << 20) // sample_size, 1), 16)
        batches: Iterator[list[LazySample]] = iter(lambda: list(islice(samples, count)), [])
        threads = threads_for(sample_size, _THREADS)
        results = ordered_map(lambda some: list(map(_load, some)), batches, threads=threads, ahead=threads)
        with closing(results):
            for result in results:
                yield from result


def _load(lazy: LazySample) -> _Loaded:
    try:
        sample = lazy.load()
        group = decode_value(GROUP, sample[GROUP]) if GROUP in sample else None
        group = group if sample.get("__group__") is None else group_id(sample["__group__"])
        return _Loaded(lazy, sample, group, len(stacked_values(sample)[1]) if ROWS in sample else 1)
    except StorageError:
        raise
    except WdsgenError as error:
        return _Loaded(lazy, error)


def _size_in_tar(sample: Sample) -> int:
    size = 0
    for name, value in sample.items():
        if isinstance(value, bytes):
            size += len(value) + MEMBER_OVERHEAD
        elif name[:2] != "__":
            size += (value.nbytes if isinstance(value, np.ndarray) else len(str(value))) + MEMBER_OVERHEAD
    return size
