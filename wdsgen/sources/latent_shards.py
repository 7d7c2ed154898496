"""Files that each hold the latents and text embeddings of many samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.roles import Role
from wdsgen.inputs.splits import splits_of
from wdsgen.inputs.tensors import is_mappable, load_tensors, open_tensors
from wdsgen.inputs.vocabulary import TENSOR_SUFFIXES
from wdsgen.jobs.samples import LazySample
from wdsgen.runtime.arguments import check_int, counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, Source, is_too_large
from wdsgen.sources.summary import note_splits, note_unread
from wdsgen.storage.location import Entry, Location
from wdsgen.write.sample import Sample

_KEYS = {
    "latents": ("latents.npy", "NCHW"),
    "text_embeddings": ("text.npy", "NLD"),
    "text_mask": ("mask.npy", "NL"),
    "teacher_features": ("teacher.npy", "NTF"),
}
_WINDOW = 64 << 20
"""How much is read through one mapping. Its pages count as the worker's memory until it is closed."""


_Rows = tuple[int, int | None]
"""A chunk's data: the size of its file, and its number of rows or None for all."""


class _Mapped(NamedTuple):
    name: str
    arrays: dict[str, np.ndarray]
    notes: list[str]
    room: int
    """How many more rows may be read through it."""


class LatentShards(Source[_Rows]):
    kind = "latent-shards"
    looks_for = "*.pt files with latents, text_embeddings and text_mask"
    _mapped: _Mapped | None = None

    @dataclass(frozen=True)
    class Options:
        max_text_tokens: int | None = option(None, "Refuse text embeddings with more tokens.")

        def __post_init__(self) -> None:
            if self.max_text_tokens is not None:
                check_int("max_text_tokens", self.max_text_tokens)

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        files, images = listing.ending(*TENSOR_SUFFIXES), listing.roles.having(Role.IMAGE, Role.VIDEO)
        if len(files) <= len(images) or not images:
            return len(files) > len(images)
        # Checkpoints and a trainer's cached latents can outnumber the photographs that they lie among.
        tried = (files[0], files[len(files) // 2])
        if not listing.root.is_local and max(file.size for file in tried) > _WINDOW:  # too large to fetch
            return not listing.roles.captions
        return any(_has_shard_keys(listing.root / file.name) for file in tried)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[_Rows]]:
        files = listing.ending(*TENSOR_SUFFIXES)
        splits = splits_of(entry.name for entry in files)
        self.note(f"The samples are the rows of the tensors in {counted(len(files), 'file')}.")
        note_splits(self, splits)
        note_unread(self, listing, splits.keys())
        for entry in files:
            chunk: InputChunk[_Rows] = InputChunk(
                entry.name, entry.size, stamp=entry.stamp, split=splits[entry.name]
            )
            if not (arrays := self._peek(entry)):
                samples, is_coarse = max(entry.size >> 18, 1), is_too_large(entry.size, chunk_size)
                yield chunk._replace(samples=samples, data=(entry.size, None), is_coarse=is_coarse)
                continue
            count, size = len(arrays["latents"]), _row_size(arrays)
            step = max(chunk_size // size, 1)
            for start in range(0, count, step):
                rows = min(step, count - start)
                yield chunk._replace(size=rows * size, samples=rows, start=start, data=(entry.size, rows))

    def read(self, chunk: InputChunk[_Rows]) -> Iterator[LazySample]:
        row, rows = chunk.start, chunk.data[1]
        with ExitStack() as stack:
            load = None
            while True:
                # A job's chunks of one file follow each other, and opening it costs more than a few rows.
                if not (mapped := self._mapped) or mapped.name != chunk.name or mapped.room <= 0:
                    load = load or stack.enter_context(
                        open_tensors(self.root / chunk.name, self.reading.limits)
                    )
                    content = load()
                    arrays = self._arrays(content, chunk.data[0])
                    notes = [f"ignored values of {key}" for key in content if key not in _KEYS]
                    mapped = _Mapped(chunk.name, arrays, notes, max(_WINDOW // _row_size(arrays), 1))
                count = len(mapped.arrays["latents"])
                if (stop := count if rows is None else chunk.start + rows) > count:
                    raise WdsgenError("it changed during the conversion")
                window = range(row, min(row + mapped.room, stop))
                self._mapped = None if rows is None else mapped._replace(room=mapped.room - len(window))
                for number in window:
                    yield LazySample(
                        f"{chunk.name}, row {number}", partial(_sample, mapped.arrays, number, mapped.notes)
                    )
                if (row := window.stop) == stop:
                    return

    def samples(self, chunks: Sequence[InputChunk[_Rows]]) -> Iterator[LazySample]:
        try:
            yield from super().samples(chunks)
        finally:
            self._mapped = None

    def _peek(self, file: Entry) -> dict[str, np.ndarray] | None:
        """None if the file is best read whole, or is unusable: `read` says why, and can be skipped."""
        location = self.root / file.name
        try:
            return (
                self._arrays(load_tensors(location, self.reading.limits), file.size)
                if is_mappable(location)
                else None
            )
        except WdsgenError:
            return None

    def _arrays(self, content: Any, file_size: int) -> dict[str, np.ndarray]:
        present = [key for key in content if content[key] is not None] if isinstance(content, Mapping) else []
        if missing := [key for key in list(_KEYS)[:3] if key not in present]:
            has = ", ".join(map(str, present[:10])) or f"only a {type(content).__name__}"
            hint = ". If it is the encoded empty prompt, name it with --null" if "latents" in missing else ""
            raise WdsgenError(f"it has no {' or '.join(missing)}; it has {has}{hint}")
        arrays = {key: _array(key, content[key]) for key in _KEYS if key in present}
        count, _, height, width = arrays["latents"].shape
        if count > file_size:  # views made by expand() take no room in a file
            raise WdsgenError(f"it claims {count:,} rows in {file_size:,} bytes, so it cannot hold them")
        tokens = arrays["text_embeddings"].shape[1]
        starts = {"text_mask": (count, tokens), "teacher_features": (count, height * width)}
        for key, array in arrays.items():
            start = starts.get(key, (count,))
            if array.shape[: len(start)] != start:
                raise WdsgenError(
                    f"{key} has shape {list(array.shape)}, and must start with {list(start)} "
                    f"for {count} latents of {width}×{height} and {tokens} tokens"
                )
        if tokens > (limit := self.options.max_text_tokens or tokens):
            raise WdsgenError(f"its text has {tokens} tokens, over the limit of {limit} (--max-text-tokens)")
        return arrays


def _has_shard_keys(location: Location) -> bool:
    try:
        content = load_tensors(location, Limits())
    except WdsgenError:
        return False
    return isinstance(content, Mapping) and "latents" in content and "text_embeddings" in content


def _array(key: str, value: Any) -> np.ndarray:
    sides = _KEYS[key][1]
    if not npy.is_tensor(value) and not isinstance(value, np.ndarray):
        raise WdsgenError(f"{key} must be one tensor, not a {type(value).__name__}")
    array = npy.to_array(value)
    if array.ndim != len(sides) or not array.size:
        raise WdsgenError(
            f"{key} must have shape [{', '.join(sides)}], none of them 0, not {list(array.shape)}"
        )
    if key != "text_mask" and not npy.is_floating(array.dtype):
        raise WdsgenError(f"{key} must be floating, not {array.dtype}")
    return array


def _row_size(arrays: dict[str, np.ndarray]) -> int:
    return sum(array.nbytes // len(array) + MEMBER_OVERHEAD for array in arrays.values())


def _sample(arrays: dict[str, np.ndarray], row: int, notes: list[str]) -> Sample:
    return Sample({_KEYS[key][0]: array[row] for key, array in arrays.items()}, notes=list(notes))
