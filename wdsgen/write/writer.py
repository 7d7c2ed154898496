"""Writing a set from Python, one sample at a time."""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from types import TracebackType
from typing import Any, Self

import numpy as np

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import ALIGNED, REFERENCE, ROWS
from wdsgen.codecs.image.codec import SUFFIXES
from wdsgen.codecs.image.further import aligned_name, check_image_name, reference_name
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.optional import targets
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.codec import PAGES
from wdsgen.codecs.video.container import require_av
from wdsgen.codecs.video.controls import control_of, is_control
from wdsgen.format.films import FilmWriter
from wdsgen.format.fragments import Shard
from wdsgen.format.null import check_null, make_null
from wdsgen.format.paths import check_split_name
from wdsgen.runtime.arguments import check_choice, check_int, parse_bytes
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.ranks import find_rank
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url
from wdsgen.write.field_check import FieldCheck, fields_of
from wdsgen.write.index_writer import IndexWriter
from wdsgen.write.pending import PendingWrite
from wdsgen.write.records import Record, key_fault, record_of
from wdsgen.write.shard import ShardWriter, index_rows

_WORTH_A_THREAD = 8 << 20
_NOT_A_SAMPLE = 'A sample is a dict such as {"latents.npy": tensor, "caption.txt": "a cat"}.'


