"""One split of a set, opened for reading."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_64

from wdsgen.codecs import npy
from wdsgen.codecs.fields import Field
from wdsgen.format.manifest import read_manifest
from wdsgen.format.null import Null, read_null
from wdsgen.read.collate import DecodeOptions, collate, only_sample, to_tensors
from wdsgen.read.index import Index
from wdsgen.read.reader import ShardReader
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.blob import Blob
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location, Options, Url
from wdsgen.write.shard import SCORE

if TYPE_CHECKING:
    import torch

CACHE_SIZE = "100GB"


class Columns(Mapping[str, np.ndarray]):
    """The catalog's columns, by item or attribute, each read when it is first used."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._names = {name.removeprefix(SCORE): name for name in reversed(index.column_names())}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise WdsgenError(f"The index has no column {name!r}. It has {', '.join(sorted(self._names))}.")
        column = self._index.column(self._names[name])
        # Widened, so that products cannot wrap.
        return column.astype(np.int64) if column.dtype.kind in "iu" else column

    def __getattr__(self, name: str) -> np.ndarray:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Dataset:
    """One split of a set: its length, its samples by number, and what is known about it.

    Args:
        url: The set's folder or fsspec URL.
        where: Selects samples on the index. It gets whole columns as numpy arrays and returns a mask:
            `lambda s: (s.width >= 512) & (s.cls < 100)`.
        cache_dir: Keeps what is fetched from remote storage, up to `cache_size`.
    """

    def __init__(
        self,
        url: Url,
        split: str = "train",
        *,
        where: Callable[[Columns], Any] | None = None,
        storage_options: Options = None,
        cache_dir: Url | None = None,
        cache_size: int | str = CACHE_SIZE,
    ) -> None:
        self.split = split
        self._root = Location(url, storage_options)
        self._manifest = read_manifest(self._root)
        if split not in self._manifest.splits:
            raise WdsgenError(
                f"{self._root} has no split {split!r}. "
                f"Pass one that it has: {', '.join(self._manifest.splits)}."
            )
        self._entry = self._manifest.splits[split]
        self._use_cache(None if cache_dir is None else Cache(cache_dir, cache_size))
        self._rows = None if where is None else self._select(where)

    def __len__(self) -> int:
        return self._entry.samples if self._rows is None else len(self._rows)

    def __repr__(self) -> str:
        return f"Dataset({str(self._root)!r}, {self.split!r})"

    def __getitem__(self, number: int) -> dict[str, Any]:
        """One decoded sample under the batch keys, in stored order."""
        locations = self._index.locations(np.array([self._row(number)]))
        samples = self._shelf.read(locations)
        batch = {"__key__": [samples[0]["__key__"]], "group": locations["group"]}
        if "caption" in self.fields:
            batch["caption"] = [""]
        return only_sample(batch | to_tensors(collate(samples, DecodeOptions())))

    def origin(self, number: int) -> str:
        """The file, and the row or line, that a sample came from."""
        return self._index.cell("origin", self._row(number))

    @property
    def urls(self) -> list[str]:
        """The split's tars. They hold every sample, whatever `where` selects."""
        return [blob.location.url for blob in self._shelf.shards]

    @property
    def splits(self) -> list[str]:
        return list(self._manifest.splits)

    @property
    def fields(self) -> dict[str, Field]:
        """By batch key: each field's `name` in the tar, and a tensor's `dtype` and `shape`."""
        return {field.key: field for field in self._entry.fields if field.key not in ("group", "rows")}

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes, where the source had them."""
        return self._manifest.classes

    @property
    def null(self) -> "dict[str, torch.Tensor] | None":
        """For `cfg_dropout`, by batch key: the encoded empty prompt, and the null class."""
        return {key: npy.to_tensor(array.copy()) for key, array in self._null.items()} or None

    @property
    def stats(self) -> dict[str, dict[str, float]]:
        """Each score's count, mean, population std, min and max in the train split, whichever is open."""
        stats = self._manifest.splits.get("train", self._entry).stats
        return {name: dict(values) for name, values in stats.items()}

    @property
    def latent_scale(self) -> float | list[float] | None:
        return self._manifest.latent_scale

    @property
    def latent_shift(self) -> float | list[float] | None:
        return self._manifest.latent_shift

    # What follows is for the rest of the package, and no part of the promise to users.

    def _use_cache(self, cache: Cache | None) -> None:
        self._cache = cache
        self._index = Index(self._root, self._entry, cache)
        elsewhere = self._manifest.shard_root
        root = Location(elsewhere, self._root.options) if elsewhere else self._root
        shards = [
            Blob(root / shard.name, shard.size, f"{shard.checksum} {shard.size}", cache)
            for shard in self._entry.shards
        ]
        self._shelf = ShardReader(shards, [field.name for field in self._entry.fields], self._entry.stacked)

    def _column(self, name: str) -> np.ndarray | None:
        """A column of the catalog, for the selected samples."""
        if name not in self._index.column_names():
            return None
        column = self._index.column(name)
        return column if self._rows is None else column[self._rows]

    @cached_property
    def _null(self) -> Null:
        null = read_null(self._root, self._manifest, self._cache)
        counts = [
            split.class_count for split in self._manifest.splits.values() if split.class_count is not None
        ]
        if counts:
            null.setdefault("cls", np.array(max(len(self.classes or ()), *counts)))
        return null

    @cached_property
    def _fingerprint(self) -> str:
        """Names the selected samples by their content, wherever the set lies."""
        digest = xxh3_64(self._entry.locations.checksums.encode())
        digest.update(b"" if self._rows is None else self._rows.astype("<i8").tobytes())
        return digest.hexdigest()

    def _row(self, number: int) -> int:
        if not -len(self) <= operator.index(number) < len(self):
            raise IndexError(f"{self!r} has {len(self):,} samples, and no number {number}.")
        number = operator.index(number) % len(self)
        return number if self._rows is None else int(self._rows[number])

    def _select(self, where: Callable[[Columns], Any]) -> np.ndarray | None:
        mask = np.asarray(where(Columns(self._index))) if callable(where) else np.empty(0)
        if mask.dtype != bool or mask.shape != (self._entry.samples,):
            raise WdsgenError(
                "where must be a function that gives True or False for each sample, "
                "such as lambda s: (s.width >= 512) & (s.cls < 100)."
            )
        return None if mask.all() else np.flatnonzero(mask)
