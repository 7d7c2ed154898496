"""What a plan orders: the samples or prompt groups of the sets, sorted into buckets on the index alone."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.fields import TENSOR, Field
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching import Batching, BucketKey, shaping_keys

_CHUNK = 1 << 19
"""Columns are worked through in parts, since a set may have a hundred million rows."""


class Varying(NamedTuple):
    """A tensor whose shape makes buckets, beyond the latent grid."""

    field: Field
    axes: list[int]


def varying_shapes(tables: Sequence[Table], wanted: Collection[str]) -> list[Varying]:
    """The wanted tensors whose shapes differ within or between these sets."""
    if all(table.manifest.format_version == 1 for table in tables):
        return []  # such sets keep the order that they had in the first release
    varying = []
    for key in shaping_keys([key for key, field in tables[0].fields.items() if field.codec is TENSOR]):
        fields = [table.fields.get(key) or Field("") for table in tables]
        if key not in wanted or any(fields[0].mismatch(other) for other in fields):
            continue
        field = reduce(Field.merged, fields)
        shape = (field.shape or ())[: -2 if key == "latents" else None]
        axes = [axis for axis, size in enumerate(shape) if size is None]
        if axes := [axis for axis in axes if all(table.knows_dimension(key, axis) for table in tables)]:
            varying.append(Varying(field, axes))
    return varying


class Items:
    """One set's items, numbered in stored order or, if `in_source_order`, in that.

    Attributes:
        buckets: Each bucket's items, ascending.
        outliers: How many images `aspect_buckets` left out.
    """

    def __init__(
        self, table: Table, batching: Batching, varying: Sequence[Varying], in_source_order: bool
    ) -> None:
        if not len(table):
            raise WdsgenError(f"{table} has no samples that pass its `where`. Loosen that.")
        self.table, self.outliers = table, 0
        self._firsts: np.ndarray | None = None
        """The number of each item's first sample, or None where the items are just the samples."""
        self._counts: np.ndarray | None = None
        if batching.unit == "prompts" and (groups := table.column("group")) is not None:
            self._firsts, counts = _runs(groups)
            self._counts = counts if batching.takes_whole_groups else None
            if len(np.unique(groups[self._firsts])) < len(counts):
                raise WdsgenError(
                    f"The samples of a prompt group lie apart in {table}. "
                    "Write each group's samples together, in one shard."
                )
        if in_source_order and (positions := table.column("position")) is not None:
            self._rearrange(np.argsort(self._of_items(positions)))
        if (repeats := table.column("repeats")) is not None:
            self._rearrange(_passes(np.nan_to_num(self._of_items(repeats), nan=1).astype(np.int64)))
        self.count = len(table) if self._firsts is None else len(self._firsts)
        self.buckets = self._sorted_into_buckets(batching, varying)

    @property
    def sample_bytes(self) -> float:
        """What reading one sample takes, on average. A stacked row needs all that its group shares."""
        if self.table.is_stacked:
            return int(self.table.locate(np.zeros(1, np.int64)).extents()[:, 2].sum())
        return self.table.split.size / self.table.split.rows

    @property
    def samples_per_item(self) -> float:
        return 1 if self._counts is None else int(self._counts.sum()) / self.count

    def sizes(self, items: np.ndarray) -> np.ndarray:
        """How many samples each item has."""
        return np.ones(len(items), np.int64) if self._counts is None else self._counts[items]

    def rows(self, items: np.ndarray, within: np.ndarray | int = 0) -> np.ndarray:
        """The index's row for the sample `within` each item."""
        return self.table.rows_of((items if self._firsts is None else self._firsts[items]) + within)

    def _rearrange(self, order: np.ndarray) -> None:
        self._firsts = order if self._firsts is None else self._firsts[order]
        self._counts = None if self._counts is None else self._counts[order]

    def _of_items(self, column: np.ndarray) -> np.ndarray:
        return column if self._firsts is None else column[self._firsts]

    def _sorted_into_buckets(
        self, batching: Batching, varying: Sequence[Varying]
    ) -> dict[BucketKey, np.ndarray]:
        shapes, codes = self._shapes(varying)
        crops = self._add_crops(batching, codes, len(shapes))
        buckets: dict[int, list[np.ndarray]] = {}
        kind = np.int32 if self.count < 2**31 else np.int64
        small = np.min_scalar_type(len(shapes) * (len(crops) + 1))  # which numpy sorts by radix
        for start in range(0, self.count, _CHUNK):
            part = codes[start : start + _CHUNK].astype(small)
            order = np.argsort(part, kind="stable")
            firsts, _ = _runs(part[order])
            for first, items in zip(firsts, np.split((order + start).astype(kind), firsts[1:]), strict=True):
                buckets.setdefault(int(part[order[first]]), []).append(items)
        del codes
        return {
            shapes[code % len(shapes)]._replace(crop=crops[code // len(shapes)]): np.concatenate(
                buckets.pop(code)
            )
            for code in list(buckets)
            if code // len(shapes) < len(crops)
        }

    def _shapes(self, varying: Sequence[Varying]) -> tuple[list[BucketKey], np.ndarray]:
        """The combinations of shapes that occur, and which one each item has."""
        table = self.table
        grids = list(table.latent_grids() or ())
        has_grid = bool(grids)

        def columns() -> Iterator[np.ndarray]:
            while grids:
                yield grids.pop(0)
            yield from (table.dimension(field.key, axis) for field, axes in varying for axis in axes)

        def key_of(values: tuple[int, ...]) -> BucketKey:
            rest = iter(values)
            grid = (next(rest), next(rest)) if has_grid else None
            shapes = []
            for field, axes in varying:
                shape = [next(rest) if axis in axes else size for axis, size in enumerate(field.shape or ())]
                if grid and field.key == "latents":
                    shape[-2:] = reversed(grid)
                shapes.append((field.key, tuple(shape)))
            return BucketKey(None, grid, tuple(shapes))

        combinations, codes = _combinations(map(self._of_items, columns()), self.count)
        return list(map(key_of, combinations)), codes

    def _add_crops(self, batching: Batching, codes: np.ndarray, shapes: int) -> Sequence[Size | None]:
        """Add each item's aspect bucket to its code. One past the last bucket is for those left out."""
        aspect = batching.aspect
        if aspect is None:
            return [None]
        sizes = self.table.image_sizes()
        if sizes is None:
            raise WdsgenError(
                f"{self.table} has no images, and aspect buckets need them. "
                "Leave out aspect=: latents are bucketed by their shape."
            )
        widths, heights = map(self._of_items, sizes)
        count, example = 0, 0
        for start in range(0, self.count, _CHUNK):
            part = slice(start, start + _CHUNK)
            crops, is_outlier = aspect.assign(widths[part], heights[part])
            example = example if count else start + int(is_outlier.argmax())
            count += int(is_outlier.sum())
            codes[part] += np.where(is_outlier & aspect.drops_outliers, len(aspect), crops) * shapes
        if count:
            aspect.warn_of_outliers(
                count, self.table.catalog.cell("origin", int(self.rows(np.array([example]))[0]))
            )
            self.outliers = count if aspect.drops_outliers else 0
        return list(aspect)


def _combinations(columns: Iterator[np.ndarray], count: int) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The distinct rows of some int32 columns, and the number of each row among them. Holds two at a time."""
    codes = next(columns, None)
    if codes is None:
        return [()], np.zeros(count, np.int32)
    combinations: list[tuple[int, ...]] | None = None  # so far, a code is the first column's own value
    for column in columns:
        pairs = _number_pairs(codes, column)
        combinations = [(*(combinations[code] if combinations else [code]), value) for code, value in pairs]
    return combinations or [(code,) for code, _ in _number_pairs(codes, codes)], codes


def _number_pairs(codes: np.ndarray, column: np.ndarray) -> list[tuple[int, int]]:
    """Replace each code with a number for its pair with the column's value. Returns the pairs."""
    numbers: dict[int, int] = {}
    for start in range(0, len(codes), _CHUNK):
        part = slice(start, start + _CHUNK)
        pairs = codes[part].astype(np.int64) << 32 | column[part]
        firsts, counts = _runs(pairs)
        distinct, which = np.unique(pairs[firsts], return_inverse=True)
        found = np.array([numbers.setdefault(pair, len(numbers)) for pair in distinct.tolist()])
        codes[part] = np.repeat(found[which], counts)
    return [divmod(pair, 1 << 32) for pair in numbers]


def _passes(repeats: np.ndarray) -> np.ndarray:
    """Every item, then those with two repeats or more, and so on. That keeps an item's repeats apart."""
    items = np.repeat(np.arange(len(repeats)), repeats)
    passes = np.arange(len(items)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    return items[np.argsort(passes, kind="stable")]


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its length."""
    firsts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    return firsts, np.diff(firsts, append=len(values))