class Writer:
    """Writes one split of a set, in the order given. It commits when its block ends without an error.

    >>> with Writer("set") as writer:
    ...     writer.write({"latents.npy": tensor, "caption.txt": "a cat"})

    Until then no reader sees any of it. Writers of different splits can work at the same time.

    Args:
        dest: A folder or fsspec URL: empty, or a set that does not have this split yet.
        null: The encoded empty prompt, for `cfg_dropout`: a tensor [L,D], or a dict with "text", and
            optionally "mask" and "pooled".
        dtype: Store floating tensors in this dtype rather than their own.
        classes: The name of each class.
        latent_scale, latent_shift: For `sample_latents`: a number, or one for each channel.
        images: Further pictures, by name: {"source": "aligned", "style": "reference"}. A sample then has
            "source.jpg" (or .png or .webp, or beside a video "source.mp4"), and "style.jpg" with one picture
            or a list of them.
        video: Check each "mp4", "webm", "mov" or "mkv" as a video, and index it, so that it gives clips.
        keep_metadata: Leave position and owner tags in pictures and videos. By default they are removed.
        overwrite: Replace the whole set at `dest`, which stays as it is until the new one commits.
        append: Add to the split, or make it. Any number of processes can append at once.
        rank, world_size: Make one version together with the other ranks' Writers, with the samples in rank
            order. The last to close commits it.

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
        images: Mapping[str, str] | None = None,
        video: bool = False,
        keep_metadata: bool = False,
        max_pixels: int = Limits.max_pixels,
        max_array_size: int | str = Limits.max_array_size,
        overwrite: bool = False,
        append: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        storage_options: Options = None,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._split = check_split_name(split)
        self._shard_size = parse_bytes("shard_size", shard_size)
        limits = Limits(
            check_int("max_pixels", max_pixels), max_array_size=parse_bytes("max_array_size", max_array_size)
        )
        dtype = None if dtype is None else npy.float_name(dtype)
        self._options = StoreOptions(
            dtype=dtype, limits=limits, checks_videos=video, keep_metadata=keep_metadata, stores_films=True
        )
        self._images = _declared(images)
        if video:
            require_av()
        self._null = {} if null is None else make_null(null)
        self._root = Confined(dest, storage_options)
        self._films = FilmWriter(self._root)
        given = {
            "classes": None if classes is None else [str(name) for name in classes],
            "latent_scale": _numbers("latent_scale", latent_scale),
            "latent_shift": _numbers("latent_shift", latent_shift),
        }
        shared = {name: value for name, value in given.items() if value is not None}
        if append and overwrite:
            raise WdsgenError("A Writer can append or overwrite, not both. Leave one out.")
        ranks = None if rank is None and world_size is None else find_rank(rank, world_size)
        self._pending = PendingWrite(
            self._root, split, shared, self._null, append=append, overwrite=overwrite, ranks=ranks
        )
        # Automatic keys must differ from those of every other Writer of the split.
        self._prefix = f"{uuid.uuid4().hex[:12]}-" if append else f"{ranks[0]:04d}-" if ranks else ""

        self._field_check: FieldCheck | None = None
        self._stacked: str | None = None
        if append:
            self._take_fields_from_set()
        self._shard: ShardWriter | None = None
        self._finishing: Future[tuple[Shard, Any]] | None = None
        self._named: set[str] = set()
        self._is_numbered = bytearray()  # for each sample; less memory than the automatic keys would take
        self._has_numbered = False
        self._left_groups: set[int | None] = set()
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
            with suppress(WdsgenError):
                self._abandon(WdsgenError())

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add a sample: fields by their names in the tar, with an optional `__key__` and `__group__`.

        Every sample has the fields of the first. A caption or loss mask that is None is filled in.
        After a sample is refused, writing can go on.
        """
        if self._closed or self._failed:
            raise WdsgenError(f"The Writer of {self._root} is closed.")
        fields = _fields_in(sample)
        number, given_key = len(self._is_numbered), sample.get("__key__")
        try:
            key, group = self._key(given_key, number), sample.get("__group__")
            if group is None and ROWS in fields:
                group = key  # as in a plain pipeline, a record's rows are a group
            fields = _with_kinds(fields, self._images) if self._images else fields
            record = record_of(fields, group, key, f"sample {self._prefix}{number}", self._options)
            if (group := record.group) in self._left_groups:
                raise WdsgenError(
                    "its group was left earlier, and a group's samples must be written together"
                )
            if record.stacked != self._stacked and self._field_check:
                raise WdsgenError(f"it stacks {record.stacked or 'nothing'}, unlike the samples before it")
            field_check = self._field_check or FieldCheck(fields_of(record, also=fields))
            field_check.admit(record)
            data, starts = record.packed()
            rows = index_rows(record, data, starts, field_check.keys, number)
        except WdsgenError as error:
            named = "" if given_key is None else f" ({given_key!r})"
            raise WdsgenError(f"Sample {number}{named} cannot be written: {error}.") from None
        try:
            shard = self._shard
            if shard is None or shard.size >= self._shard_size:
                shard = self._shard_for(record, field_check)
            shard.add(data, rows)
            if record.films:
                self._films.add(record.films)
        except BaseException as error:  # the shard may hold a part of the record
            self._abandon(error)
            raise
        self._is_numbered.append(given_key is None)
        if given_key is None:
            self._has_numbered = True
        else:
            self._named.add(key)
        if group != self._group:
            if number:
                self._left_groups.add(self._group)
            self._group = group
        if record.notes:
            self.counts.update(record.notes)

    def close(self) -> None:
        """Commit what was written, as a new version of the set."""
        if self._failed:
            raise WdsgenError(f"{self._root / self._split} is unfinished after an error. Write it again.")
        if self._closed:
            return
        fragment = None
        try:
            if self._is_numbered and self._field_check:
                self._finish_shard()
                self._wait_for_shard()
                fragment = self._index.finish_fragment(list(self._field_check.seen.values()), self._stacked)
        except BaseException as error:
            self._abandon(error)
            raise
        self._failed = True  # until the commit has worked
        self._pending.commit(fragment, self._index.class_count if fragment else None)
        self._closed, self._failed = True, False

    @cached_property
    def _index(self) -> IndexWriter:
        """Made on first use, when the set's folder is there for it."""
        return IndexWriter(self._root, self._pending.folder)

    def _take_fields_from_set(self) -> None:
        """So that a sample that does not fit the split is refused as it is written, and not at the end."""
        base = self._pending.base
        if split := base.splits.get(self._split):
            optional = {*split.added, *targets(split.partial_keys)}
            self._field_check = FieldCheck(split.fields, optional, is_foreign=base.foreign)
            further = [one for one in split.fields if one.codec in (ALIGNED, REFERENCE)]
            further = [one for one in further if one.key not in split.partial_keys]
            controls = {one.key for one in split.fields if is_control(one.key)} - split.added.keys()
            known = {one.key: one.kind for one in further}
            self._images = known | {str(control_of(key)): ALIGNED.kind for key in controls} | self._images
            if any(one.key == PAGES for one in split.fields):
                self._options = replace(self._options, checks_videos=True)
            self._stacked = split.lists[-1].read(self._root)[-1].groups[0].layout.stacked

    def _key(self, given: Any, number: int) -> str:
        key = f"{self._prefix}{number:09d}" if given is None else str(given)
        if given is not None and (fault := key_fault(key)):
            raise WdsgenError(fault)
        if key in self._named or (self._has_numbered and given is not None and self._is_automatic(key)):
            raise WdsgenError(f"the key {key} is already taken")
        return key

    def _is_automatic(self, key: str) -> bool:
        """Whether an earlier sample got this key for lack of its own."""
        digits = key.removeprefix(self._prefix) if key.startswith(self._prefix) else ""
        is_earlier = len(digits) == 9 and digits.isdigit() and int(digits) < len(self._is_numbered)
        return is_earlier and bool(self._is_numbered[int(digits)])

    def _shard_for(self, record: Record, field_check: FieldCheck) -> ShardWriter:
        if not self._is_numbered:
            text = field_check.seen.get("text")
            check_null(self._null, text.shape[1] if text and text.shape else None)
            self._field_check, self._stacked = field_check, record.stacked
        if self._shard and self._shard.size >= self._shard_size:
            continues_group = record.group is not None and record.group == self._group
            if not continues_group:
                self._finish_shard()
        if self._shard is None:
            self._shard = ShardWriter(self._root, self._pending.folder, field_check.keys)
        return self._shard

    def _finish_shard(self) -> None:
        """A large shard is flushed or uploaded on a thread, while the next one is written."""
        self._wait_for_shard()
        if self._shard and self._shard.size >= _WORTH_A_THREAD:
            thread = ThreadPoolExecutor(1, "wdsgen")
            self._finishing = thread.submit(self._shard.finish)
            thread.shutdown(wait=False)
        elif self._shard:
            finished = self._shard.finish()
            self._index.add(*finished)
        self._shard = None

    def _wait_for_shard(self) -> None:
        if self._finishing:
            finished = self._finishing.result()
            self._index.add(*finished)
            self._finishing = None

    def _abandon(self, error: BaseException) -> None:
        """Give up after `error`. It raises a clearer one in its place, where it can."""
        if self._closed or self._failed:
            return
        self._failed = True
        try:
            if self._finishing:  # or its file could appear after the others are deleted
                wait([self._finishing])
            if self._shard:
                self._shard.abandon(error)
        finally:
            self._pending.abandon()
            if isinstance(error, StorageError | OSError):
                self._pending.raise_if_lost()


