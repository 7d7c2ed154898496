"""From samples' members to one batch of arrays, each made by its field's codec."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsgen.codecs.base import Allocate, BatchOptions, Column, RowError, Target
from wdsgen.codecs.fields import TENSOR, decode_value, parse_field_name
from wdsgen.codecs.image import ppm
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.image.further import is_further_reference
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.spatial.column import Overlay, SpatialColumn
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import MASKS, repeat_padding
from wdsgen.codecs.variants import is_variant
from wdsgen.codecs.video.column import ClipColumn
from wdsgen.codecs.video.control_column import ControlColumn
from wdsgen.codecs.video.controls import clip_key, control_of, is_pages
from wdsgen.read.gather import Members
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError


@dataclass(frozen=True)
class DecodeOptions:
    """Which fields to decode, and how. Most of these are arguments of the `decode` stage."""

    size: Size | None = None
    keys: frozenset[str] | None = None
    """The batch keys to decode. None stands for all."""
    text_length: int | None = None
    exact: bool = False
    left_out: frozenset[str] = frozenset()
    replaced: frozenset[str] = frozenset()
    """The batch keys that a later stage makes anew. They are neither read nor decoded."""
    frames: tuple[int, ...] = ()
    """The lengths that a clip may have. With any, pictures and videos make the batch key `video`."""
    fps: float | None = None
    patch: int | None = None
    """In a pack, the side of a token, in latent cells."""
    ignores_stored_crop: bool = False
    """The stored size conditioning is that of the latents, and says nothing about the stored pictures."""
    audio: int | None = None
    """The sample rate of the clips' sound. None if it is not decoded."""
    overlays: tuple[tuple[str, Overlay], ...] = ()
    """The user's own fields that move with the picture, by batch key."""
    repeats_padding: bool = False
    """Text is padded with its last row, and not with zeros."""

    def refits(self, key: str, is_cropped: bool) -> bool:
        """Whether this field takes its size from a crop, so that its stored shape makes no buckets."""
        return any(key == own and (is_cropped or one.follows_latents) for own, one in self.overlays)

    def batch_key(self, key: str) -> str:
        """The batch key that a field goes into. With `frames`, pictures and videos go into `video`."""
        return clip_key(key) if self.frames else key

    def wants(self, key: str) -> bool:
        # Every batch gets its groups from the batching stage.
        if key in ("group", "rows") or is_pages(key) or is_variant(key) or key in self.left_out:
            return False
        return key not in self.replaced and (self.keys is None or key in self.keys)

    def wants_field(self, name: str) -> bool:
        """Whether to decode the field with this name in a tar. Further references come with the first."""
        key, codec = parse_field_name(name)
        if self.keys and is_further_reference(key, codec, self.keys):
            return not is_variant(key)
        return self.wants(self.batch_key(key))

    def stored_keys(self, names: Iterable[str]) -> frozenset[str] | None:
        """The batch keys to read from a set that has fields of these names, or None for all."""
        if self.keys is None and not self.replaced:
            return None
        wanted = frozenset(parse_field_name(name)[0] for name in names if self.wants_field(name))
        return wanted.union(self.keys or ()) - self.replaced


class Collator:
    """Builds a batch from members that are added in any order, so that each is used while it is in cache.

    Memory is used again from batch to batch, so it keeps track of the rows that were written. In the end each
    other row either gets its codec's stand-in or is an error.

    Args:
        names: The fields, by their names in the tar.
        keys: The samples' keys.
        longest_text: The most tokens that one of the samples has.
    """

    def __init__(
        self,
        options: DecodeOptions,
        names: Iterable[str],
        keys: Sequence[str],
        longest_text: int,
        views: Sequence[View] | None = None,
        allocate: Allocate = np.empty,
    ) -> None:
        self._keys, self._options = keys, options
        self._names = {parse_field_name(name)[0]: name for name in names if options.wants_field(name)}
        if options.ignores_stored_crop:
            self._names = {key: name for key, name in self._names.items() if key not in SIZE_KEYS}
        text_length = options.text_length or longest_text
        for text, mask in MASKS.items():
            if text_length and text in self._names and parse_field_name(self._names[text])[1] is TENSOR:
                self._names.setdefault(mask, f"{mask}.npy")
        clip = (options.frames, options.fps, options.patch, options.audio)
        batch = BatchOptions(len(keys), allocate, options.size, options.exact, views, text_length, *clip)
        self._columns: dict[str, Column] = {}
        controls = set(map(control_of, self._names))
        for key, name in self._names.items():
            batch_key = options.batch_key(key)
            if overlay := dict(options.overlays).get(key):
                self._columns[key] = SpatialColumn(key, batch, overlay)
            elif batch_key not in self._columns:
                make_column = parse_field_name(name)[1].column if batch_key == key else ClipColumn
                if options.frames and batch_key in controls:
                    make_column = ControlColumn
                self._columns[batch_key] = make_column(batch_key, batch)
        self._is_filled = {key: np.zeros(len(keys), bool) for key in self._columns}

    def use_names(self, names: Mapping[str, str]) -> None:
        """Set the names of the next members, by batch key. They can differ between a mixture's sets."""
        self._names.update((key, name) for key, name in names.items() if key in self._names)

    def wants(self, key: str) -> bool:
        return key in self._names

    def add(self, key: str, rows: np.ndarray, members: Members) -> None:
        name, column = self._names[key], self._columns[self._options.batch_key(key)]
        if isinstance(members, np.ndarray):
            if name.endswith("npy") and column.put_encoded(rows, members):
                self._is_filled[key][rows] = True
                return
            members = [member.data for member in members]
        is_filled = self._is_filled[column.key]
        is_in_place = column.crops_in_place and name.endswith(ppm.SUFFIX)
        for row, member in zip(rows.tolist(), members, strict=True):
            if member is not None:
                try:
                    column.put_member(key, row, member if is_in_place else decode_value(name, member))
                except WdsgenError as error:
                    raise self._error(row, error) from None
                is_filled[row] = True

    def target(self, key: str) -> Target | None:
        return self._columns[self._options.batch_key(key)].target

    def mark_filled(self, key: str, rows: np.ndarray) -> None:
        self._is_filled[key][rows] = True

    def finish(self) -> dict[str, Any]:
        for key, column in list(self._columns.items()):
            missing, name = np.flatnonzero(~self._is_filled[key]), self._names.get(key, "a picture or video")
            if not len(missing) or column.fill(missing, self._columns):
                continue
            all_lack_it = len(missing) == len(self._keys)
            if not (all_lack_it and is_further_reference(*parse_field_name(name), self._names)):
                raise self._error(missing[0], f"it lacks {name}, which others in its batch have")
            del self._columns[key]  # this bucket has fewer references than the set
        try:
            batch = {key: column.finish(self._columns) for key, column in self._columns.items()}
        except RowError as error:
            raise self._error(error.row, error) from None
        options = self._options
        if options.repeats_padding and "text" in batch:
            repeat_padding(batch["text"], batch["mask"])
        # Pictures that are not cropped get size conditioning only if it is asked for by name.
        if options.size or options.keys or options.patch or options.audio:
            for column in self._columns.values():
                for key, value in column.further_keys(batch).items():
                    if key not in SIZE_KEYS or options.wants(key):
                        batch[key] = value
        return batch

    def _error(self, row: int, cause: object) -> WdsgenError:
        return WdsgenError(f"Sample {self._keys[row]!r}: {cause}.")


