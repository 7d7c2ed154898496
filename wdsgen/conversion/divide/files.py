"""The temporary files from which a job reads a few samples out of the middle of a coarse chunk.

A part is a line of JSON that describes its samples, and then their large values. A value that can be read
from wdsgen.storage.large import LargeBytes
from the source by range is not copied: the JSON says where it lies. Nothing here is unpickled, since other
people may be able to write to the destination.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import fields
from functools import cache, partial
from operator import attrgetter
from typing import IO, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.tensor import npy
from wdsgen.jobs.receipts import receipt_file
from wdsgen.jobs.samples import LazySample, Position, unusable
from wdsgen.runtime.errors import StorageError
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.base import AnyChunk, Source
from wdsgen.storage.location import Location
from wdsgen.write.sample import Sample

_FILE_SIZE = 256 << 20
"""A file for a bucket waits in the temporary folder until it is whole."""
_WORTH_A_RANGE = 256
"""Smaller values are copied in any case."""
_REQUESTS = 8
_BYTES_AHEAD = 32 << 20


class Part(NamedTuple):
    """The `data` of an `InputChunk` that is some adjacent samples of a coarse chunk."""

    first: int
    stop: int
    """With `first`, the samples' numbers within the coarse chunk."""
    job: str
    """The fingerprint of the job that wrote it."""
    file: int
    offset: int
    length: int
    checksum: int
    source_start: int
    source_stop: int
    source_checksum: int
    """The checksum of the values that were left in that range of the source."""


_facts_of = attrgetter(*(one.name for one in fields(Sample)[1:]))
"""All that a `Sample` has beside its fields, in order."""


def rows_of(chunk: AnyChunk) -> range | None:
    """Which of its coarse chunk's samples a part has. None for a chunk that is whole."""
    return range(chunk.data.first, chunk.data.stop) if isinstance(chunk.data, Part) else None


def _file_name(job: str, number: int) -> str:
    return f"{job}.{number}.bin"


class PartWriter(ExitStack):
    """Writes one job's parts to files in `folder`. The last file appears when the `with` block ends."""

    def __init__(self, folder: Location, job: str) -> None:
        super().__init__()
        self._sizes: list[int] = []
        self._folder, self._job = folder, job
        self._file: IO[bytes] | None = None
        self._start_part()

    @property
    def files(self) -> dict[str, int]:
        """The size of each file so far, by its name."""
        return {_file_name(self._job, number): size for number, size in enumerate(self._sizes)}

    def add(self, origin: str, sample: Sample, offsets: Mapping[str, int]) -> None:
        """Add a sample to the current part. The values that `offsets` names stay in the source."""
        values: dict[str, tuple[Any, ...]] = {}
        for name, value in sample.fields.items():
            if isinstance(value, np.ndarray):
                self._copied.append(npy.to_bytes(value))
                values[name] = ("array", len(self._copied[-1]))
            elif not isinstance(value, bytes):
                values[name] = ("plain", value)
            elif name in offsets and len(value) >= _WORTH_A_RANGE:
                self._edges += (offsets[name], offsets[name] + len(value))
                self._source_hash.update(value)
                values[name] = ("source", offsets[name], len(value))
            else:
                self._copied.append(value)
                values[name] = ("bytes", len(value))
        self._entries.append((origin, values, _facts_of(sample)))

    def add_unusable(self, origin: str, cause: str) -> None:
        self._entries.append((origin, cause, None))

    def finish_part(self, first: int, stop: int) -> Part:
        if self._file is None or self._sizes[-1] >= _FILE_SIZE:
            self.close()
            new = self.enter_context(self._folder.new_file(staged=True))
            new.name, self._file = _file_name(self._job, len(self._sizes)), new.file
            self._sizes.append(0)
        offset, checksum = self._sizes[-1], xxh3_64()
        for piece in (f"{json.dumps(self._entries)}\n".encode(), *self._copied):
            self._sizes[-1] += self._file.write(piece)
            checksum.update(piece)
        copy = (len(self._sizes) - 1, offset, self._sizes[-1] - offset, checksum.intdigest())
        left = (min(self._edges, default=0), max(self._edges, default=0), self._source_hash.intdigest())
        self._start_part()
        return Part(first, stop, self._job, *copy, *left)

    def _start_part(self) -> None:
        self._entries: list[tuple[str, Any, Any]] = []
        self._copied: list[bytes] = []
        self._edges: list[int] = []
        self._source_hash = xxh3_64()


