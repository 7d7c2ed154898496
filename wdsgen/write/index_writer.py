"""Writing a split's index. The rows wait on disk, so memory grows by only a few bytes a sample."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.codecs.fields import Field
from wdsgen.format.manifest import HOME, WORK, Shard, Split
from wdsgen.format.sidefiles import write_side_file
from wdsgen.read.index import PAGE_ROWS, joined, location_dtype
from wdsgen.storage.location import Location
from wdsgen.storage.scratch import Scratch, ScratchRange
from wdsgen.write.shard import SCORE, table_bytes

_CATALOG_ROWS = 1 << 17
_FACTS = ("width", "height", "latent_width", "latent_height", "text_length", "cls", "group")
_LISTED_BUCKETS = 100


class IndexWriter:
    def __init__(self, root: Location, split: str) -> None:
        self.shards: list[Shard] = []
        self._root, self._split = root, split
        self._scratch = Scratch(root / WORK)
        self._spans: list[ScratchRange] = []
        self._schema = pa.schema([])
        self.samples = self._key_size = 0
        self._sizes: Counter[int] = Counter()
        """Of latent grids or images, each as its width << 32 | its height."""
        self._class_count: int | None = None

    def add(self, shard: Shard, table: pa.Table) -> None:
        """The table is a `ShardIndex`'s, and not empty. Its positions need only sort into source order."""
        import pyarrow.compute as pc

        table = table.append_column("shard", pa.array(np.full(len(table), len(self.shards), np.uint32)))
        self._spans.append(self._scratch.append(table_bytes(table)))
        self.shards.append(shard)
        self._schema = pa.unify_schemas([self._schema, table.schema])
        self.samples += len(table)
        self._key_size = max(self._key_size, pc.max(pc.binary_length(table["key"])).as_py())
        self._sizes.update(_sizes(table))
        if "cls" in table.column_names:
            count = pc.max(table["cls"]).as_py() + 1
            self._class_count = count if self._class_count is None else max(count, self._class_count)

    def tables(self) -> Iterator[pa.Table]:
        """Each shard's rows, with every column that any shard has."""
        for span in self._spans:
            table = pa.ipc.open_stream(self._scratch.read(span)).read_all()
            yield pa.concat_tables([self._schema.empty_table(), table], promote_options="default")

    def finish(
        self, fields: Sequence[Field], stacked: str | None, shard_root: Location | None = None
    ) -> Split:
        root, split = self._root, self._split
        dtype = location_dtype(len(fields), self._key_size, bool(stacked))
        scores = sorted(name for name in self._schema.names if name.startswith(SCORE))
        commonest = sorted(self._sizes.items(), key=lambda item: (-item[1], item[0]))[:_LISTED_BUCKETS]
        wids_location(root, split).write(wids_list(self.shards, shard_root), root / WORK)
        fill_locations = partial(self._fill_locations, fields, dtype)
        entry = Split(
            samples=self.samples,
            fields=list(fields),
            shards=self.shards,
            catalog=write_side_file(root, f"{split}.catalog.parquet", partial(self._fill_catalog, scores)),
            locations=write_side_file(
                root, f"{split}.locations.bin", fill_locations, PAGE_ROWS * dtype.itemsize
            ),
            key_size=self._key_size,
            stacked=stacked,
            buckets=[
                {"width": size >> 32, "height": size & 0xFFFFFFFF, "samples": n} for size, n in commonest
            ],
            stats={name.removeprefix(SCORE): _statistics(self._column(name)) for name in scores},
            class_count=self._class_count,
        )
        self._scratch.close()
        return entry

    def _column(self, name: str) -> np.ndarray:
        return joined((table[name].to_numpy() for table in self.tables()), self.samples)

    def _parts(self, rows: int) -> Iterator[tuple[int, pa.Table]]:
        """All rows, so many at a time, each part with the number of its first."""
        first, last, waiting = 0, 0, []
        for table in self.tables():
            waiting.append(table)
            last += len(table)
            while last - first >= rows:
                together = pa.concat_tables(waiting)
                yield first, together.slice(0, rows)
                first, waiting = first + rows, [together.slice(rows)]
        if first < self.samples:
            yield first, pa.concat_tables(waiting)

    def _fill_catalog(self, scores: list[str], file: IO[bytes]) -> None:
        order = np.argsort(self._column("position"), kind="stable")
        ranks = np.empty_like(order)
        for first in range(0, len(order), _CATALOG_ROWS):
            some = order[first : first + _CATALOG_ROWS]
            ranks[some] = np.arange(first, first + len(some))
        facts = [name for name in _FACTS if name in self._schema.names]
        names = ["key", "origin", *facts, *scores, "shard"]
        schema = pa.schema(map(self._schema.field, [*names, "position"]))
        repetitive = [name for name in facts if name != "group"]
        with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=repetitive) as writer:
            for first, part in self._parts(_CATALOG_ROWS):
                positions = pa.array(ranks[first : first + len(part)])
                writer.write_table(part.select(names).append_column("position", positions), _CATALOG_ROWS)

    def _fill_locations(self, fields: Sequence[Field], dtype: np.dtype, file: IO[bytes]) -> None:
        for first, part in self._parts(16 * PAGE_ROWS):
            rows = np.zeros(len(part), dtype)
            rows["group"] = np.arange(first, first + len(part))  # without groups, each sample is its own
            rows["key"] = part["key"].cast(pa.binary()).to_pylist()
            for name in set(dtype.names or ()) & set(part.column_names) - {"key"}:
                rows[name] = part[name].to_numpy()
            for i, field in enumerate(fields):
                for what in ("start", "bytes"):
                    rows[what][:, i] = part[f"{what}:{field.key}"].to_numpy()
            file.write(rows.tobytes())


def _sizes(table: pa.Table) -> dict[int, int]:
    sides = ["latent_width", "latent_height"] if "latent_width" in table.column_names else ["width", "height"]
    if sides[0] not in table.column_names:
        return {}
    width, height = (table[side].to_numpy().astype(np.int64) for side in sides)
    sizes, counts = np.unique(width << 32 | height, return_counts=True)
    return dict(zip(sizes.tolist(), counts.tolist(), strict=True))


def _statistics(scores: np.ndarray) -> dict[str, float]:
    values = scores[~np.isnan(scores)]
    measures = {"mean": values.mean(), "std": values.std(), "min": values.min(), "max": values.max()}
    return {"count": len(values)} | {name: float(value) for name, value in measures.items()}


def wids_location(root: Location, split: str) -> Location:
    return root / HOME / f"{split}.wids.json"


def wids_list(shards: Sequence[Shard], shard_root: Location | None) -> bytes:
    listed = [
        {
            "url": str(shard_root / shard.name) if shard_root else f"../{shard.name}",
            "nsamples": shard.records,
            "filesize": shard.size,
        }
        for shard in shards
    ]
    body = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": listed}
    return json.dumps(body, indent=1).encode()