class RawSamples:
    """Collects members undecoded, into a dict for each sample as a tar reader gives it."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.samples: list[dict[str, Any]] = [{"__key__": key} for key in keys]
        self._names: Mapping[str, str] = {}

    def use_names(self, names: Mapping[str, str]) -> None:
        self._names = names

    def wants(self, key: str) -> bool:
        return key != "rows"

    def add(self, key: str, rows: np.ndarray, members: Members) -> None:
        is_matrix = isinstance(members, np.ndarray)
        for row, member in zip(rows.tolist(), members, strict=True):
            if is_matrix or isinstance(member, memoryview):
                self.samples[row][self._names[key]] = member.tobytes()
            elif member is not None:  # a stacked record's row, which is decoded
                self.samples[row][self._names[key]] = (
                    member.copy() if isinstance(member, np.ndarray) else member
                )

    def target(self, key: str) -> None:
        return None

    def mark_filled(self, key: str, rows: np.ndarray) -> None:
        """Never called, as there are no targets."""


def collate(
    samples: Sequence[Mapping[str, Any]],
    options: DecodeOptions,
    views: Sequence[View] | None = None,
    allocate: Allocate = np.empty,
) -> dict[str, Any]:
    """Collate samples from a stream: dicts from member names to bytes or decoded values."""
    keys = [str(sample.get("__key__", i)) for i, sample in enumerate(samples)]
    names: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if not name.startswith("__") and options.wants_field(name):
            names.setdefault(parse_field_name(name)[0], []).append(name)
    columns: dict[str, list[Any]] = {}
    for key, (name, *others) in names.items():
        try:
            if others or key == "text":  # such as jpg in one sample and png in the next
                columns[name.removesuffix(".gz")] = [_one_of([name, *others], sample) for sample in samples]
            else:
                columns[name] = [sample.get(name) for sample in samples]
        except WdsgenError as error:
            raise WdsgenError(f"One of the samples {keys[0]!r} to {keys[-1]!r}: {error}.") from None
    texts = next(
        (values for name, values in columns.items() if parse_field_name(name) == ("text", TENSOR)), []
    )
    longest = max((len(text) for text in texts if text is not None and text.ndim), default=0)
    collator = Collator(options, columns, keys, longest, views, allocate)
    for name, values in columns.items():
        collator.add(parse_field_name(name)[0], np.arange(len(samples)), values)
    return collator.finish()


def _one_of(names: list[str], sample: Mapping[str, Any]) -> Any:
    """The decoded value of the sample's member that has one of these names, or None."""
    present = [name for name in names if name in sample]
    if len(present) > 1:
        raise WdsgenError(
            f"{' and '.join(present)} have the same batch key; remove one with an earlier stage"
        )
    return decode_value(present[0], sample[present[0]]) if present else None


def to_tensors(batch: Mapping[str, Any]) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return list(map(convert, value))
        return npy.to_tensor(value) if isinstance(value, np.ndarray) else value

    return {key: convert(value) for key, value in batch.items()}


def only_sample(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The sample in a batch of one, without the batch dimension."""
    return {key: int(value[0]) if key in ("cls", "group") else value[0] for key, value in batch.items()}
