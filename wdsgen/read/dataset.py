"""One split of a set, opened for reading."""

import operator
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsgen.codecs.fields import Field
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import FLIP, is_caption_variant
from wdsgen.format.shard_file import ShardFile
from wdsgen.format.versions import read_head
from wdsgen.read.collate import DecodeOptions, only_sample, to_tensors
from wdsgen.read.columns import Where, selection
from wdsgen.read.expression import parse_where
from wdsgen.read.open_shards import ShardPool
from wdsgen.read.pending import Pending, has_value, pending_samples, refusal, require_current
from wdsgen.read.shared import open_split
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.cache import Cache
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url

if TYPE_CHECKING:
    import torch

CACHE_SIZE = "100GB"

_POOL = ShardPool()


class MissingKeyError(WdsgenError, KeyError):
    """No sample has the key."""

    __str__ = Exception.__str__  # a KeyError would quote its message


class PinnedUrl(str):
    """A tar of a version that the user has named, which `read_shards` reads without later changes."""


class Dataset:
    """One version of one split: its length, its samples by number or key, and what is known about it.

    It stays on the version that it opened, whatever is committed later. Datasets of one version share its
    index and its open files, so a further `where` costs little.

    Args:
        url: The set's folder or fsspec URL.
        version: By default, the newest.
        where: Selects samples on the index: text as the commands take it, such as "width >= 512". Or a
            function of numpy columns: `lambda s: (s.width >= 512) & s.caption.contains("cat")`.
        resolution: Which of the resolutions that `encode` stored to read. By default, the largest.
        cache_dir: Keeps what is fetched from remote storage, up to `cache_size`.
    """

    def __init__(
        self,
        url: Url,
        split: str = "train",
        *,
        version: int | None = None,
        where: Where | str | None = None,
        resolution: int | None = None,
        storage_options: Options = None,
        cache_dir: Url | None = None,
        cache_size: int | str = CACHE_SIZE,
    ) -> None:
        self.split = split
        root = Confined(url, storage_options)
        cache = None if cache_dir is None else Cache(cache_dir, cache_size)
        select = selection(parse_where(where) if isinstance(where, str) else where)
        self._table = Table.view(open_split(root, version, split, cache), cache, _POOL, select, resolution)
        self._is_pinned = version is not None

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return str(self._table)

    def __getitem__(self, sample: int | str) -> dict[str, Any]:
        """One decoded sample under the batch keys, by its number in stored order or by its key."""
        table, rows = self._table, np.array([self._row(sample)])
        for key, is_stale in self._stale_rows.items():
            if is_stale[rows[0]]:
                raise refusal(table, key, f"sample {sample!r} of {table}")
        if (found := self._read(rows)) is None:
            raise MissingKeyError(
                f"Sample {sample!r} has been erased since {self!r} was opened. Open the set again."
            )
        return found

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each sample in stored order, but for those that have been erased since the set was opened."""
        self._table.shared.look_for_erasures()
        for number in range(len(self)):
            with suppress(MissingKeyError):
                yield self[number]

    def _read(self, rows: np.ndarray) -> dict[str, Any] | None:
        table = self._table
        table.shared.look_now_and_then()
        options = DecodeOptions()
        found = table.read_left(
            rows, lambda left: [table.reader.read_batch(left, options, only_present=True)]
        )
        return only_sample(to_tensors(found[0])) if found else None

    def __contains__(self, key: object) -> bool:
        """Whether a sample has this key."""
        return isinstance(key, str) and key in self._numbers

    def origin(self, number: int | str) -> str:
        """The file, and the row or line, that the sample of this number or key came from."""
        return self._table.catalog.cell("origin", self._row(number))

    @property
    def version(self) -> int:
        """The number of the version that this Dataset reads."""
        return self._table.manifest.version

    @property
    def pending(self) -> dict[str, int]:
        """By batch key or score, how many samples have it missing or out of date. `update` computes those."""
        return Pending([self._table]).counts

    @property
    def urls(self) -> list[str]:
        """The split's tars, for other readers. They hold every sample, whatever `where` selects.

        It is refused while they lack a change to the set, or hold a value that is out of date.
        """
        table = self._table
        whole = table.whole() if table.select else table
        require_current(whole, whole.schema.fields, if_stored=True)
        if not all(fragment.is_whole for fragment in table.fragments):
            raise WdsgenError(stale_note(table))
        shards = [
            shard for fragment in table.fragments for shard in fragment.groups[0].shards if shard.records
        ]
        files = [ShardFile(table.root, table.manifest, shard, None) for shard in shards]
        is_in_place = read_head(table.root).version == self.version
        urls = [(file.blob.location if is_in_place else file.find()).url for file in files]
        return [PinnedUrl(url) for url in urls] if self._is_pinned else urls

    @property
    def splits(self) -> list[str]:
        """The names of all the set's splits."""
        return list(self._table.manifest.splits)

    @property
    def fields(self) -> dict[str, Field]:
        """By batch key: each field's `name` in the tar, and a tensor's `dtype` and `shape`."""
        return dict(self._table.schema.fields)

    @property
    def variants(self) -> dict[str, Any]:
        """What `encode` stored: a "flip", the most "captions" of a sample, and "resolutions"."""
        keys = self._table.schema.member_names
        captions = sum(key.startswith("caption") and is_caption_variant(key) for key in keys) + 1
        return {
            "flip": f"latents{FLIP}" in keys,
            "captions": captions,
            "resolutions": self._table.schema.resolutions,
        }

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes, where the source had them."""
        return self._table.manifest.classes

    @property
    def null(self) -> "dict[str, torch.Tensor] | None":
        """For `cfg_dropout`, by batch key: the encoded empty prompt, and the null class."""
        return {key: npy.to_tensor(array.copy()) for key, array in self._table.null.items()} or None

    @property
    def stats(self) -> dict[str, dict[str, float]]:
        """Each score's count, mean, population std, min and max in the train split, whichever is open."""
        return {name: dict(values) for name, values in self._table.train_stats.items()}

    @property
    def latent_scale(self) -> float | list[float] | None:
        """What `sample_latents` multiplies by, for all channels or for each, if the set records it."""
        return self._table.manifest.latent_scale

    @property
    def latent_shift(self) -> float | list[float] | None:
        """What `sample_latents` subtracts before it scales, if the set records it."""
        return self._table.manifest.latent_shift

    @cached_property
    def _stale_rows(self) -> dict[str, np.ndarray]:
        """By a producer's key, the rows that have a field of it which is pending."""
        table, found = self._table, {}
        for key in table.marks.producers.keys() & table.schema.fields.keys():
            if (is_pending := pending_samples(table, key)) is not None:
                found[key] = np.zeros(table.split.rows, bool)
                found[key][table.selected_rows()] = is_pending & has_value(table, key)
        return found

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """Each key's sample number, or -1 if several samples have the key, as in tars from other tools."""
        numbers: dict[str, int] = {}
        for number, key in enumerate(self._table.selected(self._table.catalog.column("key")).tolist()):
            numbers[key] = -1 if key in numbers else number
        return numbers

    def _row(self, sample: int | str) -> int:
        if isinstance(sample, str):
            if sample not in self._numbers:
                raise MissingKeyError(
                    f"{self!r} has no sample with the key {sample!r}. `wdsgen ls` lists its keys."
                )
            if self._numbers[sample] < 0:
                raise WdsgenError(f"Several samples of {self!r} have the key {sample!r}. Ask by number.")
            sample = self._numbers[sample]
        if not -len(self) <= operator.index(sample) < len(self):
            raise IndexError(f"{self!r} has {len(self):,} samples, and no number {sample}.")
        return int(self._table.rows_of(np.array(operator.index(sample) % len(self))))


def table_of(dataset: Dataset) -> Table:
    """A Dataset's table. This is no method, so that a Dataset shows users only its public names."""
    return dataset._table


def is_pinned(dataset: Dataset) -> bool:
    """Whether the user named the version."""
    return dataset._is_pinned


def stale_note(table: Table) -> str:
    """What to say of a split whose tars lack changes that only the index has."""
    return (
        f"Other readers do not see version {table.manifest.version} of {table.root}: the tars of its "
        f"{table.name} split lack later changes. `wdsgen compact` brings them up to date, "
        "and read_shards takes a Dataset."
    )