def _fields_in(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the sample without `__key__` and the like."""
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise WdsgenError(_NOT_A_SAMPLE)
    fields = {**sample}
    for name in _special_names(*fields):
        del fields[name]
    return fields


@lru_cache(64)
def _special_names(*names: Any) -> list[str]:
    if not all(isinstance(name, str) for name in names):
        raise WdsgenError(_NOT_A_SAMPLE)
    return [name for name in names if name.startswith("__")]


def _declared(images: Any) -> dict[str, str]:
    if not isinstance(images, Mapping | None):
        raise WdsgenError(f'images must be a dict such as {{"source": "aligned"}}, not {images!r}.')
    kinds = (ALIGNED.kind, REFERENCE.kind)
    return {
        check_image_name(name): check_choice(f"The kind of {name}", kind, kinds)
        for name, kind in (images or {}).items()
    }


def _with_kinds(sample: Mapping[str, Any], images: Mapping[str, str]) -> dict[str, Any]:
    """The sample, with its further pictures under the names that they have in a tar."""
    named = {}
    for given, value in sample.items():
        name, _, suffix = given.rpartition(".")
        if name in images and is_control(aligned_name(name, suffix)):
            if images[name] != ALIGNED.kind:
                raise WdsgenError(f'{given} is a video, which cannot be a reference. Declare it as "aligned"')
            named[aligned_name(name, suffix)] = value
        elif name not in images or suffix not in SUFFIXES:
            named[given] = value
        elif images[name] == ALIGNED.kind:
            named[aligned_name(name, suffix)] = value
        else:
            pictures = value if isinstance(value, list | tuple) else [value]
            if any(one is None for one in pictures):
                raise WdsgenError(f"one of its references in {given} is None")
            named |= {reference_name(name, number, suffix): one for number, one in enumerate(pictures, 1)}
    found = {given.partition("@")[0] for given, value in named.items() if value is not None}
    if missing := [name for name in images if name not in found]:
        raise WdsgenError(f"it lacks the picture {missing[0]}.jpg (or .png or .webp)")
    return named


def _numbers(name: str, value: Any) -> float | list[float] | None:
    if value is None:
        return None
    with suppress(WdsgenError):
        array = np.squeeze(npy.widen(npy.to_array(value))).astype(float)
        if array.ndim < 2 and array.size and np.isfinite(array).all():
            return array.tolist()
    raise WdsgenError(f"{name} must be a number, or one for each channel, not {value!r}.")
