"""From raw samples to one batch of arrays, copying each payload straight into its row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs import npy
from wdsgen.codecs.crops import View, fit_image, fit_mask
from wdsgen.codecs.fields import Kind, decode_value, parse_field_name
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Column = list[Any] | np.ndarray
"""One field of several samples: their values or, where all are as long, their bytes as a matrix."""
Rows = slice | np.ndarray


@dataclass(frozen=True)
class DecodeOptions:
    size: Size | None = None
    keys: frozenset[str] | None = None
    """The batch keys to decode. None is all."""
    text_length: int | None = None
    exact: bool = False

    def wants(self, name: str) -> bool:
        key = parse_field_name(name)[0]
        # Every batch gets its groups from the batching stage.
        return key not in ("group", "rows") and (self.keys is None or key in self.keys)


class Target(NamedTuple):
    """Where the values go of an .npy member that has this header and size."""

    header: bytes
    rows: np.ndarray
    """uint8 [B, bytes]."""
    size: int


class Collator:
    """Builds a batch from parts that are added in turn, so that each is used while it is in cache."""

    def __init__(
        self,
        decoding: DecodeOptions,
        keys: Sequence[str],
        longest_text: int,
        views: Sequence[View] | None = None,
        allocate: Allocate = np.empty,
    ) -> None:
        self._decoding, self._keys, self._views, self._allocate = decoding, keys, views, allocate
        self._length = decoding.text_length or longest_text
        self.targets: dict[str, Target] = {}
        """By member name, once `add` has met such a member. A reader may fill these rows itself."""
        self._batch: dict[str, Any] = {}
        self._lengths: dict[int, int] = {}
        self._masks: dict[int, Any] = {}

    def add(self, rows: Rows, columns: Mapping[str, Column]) -> None:
        """Fill the batch's `rows`. A value of None is a missing caption or loss mask."""
        for name, column in columns.items():
            key, kind = parse_field_name(name)
            if isinstance(column, np.ndarray) and self._add_matrix(name, key, rows, column):
                continue
            values = [row.data for row in column] if isinstance(column, np.ndarray) else column
            numbers = range(len(self._keys))[rows] if isinstance(rows, slice) else rows.tolist()
            for row, value in zip(numbers, values, strict=True):
                try:
                    self._add_value(name, key, kind, row, value)
                except WdsgenError as error:
                    raise WdsgenError(f"Sample {self._keys[row]!r}: {error}.") from None

    def finish(self) -> dict[str, Any]:
        batch = self._batch
        if self._length and "text" in batch and "mask" not in batch:
            lengths = np.array([self._lengths.get(row, self._length) for row in range(len(self._keys))])
            batch["mask"] = np.arange(self._length) < lengths[:, None]
        if self._masks:
            batch["loss_mask"] = self._loss_masks()
        return batch

    def _add_matrix(self, name: str, key: str, rows: Rows, matrix: np.ndarray) -> bool:
        """Copy like arrays with one call. False if they are not alike."""
        target = self.targets.get(name) or self._target(name, key, matrix[0].data)
        if not target or target.size != matrix.shape[1]:
            return False
        if matrix[:, : len(target.header)].tobytes() != target.header * len(matrix):
            return False
        target.rows[rows] = matrix[:, len(target.header) :]
        return True

    def _target(self, name: str, key: str, member: memoryview) -> Target | None:
        if not name.endswith("npy") or parse_field_name(name)[1] is not Kind.TENSOR:
            return None
        header = npy.read_header(member)
        is_ragged = key in ("text", "mask") and self._length
        if header.fortran or not header.dtype.isnative or (is_ragged and header.shape[:1] != (self._length,)):
            return None
        out = self._array(key, header.shape, np.dtype(bool) if is_ragged and key == "mask" else header.dtype)
        if out.shape[1:] != header.shape or out.dtype != header.dtype or not out.size:
            return None
        rows = out.reshape(len(out), -1).view(np.uint8)
        return self.targets.setdefault(name, Target(bytes(member[: header.length]), rows, header.total))

    def _add_value(self, name: str, key: str, kind: Kind, row: int, value: Any) -> None:
        if value is None and key not in ("caption", "loss_mask") and kind is not Kind.JSON:
            raise WdsgenError(f"it lacks {name}, which others in its batch have")
        value = None if value is None else decode_value(name, value)
        if kind is Kind.TENSOR:
            self._add_array(key, row, value)
        elif kind is Kind.INTEGER:
            if not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**63:
                raise WdsgenError(f"{name} must be a whole number, not {value!r}")
            self._array(key, (), np.dtype(np.int64))[row] = value
        elif kind is Kind.IMAGE:
            pixels = fit_image(value, self._decoding.size, self._view(row), self._decoding.exact)
            self._put(key, row, pixels, "Give decode a size, or bucket_batch an aspect")
        elif kind is Kind.LOSS_MASK:
            self._masks[row] = value
        else:
            if key not in self._batch:
                self._batch[key] = [None] * len(self._keys)
            self._batch[key][row] = "" if value is None and kind is Kind.TEXT else value

    def _add_array(self, key: str, row: int, array: np.ndarray) -> None:
        if key not in ("text", "mask") or not self._length or not array.ndim:
            self._put(key, row, array, "Samples of different shapes need bucket_batch, or decode(fields=...)")
            return
        array = array[: self._length]
        if key == "mask":
            array = npy.widen(array) != 0
        else:
            self._lengths[row] = len(array)
        out = self._array(key, (self._length, *array.shape[1:]), array.dtype)[row]
        _check_fit(key, array, out[: len(array)], "A set must come from one text encoder")
        out[: len(array)] = array
        out[len(array) :] = 0

    def _put(self, key: str, row: int, array: np.ndarray, cure: str) -> None:
        out = self._array(key, array.shape, array.dtype)[row, ...]
        _check_fit(key, array, out, cure)
        out[...] = array

    def _array(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if key not in self._batch:
            self._batch[key] = self._allocate((len(self._keys), *shape), dtype)
        return self._batch[key]

    def _view(self, row: int) -> View:
        return self._views[row] if self._views else View()

    def _loss_masks(self) -> np.ndarray:
        """In the shape of the latents or, without them, of the image."""
        latents = self._batch.get("latents")
        like: Any = latents if latents is not None and latents.ndim == 4 else self._batch.get("image")
        size = self._decoding.size if like is None else (like.shape[-1], like.shape[-2])
        channels = latents.shape[1] if latents is not None and like is latents else 1
        for row, value in sorted(self._masks.items(), key=lambda item: item[1] is None):
            try:
                if value is None:
                    self._array("loss_mask", (channels, *(size or (1, 1))[::-1]), np.dtype(np.float32))[
                        row
                    ] = 1
                else:
                    weights = fit_mask(value, size, self._view(row))
                    self._put(
                        "loss_mask",
                        row,
                        np.broadcast_to(weights, (channels, *weights.shape)),
                        "Give decode a size",
                    )
            except WdsgenError as error:
                raise WdsgenError(f"Sample {self._keys[row]!r}: {error}.") from None
        return self._batch["loss_mask"]


def _check_fit(key: str, array: np.ndarray, out: np.ndarray, cure: str) -> None:
    if array.shape != out.shape or array.dtype != out.dtype:
        found, expected = (f"{npy.dtype_name(a.dtype)} {list(a.shape)}" for a in (array, out))
        raise WdsgenError(f"{key} is {found} where others in its batch are {expected}. {cure}")


def collate(
    samples: Sequence[Mapping[str, Any]],
    decoding: DecodeOptions,
    views: Sequence[View] | None = None,
    allocate: Allocate = np.empty,
) -> dict[str, Any]:
    """Collate samples that are dicts from member names to bytes or decoded values."""
    keys = [str(sample.get("__key__", i)) for i, sample in enumerate(samples)]
    names: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if not name.startswith("__") and decoding.wants(name):
            names.setdefault(parse_field_name(name)[0], []).append(name)
    columns = {}
    for key, (name, *others) in names.items():
        try:
            if others or key == "text":  # such as jpg in one sample and png in the next
                column = [_one_of([name, *others], sample) for sample in samples]
                name = name.removesuffix(".gz")
            else:
                column = [sample.get(name) for sample in samples]
        except WdsgenError as error:
            raise WdsgenError(f"One of the samples {keys[0]!r} to {keys[-1]!r}: {error}.") from None
        columns[name] = column
    texts = next(
        (column for name, column in columns.items() if parse_field_name(name) == ("text", Kind.TENSOR)), []
    )
    longest = max((len(text) for text in texts if text is not None and text.ndim), default=0)
    collator = Collator(decoding, keys, longest, views, allocate)
    collator.add(slice(None), columns)
    return collator.finish()


def _one_of(names: list[str], sample: Mapping[str, Any]) -> Any:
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
    """A batch of one, without its batch side."""
    return {key: int(value[0]) if key in ("cls", "group") else value[0] for key, value in batch.items()}
