"""Writing a set from Python, one sample at a time."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa

from wdsgen.runtime.arguments import parse_bytes
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.shards import npy
from wdsgen.shards.destination import Destination, check_split_name, shard_name
from wdsgen.shards.index import write_index
from wdsgen.shards.limits import Limits
from wdsgen.shards.manifest import Manifest, Shard
from wdsgen.shards.null import check_null, make_null, read_null, same_null, write_null
from wdsgen.shards.records import Encoding, Record, make_record
from wdsgen.shards.schema import Schema
from wdsgen.shards.shard import ShardWriter, index_rows
from wdsgen.storage.location import Location, Options, Url

_KEY = re.compile(r"(?!__[^/]*__/)[!-\-0-\[\]-~]+(/[!-\-0-\[\]-~]+)*")
"""Printable ASCII without dots, since readers split a member's name at its first dot."""


class Writer:
    """Writes one split of a set, in the order given. The set is finished when the block ends without error.

    >>> with Writer("set") as writer:
    ...     writer.write({"latents.npy": tensor, "caption.txt": "a cat"})

    Args:
        dest: A folder or fsspec URL: empty, or a set that does not have this split yet.
        null: The encoded empty prompt, for `cfg_dropout`: a tensor [L,D], or a dict with "text", and
            optionally "mask" and "pooled".
        dtype: Store floating tensors in this dtype rather than their own.
        classes: The name of each class.
        latent_scale, latent_shift: For `sample_latents`: a number, or one for each channel.
        overwrite: Replace the whole set at `dest`.

    Attributes:
        counts: How many captions and loss masks were filled in, and how many images encoded.
    """

    def __init__(
        self,
        dest: Url,
        *,
        split: str = "train",
        shard_size: int | str = "256MB",
        null: Any = None,
        dtype: Any = None,
        classes: Sequence[str] | None = None,
        latent_scale: float | Sequence[float] | None = None,
        latent_shift: float | Sequence[float] | None = None,
        max_pixels: int = Limits.max_pixels,
        max_array_size: int | str = Limits.max_array_size,
        overwrite: bool = False,
        storage_options: Options = None,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._split = check_split_name(split)
        self._shard_size = parse_bytes("shard_size", shard_size)
        limits = Limits(max_pixels=max_pixels, max_array_size=parse_bytes("max_array_size", max_array_size))
        self._encoding = Encoding(dtype=None if dtype is None else npy.float_name(dtype), limits=limits)
        self._null = {} if null is None else make_null(null)
        self._overwrite = overwrite
        self._destination = Destination(Location(dest, storage_options), overwrite=overwrite)
        self._manifest = self._manifest_to_extend()
        self._adopt("classes", None if classes is None else [str(name) for name in classes])
        for name, value in (("latent_scale", latent_scale), ("latent_shift", latent_shift)):
            self._adopt(name, None if value is None else np.squeeze(npy.widen(npy.to_array(value))).tolist())

        self._schema: Schema | None = None
        self._stacked: str | None = None
        self._shards: list[tuple[Shard, pa.Table]] = []
        self._file = ExitStack()
        self._shard: ShardWriter | None = None
        self._count = 0
        self._named: set[str] = set()
        self._groups: set[int | None] = set()
        self._group: int | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._abandon()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: fields by their names in the tar, with an optional `__key__` and `__group__`.

        A sample that is refused leaves the writer as it was, so writing can go on.
        """
        if self._closed:
            raise WdsgenError(f"The Writer of {self._destination.root} is closed.")
        if not isinstance(sample, Mapping) or not all(type(name) is str for name in sample):
            raise WdsgenError('A sample is a dict such as {"latents.npy": tensor, "caption.txt": "a cat"}.')
        try:
            record = make_record(sample, self._key(sample), f"sample {self._count}", self._encoding)
            schema = self._schema or Schema.like(record)
            schema.admit(record)
            if record.group != self._group and record.group in self._groups:
                raise WdsgenError(
                    "its group was left earlier, and a group's samples must be written together"
                )
            data, starts = record.packed()
            rows = index_rows(record, data, starts, list(schema.fields), self._count)
        except WdsgenError as error:
            named = f" ({sample['__key__']!r})" if "__key__" in sample else ""
            raise WdsgenError(f"Sample {self._count}{named} cannot be written: {error}.") from None
        try:
            self._shard_for(record, schema).add(data, rows)
        except (OSError, StorageError):
            self._abandon()
            with (self._destination.root / self._shard_name()).explaining("write"):
                raise
        self._count += 1
        self._group = record.group
        self._groups.add(record.group)
        if sample.get("__key__") is not None:
            self._named.add(record.key)
        if record.notes:
            self.counts.update(record.notes)

    def close(self) -> None:
        """Finish the set."""
        if self._closed:
            return
        self._closed = True
        root = self._destination.root
        if self._schema is None:
            raise WdsgenError(
                f"No sample was written to the {self._split} split of {root}, so it was not made."
            )
        self._finish_shard()
        fields = list(self._schema.fields.values())
        self._manifest.splits[self._split] = write_index(
            root, self._split, fields, self._stacked, self._shards
        )
        if self._null:
            self._manifest.null = write_null(root, self._null)
        self._destination.finish(self._manifest)

    def _manifest_to_extend(self) -> Manifest:
        destination = self._destination
        destination.require_ours()
        manifest, claim = destination.manifest, destination.claim
        if self._overwrite:
            return Manifest(provenance={"command": "Writer"})
        if manifest and (self._split in manifest.splits or manifest.foreign):
            raise WdsgenError(
                f"{destination.root} already has a {self._split} split. "
                "Name another split, or pass overwrite=True to replace the whole set."
            )
        if claim and not manifest and claim.get("command") != "Writer":
            raise WdsgenError(
                f"{destination.root} holds an unfinished conversion. Finish it, or pass overwrite=True."
            )
        if destination.has_files_in(self._split) and self._split not in (claim or {}).get("splits", ()):
            raise WdsgenError(f"{destination.root / self._split} holds other data. Name another split.")
        if (
            manifest
            and manifest.null
            and self._null
            and not same_null(read_null(destination.root, manifest), self._null)
        ):
            raise WdsgenError(
                f"{destination.root} already has another null, and its splits share one. Leave null out."
            )
        return manifest or Manifest(provenance={"command": "Writer"})

    def _adopt(self, name: str, value: Any) -> None:
        if value is not None:
            if getattr(self._manifest, name) not in (None, value):
                raise WdsgenError(
                    f"{self._destination.root} already has other {name}, which its splits share."
                )
            setattr(self._manifest, name, value)

    def _key(self, sample: Mapping[str, Any]) -> str:
        # Automatic keys are not remembered, so that they cost no memory: they follow from the count.
        given = sample.get("__key__")
        key = f"{self._count:09d}" if given is None else str(given)
        if given is not None and not _KEY.fullmatch(key):
            raise WdsgenError("a key must be ASCII, without dots, spaces or backslashes")
        is_automatic = given is not None and len(key) == 9 and key.isdigit() and int(key) < self._count
        if key in self._named or (is_automatic and len(self._named) < self._count):
            raise WdsgenError(f"the key {key} is already taken")
        return key

    def _shard_for(self, record: Record, schema: Schema) -> ShardWriter:
        if self._schema is None:
            self._begin(schema)
            self._schema, self._stacked = schema, record.stacked
        continues_group = record.group is not None and record.group == self._group
        if self._shard and self._shard.size >= self._shard_size and not continues_group:
            self._finish_shard()
        if self._shard is None:
            location = self._destination.root / self._shard_name()
            file = self._file.enter_context(location.create(self._destination.staging))
            self._shard = ShardWriter(file, list(schema.fields))
        return self._shard

    def _begin(self, schema: Schema) -> None:
        """Nothing at the destination changes until there is a sample to put there."""
        text = schema.fields.get("text")
        check_null(self._null, text.shape[1] if text and text.shape else None)
        destination = self._destination
        claim = {"command": "Writer", "splits": [self._split]}
        if self._overwrite:
            destination.clear(claim)
        else:
            destination.remove_shards(
                set((destination.claim or {}).get("splits", ())) - set(self._manifest.splits)
            )
            destination.start(claim)

    def _shard_name(self) -> str:
        return shard_name(self._split, len(self._shards))

    def _finish_shard(self) -> None:
        if self._shard:
            with self._file:
                finished = self._shard.finish(self._shard_name())
            self._shards.append(finished)
            self._shard = None

    def _abandon(self) -> None:
        self._closed = True
        with suppress(WdsgenError):  # an error in the file's block is what removes it
            self._file.__exit__(WdsgenError, WdsgenError(), None)