def job_samples(source: Source, chunks: Sequence[AnyChunk], folder: Location) -> Iterator[LazySample]:
    """As `Source.samples`, where some chunks are parts. Their samples keep their numbers."""
    parts = [number for number, chunk in enumerate(chunks) if isinstance(chunk.data, Part)]
    if not parts:
        yield from source.samples(chunks)
        return
    whole = [number for number, chunk in enumerate(chunks) if not isinstance(chunk.data, Part)]
    for lazy in source.samples([chunks[number] for number in whole]):
        yield lazy._replace(position=Position(whole[lazy.position.chunk], lazy.position.row))
    source_file = cache(lambda name: source.root / name)
    part_file = cache(lambda job, number: folder / _file_name(job, number))

    def read_part(number: int) -> list[LazySample]:
        name, part = chunks[number].name, chunks[number].data
        return _read_part(part, number, part_file(part.job, part.file), source_file(name))

    read = ordered_map(
        read_part,
        parts,
        threads=0 if folder.is_local and source.root.is_local else _REQUESTS,
        ahead=_BYTES_AHEAD,
        weigh=lambda number: _bytes_to_read(chunks[number].data),
    )
    with closing(read):
        for samples in read:
            yield from samples


def _bytes_to_read(part: Part) -> int:
    return part.length + part.source_stop - part.source_start


def _read_range(file: Location, start: int, stop: int) -> bytes:
    """`Location.read` is several times slower for a small local range, but explains a failure."""
    if file.is_local and stop > start:
        with suppress(OSError), open(file.url, "rb", buffering=0) as local:
            if len(data := os.pread(local.fileno(), stop - start, start)) == stop - start:
                return data
    return file.read(start, stop) if stop > start else b""


def _read_part(part: Part, number: int, file: Location, source_file: Location) -> list[LazySample]:
    """After a wrong checksum the job's receipt is deleted, so that a rerun does the job again."""
    data = _read_range(file, part.offset, part.offset + part.length)
    if xxh3_64_intdigest(data) != part.checksum:
        receipt_file(file.parent, part.job).remove()
        raise StorageError(f"The temporary file {file} is damaged. Run the command again to write it anew.")
    left, source_hash = _read_range(source_file, part.source_start, part.source_stop), xxh3_64()
    at = data.index(b"\n") + 1

    def value(kind: str, *given: Any) -> Any:
        nonlocal at
        if kind == "plain":
            return given[0]
        if kind == "source":
            start = given[0] - part.source_start
            source_hash.update(found := left[start : start + given[1]])
            return found
        start, at = at, at + given[0]
        return npy.from_bytes(memoryview(data)[start:at]) if kind == "array" else data[start:at]

    samples = []
    for row, (origin, values, facts) in enumerate(json.loads(data[:at].decode()), part.first):
        load: Callable[[], Sample]
        if isinstance(values, str):
            load = unusable(values)
        else:
            load = partial(Sample, {name: value(*given) for name, given in values.items()}, *facts)
        samples.append(LazySample(origin, load, Position(number, row)))
    if source_hash.intdigest() != part.source_checksum:
        receipt_file(file.parent, part.job).remove()
        raise StorageError(
            f"{source_file} changed while it was being converted, so nothing was committed. "
            "Run the command again once it is at rest."
        )
    return samples
