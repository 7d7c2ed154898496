"""Checking a whole set against its manifest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from io import BufferedIOBase, BufferedReader

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs import npy
from wdsgen.codecs.fields import Kind, decode_value, parse_field_name
from wdsgen.codecs.limits import LARGEST_RECORD, Limits
from wdsgen.format.manifest import Manifest, read_manifest
from wdsgen.format.sidefiles import SideFileReader
from wdsgen.format.tar import TarRecord, read_records
from wdsgen.read.dataset import Dataset
from wdsgen.runtime.errors import DamagedError, WdsgenError
from wdsgen.runtime.threads import check_cancelled, cpu_count, ordered_map
from wdsgen.storage.blob import Blob, open_stream
from wdsgen.storage.http import Version
from wdsgen.storage.location import Location, Options, Url
from wdsgen.write.index_writer import wids_list, wids_location


@dataclass
class Verdict:
    shards: int = 0
    samples: int = 0
    problems: list[str] = field(default_factory=list)
    """One for each faulty file. Empty if the set is sound."""


class HashedStream(BufferedIOBase):
    """Counts and hashes what is read through it."""

    def __init__(self, stream: BufferedReader) -> None:
        self._stream, self.hash, self.size = stream, xxh3_64(), 0

    def read(self, size: int | None = -1) -> bytes:
        data = self._stream.read(size)
        self.hash.update(data)
        self.size += len(data)
        return data


def verify(
    url: Url,
    *,
    storage_options: Options = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Verdict:
    """Read every byte of a set, and check its structure, its checksums and that its values are finite."""
    root = Location(url, storage_options)
    manifest = read_manifest(root)
    faults = _side_file_faults(root, manifest)
    verdict = Verdict(problems=list(faults.values()))
    jobs = []
    for name, split in manifest.splits.items():
        dataset = Dataset(url, name, storage_options=storage_options)
        ends = np.cumsum([shard.samples for shard in split.shards]).tolist()
        for number, (shard, end) in enumerate(zip(split.shards, ends, strict=True)):
            rows = range(0) if split.locations.name in faults else range(end - shard.samples, end)
            jobs.append((dataset, number, shard, rows))

    def check(job: int) -> str | None:
        dataset, number, shard, rows = jobs[job]
        try:
            _check_shard(dataset, dataset._shelf.shards[number], shard.checksum, rows)
        except WdsgenError as error:
            return str(error)
        return None

    threads, done, total = min(cpu_count(), 8), 0, sum(shard.size for _, _, shard, _ in jobs)
    for job, problem in enumerate(ordered_map(check, range(len(jobs)), threads=threads, ahead=threads)):
        verdict.problems += [problem] if problem else []
        verdict.shards += 1
        verdict.samples += jobs[job][2].samples
        done += jobs[job][2].size
        progress(done, total)
    return verdict


def _side_file_faults(root: Location, manifest: Manifest) -> dict[str, str]:
    """By the file's name."""
    faults = {}
    indexes = [entry for split in manifest.splits.values() for entry in (split.catalog, split.locations)]
    for entry in [*manifest.null.values(), *indexes]:
        try:
            reader = SideFileReader(root, entry, None)
            for page in range(0, -(-entry.size // entry.page_size), 64):
                reader.pages(page, page + 64)
        except WdsgenError as error:
            faults[entry.name] = str(error)
    shard_root = Location(manifest.shard_root) if manifest.shard_root else None
    for name, split in manifest.splits.items():
        location = wids_location(root, name)
        try:
            if location.read() != wids_list(split.shards, shard_root):
                faults[location.name] = f"{location} does not match the manifest. Restore it."
        except WdsgenError as error:
            faults[location.name] = str(error)
    return faults


def _check_shard(dataset: Dataset, blob: Blob, checksum: str, rows: range) -> None:
    blob.location.read(0, 1, Version(blob.size))
    locations = dataset._index.locations(np.array(rows, np.int64))
    extents = dataset._shelf.extents(locations).tolist()
    expected: dict[int, list[int]] = {}
    for i, offset in enumerate(locations["offset"].tolist()):
        expected.setdefault(offset, []).append(i)

    with open_stream(blob.location) as file:
        stream = HashedStream(file)
        for record in read_records(stream, str(blob.location), Limits(max_array_size=LARGEST_RECORD)):
            check_cancelled()
            data = memoryview(b"".join(record.raw))
            samples = expected.pop(record.offset, [])
            for i in samples:
                for _, offset, size, wanted in extents[i]:
                    if xxh3_64_intdigest(data[offset - record.offset :][:size]) != wanted:
                        raise dataset._shelf.damaged(locations[i])
            if samples:  # `wdsgen index --on-error skip` leaves unusable records in the tar
                _check_values(record, blob.location)
    if expected or stream.hash.hexdigest() != checksum:
        raise DamagedError(
            f"{blob.location} does not match its checksum, so it is damaged or was replaced. Restore it."
        )


def _check_values(record: TarRecord, location: Location) -> None:
    for name, data in record.members.items():
        if parse_field_name(name)[1] is Kind.TENSOR and (fault := npy.non_finite(decode_value(name, data))):
            raise DamagedError(
                f"{location}: sample {record.key!r} has {fault} in {name}. Convert the set again."
            )
