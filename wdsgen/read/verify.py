"""Checking a whole set against its manifest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from io import BufferedIOBase, BufferedReader

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.fields import decode_value, parse_field_name
from wdsgen.codecs.limits import ANY_STORED
from wdsgen.format import format_1
from wdsgen.format.films import check_film, films_in, size_of
from wdsgen.format.fragments import ColumnGroup, Fragment, Shard
from wdsgen.format.location_rows import location_dtype
from wdsgen.format.manifest import Manifest, decode_manifest
from wdsgen.format.paths import wids_name
from wdsgen.format.publish import wids_list
from wdsgen.format.shard_file import ShardFile
from wdsgen.format.sidefiles import SideFile, SideFileReader
from wdsgen.format.tar import TarRecord, read_records
from wdsgen.format.versions import read_head, read_manifest
from wdsgen.read.gather import damaged
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import DamagedError, WdsgenError
from wdsgen.runtime.threads import check_cancelled, ordered_map
from wdsgen.storage.blob import open_stream
from wdsgen.storage.confined import Confined
from wdsgen.storage.http import Version
from wdsgen.storage.location import Location, Options, Url


@dataclass
class Verdict:
    """How much `verify` checked, and what it found."""

    shards: int = 0
    samples: int = 0
    problems: list[str] = field(default_factory=list)
    """A message for each faulty file. Empty if the set is sound."""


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
    version: int | None = None,
    storage_options: Options = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Verdict:
    """Read every byte of a set, and check its structure, its checksums and that its values are finite.

    Args:
        version: By default, the newest.
    """
    root = Confined(url, storage_options)
    manifest = read_manifest(root, version)
    faults = _side_file_faults(root, manifest.side_files())
    lists = [one for split in manifest.splits.values() for one in split.lists]
    fragments = [item for one in lists if one.file not in faults for item in one.read(root)]
    faults |= _side_file_faults(root, [file for fragment in fragments for file in fragment.side_files()])
    verdict = Verdict(samples=sum(one.samples for one in fragments), problems=list(faults.values()))
    if not any(one.file in faults for one in lists):
        verdict.problems += _copy_faults(root, manifest)
    jobs = [job for fragment in fragments for job in _shards(fragment)]

    def check(job: tuple[ColumnGroup, int, range]) -> str | None:
        group, number, rows = job
        try:
            locations = _locations(root, group, range(0) if group.locations in faults else rows)
            file = ShardFile(root, manifest, group.shards[number], None)
            file.use(lambda blob: _check_shard(blob.location, file.shard, number, locations))
        except WdsgenError as error:
            return str(error)
        return None

    sizes = [group.shards[number].size for group, number, _ in jobs]
    films = sorted(films_in(root, (one for one in fragments if faults.keys().isdisjoint(one.side_files()))))
    threads, done, total = min(cpu_count(), 8), 0, sum(sizes) + sum(map(size_of, films))
    for size, problem in zip(sizes, ordered_map(check, jobs, threads=threads, ahead=threads), strict=True):
        if problem:
            verdict.problems.append(problem)
        verdict.shards += 1
        done += size
        progress(done, total)
    for name in films:
        try:
            check_film(root, name)
        except WdsgenError as error:
            verdict.problems.append(str(error))
        progress(done := done + size_of(name), total)
    return verdict


def _side_file_faults(root: Location, files: list[SideFile]) -> dict[SideFile | None, str]:
    faults: dict[SideFile | None, str] = {}
    for file in files:
        try:
            reader = SideFileReader(root, file)
            for page in range(0, -(-file.size // file.page_size), 64):
                reader.pages(page, page + 64)
        except WdsgenError as error:
            faults[file] = str(error)
    return faults


def _copy_faults(root: Location, manifest: Manifest) -> list[str]:
    """The faults of the files that repeat the manifest. A commit writes them last, so they may lag."""
    if read_head(root).version != manifest.version:
        return []
    faults = []
    try:
        location = root / format_1.manifest_name(manifest.format_version, manifest.version)
        decode_manifest(location.read(), location)
    except WdsgenError as error:
        faults.append(str(error))
    for name in manifest.splits:
        location, listed = root / wids_name(name), wids_list(root, manifest, name)
        try:
            if listed and location.read() != listed:
                faults.append(f"{location} does not match the manifest. Restore it.")
        except WdsgenError as error:
            faults.append(str(error))
    return faults


def _shards(fragment: Fragment) -> Iterator[tuple[ColumnGroup, int, range]]:
    """Each shard's group and number, with a range of rows that includes all the shard's rows."""
    for group in fragment.groups:
        spare = 0 if group.rows else fragment.rows - sum(shard.samples for shard in group.shards)
        first = 0
        for number, shard in enumerate(group.shards):
            yield group, number, range(first, first + shard.samples + spare)
            first += shard.samples


def _locations(root: Location, group: ColumnGroup, rows: range) -> np.ndarray:
    dtype = location_dtype(group.layout)
    if not (rows and group.locations):
        return np.empty(0, dtype)
    data = SideFileReader(root, group.locations).read(rows.start * dtype.itemsize, rows.stop * dtype.itemsize)
    return np.frombuffer(data, dtype)


def _check_shard(place: Location, shard: Shard, number: int, locations: np.ndarray) -> None:
    place.read(0, 1, Version(shard.size))
    locations = locations[(locations["shard"] == number) & (locations["size"] > 0)]
    locations = locations[locations["checksum"] != 0]  # which an erased row has
    expected: dict[int, list[tuple[int, int, int]]] = {}
    for offset, start, size, checksum in _checked_ranges(locations):
        expected.setdefault(offset, []).append((start, size, checksum))

    with open_stream(place) as opened:
        stream = HashedStream(opened)
        for record in read_records(stream, str(place), ANY_STORED):
            check_cancelled()
            data = memoryview(b"".join(record.raw))
            ranges = expected.pop(record.offset, [])
            if any(xxh3_64_intdigest(data[start:][:size]) != checksum for start, size, checksum in ranges):
                raise damaged(place, record.key.encode(), record.offset)
            if ranges:  # `wdsgen index --on-error skip` leaves unusable records in the tar
                _check_values(record, place)
    if expected or stream.hash.hexdigest() != shard.checksum:
        raise DamagedError(
            f"{place} does not match its checksum, so it is damaged or was replaced. Restore it."
        )


def _checked_ranges(locations: np.ndarray) -> list[list[int]]:
    """Each record's offset, with the start, size and checksum of the record and of each stacked row."""
    parts = [[locations["offset"], np.zeros(len(locations)), locations["size"], locations["checksum"]]]
    if "row" in (locations.dtype.names or ()):
        parts.append([locations[name] for name in ("offset", "row_start", "row_size", "row_checksum")])
    return np.unique(np.concatenate([np.array(part, np.uint64).T for part in parts]), axis=0).tolist()


def _check_values(record: TarRecord, location: Location) -> None:
    for name, data in record.members.items():
        if fault := parse_field_name(name)[1].stored_fault(partial(decode_value, name, data)):
            raise DamagedError(
                f"{location}: sample {record.key!r} has {fault} in {name}. Convert the set again."
            )
