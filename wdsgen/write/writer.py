"""Writing a set from Python, one sample at a time."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from types import TracebackType
from typing import Any, Self

import numpy as np

from wdsgen.codecs import npy
from wdsgen.codecs.fields import ROWS
from wdsgen.codecs.limits import Limits
from wdsgen.format import tar
from wdsgen.format.null import check_null, make_null
from wdsgen.runtime.arguments import check_int, parse_bytes
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location, Options, Url
from wdsgen.write.addition import Addition
from wdsgen.write.destination import check_split_name, shard_name
from wdsgen.write.index_writer import IndexWriter
from wdsgen.write.records import Record, StoreOptions, make_record
from wdsgen.write.schema import Schema, fillable
from wdsgen.write.shard import ShardWriter, index_rows

_KEY = re.compile(r"[!-\-0-\[\]-~]+(/[!-\-0-\[\]-~]+)*")
"""Printable ASCII without dots, since readers split a member's name at its first dot."""


class Writer:
    """Writes one split of a set, in the order given. The set is finished when the block ends without error.

    >>> with Writer("set") as writer:
    ...     writer.write({"latents.npy": tensor, "caption.txt": "a cat"})

    Writers of different splits of one set can be open together in one process.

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
        limits = Limits(
            check_int("max_pixels", max_pixels), max_array_size=parse_bytes("max_array_size", max_array_size)
        )
        self._encoding = StoreOptions(dtype=None if dtype is None else npy.float_name(dtype), limits=limits)
        self._null = {} if null is None else make_null(null)
        self._root = Location(dest, storage_options)
        given = {
            "classes": None if classes is None else [str(name) for name in classes],
            "latent_scale": _numbers("latent_scale", latent_scale),
            "latent_shift": _numbers("latent_shift", latent_shift),
        }
        shared = {name: value for name, value in given.items() if value is not None}
        self._addition = Addition(self._root, split, shared, self._null, overwrite=overwrite)

        self._schema: Schema | None = None
        self._stacked: str | None = None
        self._target = self._root
        """What is being written."""
        self._file = ExitStack()
        self._shard: ShardWriter | None = None
        self._named: set[str] = set()
        self._is_numbered = bytearray()  # for each sample; less memory than the automatic keys would take
        self._groups: set[int | None] = set()
        self._group: int | None = None
        self._closed = self._failed = False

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

        Every sample has the fields of the first. A caption or loss mask that is None is filled in.
        After a sample is refused, writing can go on.
        """
        if self._closed or self._failed:
            raise WdsgenError(f"The Writer of {self._root} is closed.")
        if not isinstance(sample, Mapping) or not all(isinstance(name, str) for name in sample):
            raise WdsgenError('A sample is a dict such as {"latents.npy": tensor, "caption.txt": "a cat"}.')
        number, given_key = len(self._is_numbered), sample.get("__key__")
        try:
            record, schema = self._admitted(sample, number)
            data, starts = record.packed()
            rows = index_rows(record, data, starts, list(schema.fields), number)
        except WdsgenError as error:
            named = "" if given_key is None else f" ({given_key!r})"
            raise WdsgenError(f"Sample {number}{named} cannot be written: {error}.") from None
        try:
            self._shard_for(record, schema).add(data, rows)
        except BaseException:  # the shard may hold a part of the record
            self._abandon()
            with self._target.explaining("write"):
                raise
        self._is_numbered.append(given_key is None)
        if given_key is not None:
            self._named.add(record.key)
        self._group = record.group
        self._groups.add(record.group)
        if record.notes:
            self.counts.update(record.notes)

    def close(self) -> None:
        """Finish the set."""
        if self._failed:
            raise WdsgenError(f"{self._root / self._split} is unfinished after an error. Write it again.")
        if self._closed:
            return
        self._failed = True  # until all of this has worked
        if self._schema is None:
            raise WdsgenError(f"No sample was written to {self._root / self._split}, so it was not made.")
        self._finish_shard()
        fields = list(self._schema.fields.values())
        self._addition.finish(self._index.finish(fields, self._stacked))
        self._closed, self._failed = True, False

    @cached_property
    def _index(self) -> IndexWriter:
        """Made on first use, when the set's folder is there for it."""
        return IndexWriter(self._root, self._split)

    def _admitted(self, sample: Mapping[str, Any], number: int) -> tuple[Record, Schema]:
        key = self._key(sample.get("__key__"), number)
        if ROWS in sample and sample.get("__group__") is None:
            sample = {**sample, "__group__": key}  # as in a plain pipeline, a record's rows are a group
        record = make_record(sample, key, f"sample {number}", self._encoding)
        if record.group != self._group and record.group in self._groups:
            raise WdsgenError("its group was left earlier, and a group's samples must be written together")
        if self._schema and record.stacked != self._stacked:
            raise WdsgenError(f"it stacks {record.stacked or 'nothing'}, unlike the samples before it")
        schema = self._schema or Schema.like(record, fillable(sample))
        schema.admit(record)
        return record, schema

    def _key(self, given: Any, number: int) -> str:
        key = f"{number:09d}" if given is None else str(given)
        if given is not None:
            if not _KEY.fullmatch(key):
                raise WdsgenError("a key must be ASCII, without dots, spaces or backslashes")
            if tar.NOT_DATA.match(f"{key}.cls"):
                raise WdsgenError("readers pass over a folder whose name starts with __")
        is_earlier_number = len(key) == 9 and key.isdigit() and int(key) < number
        if key in self._named or (is_earlier_number and self._is_numbered[int(key)]):
            raise WdsgenError(f"the key {key} is already taken")
        return key

    def _shard_for(self, record: Record, schema: Schema) -> ShardWriter:
        if self._schema is None:  # nothing at the destination changes until there is a sample to put there
            text = schema.fields.get("text")
            check_null(self._null, text.shape[1] if text and text.shape else None)
            self._addition.begin()
            self._schema, self._stacked = schema, record.stacked
        continues_group = record.group is not None and record.group == self._group
        if self._shard and self._shard.size >= self._shard_size and not continues_group:
            self._finish_shard()
        if self._shard is None:
            self._target = self._root / self._shard_name()
            file = self._file.enter_context(self._target.create(self._addition.staging))
            self._shard = ShardWriter(file, list(schema.fields))
        return self._shard

    def _shard_name(self) -> str:
        return shard_name(self._split, len(self._index.shards))

    def _finish_shard(self) -> None:
        if self._shard:
            with self._file:
                finished = self._shard.finish(self._shard_name())
                self._addition.require_owned()
            self._index.add(*finished)
            self._shard = None

    def _abandon(self) -> None:
        self._failed = not self._closed
        with suppress(WdsgenError):  # an error in the file's block is what removes it
            self._file.__exit__(WdsgenError, WdsgenError(), None)


def _numbers(name: str, value: Any) -> float | list[float] | None:
    if value is None:
        return None
    with suppress(WdsgenError):
        array = np.squeeze(npy.widen(npy.to_array(value))).astype(float)
        if array.ndim < 2 and array.size and np.isfinite(array).all():
            return array.tolist()
    raise WdsgenError(f"{name} must be a number, or one for each channel, not {value!r}.")
