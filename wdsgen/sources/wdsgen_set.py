"""A set that wdsgen wrote or indexed, to be sharded anew or encoded."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from wdsgen.codecs.fields import CAPTION, GROUP, LOSS_MASK, ROWS, parse_field_name
from wdsgen.format.manifest import MANIFEST, WORK, read_manifest
from wdsgen.format.null import read_null
from wdsgen.format.stacked import stack_marker
from wdsgen.read.dataset import Dataset
from wdsgen.read.fetched import Fetched
from wdsgen.read.reader import ShardReader
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.base import InputChunk, LazySample, ReadOptions, Sample, SetInfo, Source
from wdsgen.sources.listing import Listing
from wdsgen.sources.tar_samples import stored_format

_FEW_SAMPLES = 50_000
_LARGE_SAMPLE = 100_000
"""With so few samples, or samples of so many bytes, a request for each costs little."""
_LARGEST_CHUNK = 32 << 20


class WdsgenSet(Source):
    kind = "wdsgen"
    looks_for = f"a set that wdsgen wrote or indexed, with {MANIFEST}"

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        self._manifest = read_manifest(self.root)
        self._datasets = {
            split: Dataset(self.root.url, split, storage_options=self.root.options)
            for split in self._manifest.splits
        }
        fields = {key: field for dataset in self._datasets.values() for key, field in dataset.fields.items()}
        if "image" in fields:
            self.image_format = stored_format(fields["image"].name)
        if self._manifest.foreign:  # only there may a sample lack a field
            self.optional = [name for name in (CAPTION, LOSS_MASK) if parse_field_name(name)[0] in fields]

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        # An unfinished set is recognised too, or its tars would pass for all of its data.
        return listing.is_folder and bool((listing.root / MANIFEST).entry() or (listing.root / WORK).files())

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
        shards = {shard.name for split in self._manifest.splits.values() for shard in split.shards}
        self.counts["files outside the set ignored"] += len(listing.by_name.keys() - shards)
        for split, dataset in self._datasets.items():
            size = sum(shard.size for shard in dataset._entry.shards) // len(dataset)
            rows, starts = _reading_order(dataset, size)
            step = max(min(chunk_size, _LARGEST_CHUNK) // size, 1)
            firsts = starts[np.unique(starts // step, return_index=True)[1]].tolist()
            origins = dataset._index.column("origin")
            for first, last in pairwise([*firsts, len(rows)]):
                chosen = rows[first:last]
                yield InputChunk(
                    split,
                    size * len(chosen),
                    len(chosen),
                    first,
                    dataset._fingerprint,
                    None if list(self._datasets) == ["train"] else split,
                    (chosen.tolist(), origins[chosen].tolist()),
                )

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        dataset, (rows, origins) = self._datasets[chunk.name], chunk.data
        shelf, locations = dataset._shelf, dataset._index.locations(np.array(rows))
        fetched = None if shelf.is_local else _fetch(shelf, locations)
        first = 0
        for _, record in groupby(locations[["shard", "offset"]].tolist()):
            last = first + len(list(record))
            yield LazySample(
                origins[first], partial(_load, shelf, locations[first:last], origins[first:last], fetched)
            )
            first = last

    def info(self) -> SetInfo:
        manifest = self._manifest
        null = read_null(self.root, manifest)
        return SetInfo(manifest.classes, null, manifest.latent_scale, manifest.latent_shift)


def _reading_order(dataset: Dataset, sample_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and the places among them where a chunk may start.

    They come in the order of the set's own source where that is cheap, and otherwise as they are stored.
    """
    rows = np.arange(len(dataset))
    is_cheap = len(dataset) <= _FEW_SAMPLES or sample_size >= _LARGE_SAMPLE
    rank = dataset._index.column("position") if is_cheap else rows
    together = dataset._column("group")
    if together is None:
        together = rows - dataset._index.locations(rows)["row"] if dataset._entry.stacked else rows
    rows = np.argsort(rank)
    _, firsts, numbers = np.unique(together[rows], return_index=True, return_inverse=True)
    rows = rows[np.argsort(firsts[numbers], kind="stable")]
    return rows, np.flatnonzero(np.diff(together[rows], prepend=-1))


def _fetch(shelf: ShardReader, locations: np.ndarray) -> Fetched:
    """The samples' bytes, with one request for each run of neighbours."""
    runs: list[list[int]] = []
    for shard, offset, size in np.unique(shelf.extents(locations).reshape(-1, 4)[:, :3], axis=0).tolist():
        if not runs or runs[-1][::2] != [shard, offset]:
            runs.append([shard, offset, offset])
        runs[-1][2] += size

    def fetch(run: list[int]) -> tuple[int, int, bytes]:
        shard, start, stop = run
        return shard, start, shelf.shards[shard].read(start, stop)

    return Fetched(ordered_map(fetch, runs, threads=16, ahead=32))


def _load(shelf: ShardReader, locations: np.ndarray, origins: list[str], fetched: Fetched | None) -> Sample:
    """One record: a sample, or the rows that it stacks."""
    rows = shelf.read(locations, fetched)
    sample: Sample = {
        name: bytes(value) if isinstance(value, memoryview) else value for name, value in rows[0].items()
    }
    if GROUP in sample:
        sample["__group__"] = int(sample.pop(GROUP))
    if shelf.stacked:
        sample["__key__"] = sample["__key__"].rpartition("_")[0]
        sample[shelf.stacked] = np.stack([row[shelf.stacked] for row in rows])
        sample |= {ROWS: stack_marker(len(rows), shelf.stacked), "__origins__": origins}
        if "json" in sample:
            sample["json"] = [row["json"] for row in rows]
    return sample
