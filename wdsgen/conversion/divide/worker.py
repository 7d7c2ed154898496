"""What a worker does with coarse chunks: read each once, and cut it into parts that any job can read."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from functools import cache
from typing import NamedTuple

import numpy as np

from wdsgen.conversion.cutting import chunk_size
from wdsgen.conversion.divide.files import Part, PartWriter
from wdsgen.conversion.keys import group_of, row_keys
from wdsgen.conversion.worker import RecordMaker
from wdsgen.jobs.receipts import Receipt
from wdsgen.jobs.runner import Slot
from wdsgen.jobs.samples import MOST_THREADS, LazySample, Skip, load_or_skip
from wdsgen.sources.base import MEMBER_OVERHEAD, AnyChunk
from wdsgen.storage.blob import Blob
from wdsgen.write.sample import Sample

_LARGEST_PART = 16 << 20
"""A part is read whole, so even a group is cut at this size."""


class ListedPart(NamedTuple):
    size: int
    samples: int
    """Each row of a stacked record counts."""
    tied_to: int
    """The number of the first part that shares a group with this one, or else this part's number."""
    part: Part


class DivideJob(NamedTuple):
    """Writes the parts of some chunks. Its receipt's result has a list of `ListedPart`s for each chunk."""

    chunks: Sequence[AnyChunk]
    wanted: Sequence[Collection[int] | None]
    """For each chunk, the numbers of the samples to take. None is all."""
    fingerprint: str

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    def run(self, maker: RecordMaker, slot: Slot) -> Receipt:
        done, total = 0, max(self.size, 1)
        lists: list[list[ListedPart]] = []
        with PartWriter(maker.workspace.parts, self.fingerprint) as writer:
            for chunk, wanted in zip(self.chunks, self.wanted, strict=True):
                lists.append([])
                for part in _parts(maker, chunk, wanted, writer):
                    lists[-1].append(part)
                    done += part.size
                    slot.note(done / total)
        files = {f"{maker.workspace.parts_folder}/{name}": size for name, size in writer.files.items()}
        return Receipt(other_files=files, result=lists)


class _Measured(NamedTuple):
    sample: Sample | None
    """None if it is unusable."""
    size: int
    group: int | None = None
    rows: int = 1


def _parts(
    maker: RecordMaker, chunk: AnyChunk, wanted: Collection[int] | None, writer: PartWriter
) -> Iterator[ListedPart]:
    """Where they are cut depends on the samples alone, and not on whether their bytes are copied."""
    source = maker.source
    limit, usual = chunk_size(maker.settings), max(chunk.size // max(chunk.samples, 1), 1)
    is_read_twice = cache(lambda: _is_read_twice(maker, chunk))
    first_part_of: dict[int, int] = {}
    number = tied_to = first = stop = size = held = samples = 0
    last_group = None
    chosen = (one for one in source.samples([chunk]) if wanted is None or one.position.row in wanted)
    # A remote table's row may name an image, which takes a request of its own.
    threads = 1 if source.root.is_local else MOST_THREADS
    loaded = load_or_skip(chosen, _measured, maker.settings.on_error, threads=threads, sample_size=usual)
    with closing(loaded):
        for lazy, result in loaded:
            sample, own, group, rows = _Measured(None, usual) if isinstance(result, Skip) else result
            # A model's output is as large as the source has estimated, whatever the input's size.
            weight = usual if source.runs_models else own
            is_full = size + weight // 2 >= limit and (group is None or group != last_group)
            if samples and (is_full or held >= _LARGEST_PART or lazy.position.row != stop):
                yield ListedPart(size, samples, tied_to, writer.finish_part(first, stop))
                number, size, held, samples = number + 1, 0, 0, 0
            if not samples:
                first, tied_to = lazy.position.row, number
            if isinstance(result, Skip):
                writer.add_unusable(lazy.origin, result.cause)
            elif sample:
                writer.add(lazy.origin, sample, lazy.offsets if lazy.offsets and is_read_twice() else {})
            if group is not None:
                tied_to = min(tied_to, first_part_of.setdefault(group, number))
            size, held, samples = size + weight, held + own, samples + rows
            stop, last_group = lazy.position.row + 1, group
    if samples:
        yield ListedPart(size, samples, tied_to, writer.finish_part(first, stop))


def _is_read_twice(maker: RecordMaker, chunk: AnyChunk) -> bool:
    """Whether jobs had better take the chunk's values from its file, where they can, than from a copy."""
    root = maker.source.root
    if root.is_local:
        return True
    # A copy on disk beats a second download, except that models take far longer than either.
    is_copy_faster = maker.workspace.root.is_local and not maker.source.runs_models
    is_in_archive = "::" in root.url
    return not is_copy_faster and not is_in_archive and Blob.current(root / chunk.name).has_ranges


def _measured(lazy: LazySample, sample: Sample) -> _Measured:
    size = 0
    for value in sample.fields.values():
        if isinstance(value, bytes):
            size += len(value) + MEMBER_OVERHEAD
        else:
            size += (value.nbytes if isinstance(value, np.ndarray) else len(str(value))) + MEMBER_OVERHEAD
    return _Measured(sample, size, group_of(sample), len(row_keys(sample, "")))
