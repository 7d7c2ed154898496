"""What the index says about a split's selected samples: columns, sizes, scores, and who has which field."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.optional import targets
from wdsgen.codecs.tensor.codec import dimension_column
from wdsgen.codecs.variants import chosen_key
from wdsgen.format.catalog import HAS, Catalog, Constant
from wdsgen.format.fragments import ColumnGroup, Fragment
from wdsgen.format.manifest import Split
from wdsgen.format.producers import CLIP_DURATION
from wdsgen.read.marks import Marks
from wdsgen.read.schema import Schema
from wdsgen.read.selection import Selection


class Index:
    """Answers questions from the catalog, without reading a tar.

    An array that it returns has one value for each selected sample, unless the method takes `rows`.
    """

    def __init__(
        self,
        split: Split,
        fragments: list[Fragment],
        catalog: Catalog,
        schema: Schema,
        selection: Selection,
        marks: Marks,
    ) -> None:
        self._split, self._fragments, self._catalog = split, fragments, catalog
        self._schema, self._selection, self._marks = schema, selection, marks
        self._kept_columns: dict[str, pa.Array] = {}
        self._kept_scores: dict[str, np.ndarray] = {}

    def column(self, name: str) -> np.ndarray | None:
        """A column of the catalog at the chosen resolution, or None if there is no such column."""
        name = chosen_key(name, self._catalog.names, self._schema.resolution_tag)
        return self._selected(name) if name in self._catalog.names else None

    def cells(self, names: Collection[str], rows: np.ndarray) -> list[dict[str, Any]]:
        """Each row's values in these columns, without nulls. The columns stay in memory for the next call."""
        for name in set(names) - self._kept_columns.keys():
            self._kept_columns[name] = self._catalog.arrow(name).combine_chunks()
        columns = {name: self._kept_columns[name].take(rows).to_pylist() for name in names}
        return [
            {name: column[i] for name, column in columns.items() if column[i] is not None}
            for i in range(len(rows))
        ]

    def has(self, key: str) -> np.ndarray:
        """Whether each sample has a field."""
        flags = self._catalog.arrow(HAS + key).is_valid().to_numpy()
        is_complete = [key in fragment.complete_keys for fragment in self._fragments]
        return self._selection.of(flags | np.repeat(is_complete, np.diff(self._catalog.starts)))

    def all_have(self, key: str) -> bool:
        """Whether every sample has a field. The manifest often tells, and then no column is read."""
        return key not in self._split.partial_keys or bool(self.has(key).all())

    def count_missing(self, key: str) -> int:
        """How many samples lack a field, apart from the videos that are too short to get it."""
        return self._selection.samples - int((self.has(key) | self.lacks_clip(key)).sum())

    def lacks_clip(self, key: str) -> np.ndarray:
        """Whether each sample lacks this output of the VAE because its video was too short for a clip."""
        durations = self.column(CLIP_DURATION) if self._marks.maker_of(key) == "latents" else None
        return np.zeros(self._selection.samples, bool) if durations is None else np.equal(durations, 0)

    def stacked_rows(self) -> np.ndarray:
        """In a stacked split, each sample's number within its record."""
        return np.array([int(key.rpartition("_")[2]) for key in self._selected("key")])

    def scores(self, names: Collection[str], rows: np.ndarray) -> list[dict[str, float]]:
        """Each row's values of these scores, without those that it lacks or that are out of date."""
        found: list[dict[str, float]] = [{} for _ in rows]
        for name in names:
            if name not in self._kept_scores:
                self._kept_scores[name] = self._whole(SCORE + name)
            for own, value in zip(found, self._kept_scores[name][rows].tolist(), strict=True):
                if not math.isnan(value):
                    own[name] = value
        return found

    @property
    def added_scores(self) -> list[str]:
        """The names of the scores that `add` gave, which are not in the tars."""
        return [name for name in self._split.added if SCORE + name in self._catalog.names]

    @cached_property
    def stats(self) -> dict[str, dict[str, float]]:
        """Each score's count, mean, std, min and max, over the samples that have it."""
        stats = {}
        for name in sorted(name for name in self._catalog.names if name.startswith(SCORE)):
            scores = self._selected(name)
            if len(values := scores[~np.isnan(scores)]):
                stats[name.removeprefix(SCORE)] = {
                    "count": len(values),
                    "mean": float(values.mean()),
                    "std": float(values.std()),
                    "min": float(values.min()),
                    "max": float(values.max()),
                }
        return stats

    def image_sizes(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The widths and heights of the pictures and videos as stored, after any crop by `encode`."""
        if not targets(self._schema.fields) or "width" not in self._catalog.names:
            return None

        def side(name: str) -> np.ndarray:
            whole, cropped = self._selected(name), self.column(f"image_{name}")
            return whole if cropped is None else np.where(np.isnan(cropped), whole, cropped).astype(np.int32)

        return side("width"), side("height")

    def latent_grids(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The latents' widths and heights, unless some are missing. A video that is too short has 0."""
        if "latents" not in self._schema.fields:
            return None
        if not self.all_have("latents") and self.count_missing("latents"):
            return None
        return self.dimension("latents", -1), self.dimension("latents", -2)

    def dimension(self, key: str, axis: int) -> np.ndarray:
        """The size of a tensor along one axis. It is 0 where a sample lacks the tensor."""
        sizes = self._catalog.column(*self._dimension_column(key, axis))
        return np.nan_to_num(self._selection.of(sizes), copy=False).astype(np.int32, copy=False)

    def dimension_runs(self, dimensions: Sequence[tuple[str, int]]) -> np.ndarray | None:
        """Runs of consecutive samples with equal sizes along these (key, axis) pairs.

        Returns int64 [runs, 1 + dimensions]: each run's length, and then its sizes. Returns None if the
        manifest does not list the runs.
        """
        runs = self._catalog.runs(dict(self._dimension_column(key, axis) for key, axis in dimensions))
        if runs is None:
            return None
        lengths = np.diff(self._selection.count_before(np.cumsum(runs[:, 0], dtype=np.int64)), prepend=0)
        return np.column_stack([lengths, runs[:, 1:]])[lengths > 0]

    def knows_dimension(self, key: str, axis: int) -> bool:
        """Whether the index has this size. Of the sizes that vary, format 1 has only the latent grid."""
        groups = [fragment.groups[0] for fragment in self._fragments]
        return all(
            _fixed_size(group, key, axis) is not None
            for group in groups
            if not group.layout.has_full_index and key in group.layout.keys
        )

    def _dimension_column(self, key: str, axis: int) -> tuple[str, Constant]:
        """The name of the size's column, and what gives the size for a column group that lacks the column."""
        fields = self._schema.fields
        rank = len(fields[key].shape or ()) if key in fields else 0
        if axis < -rank:  # latents with too few axes count as one cell along the missing side
            name = ("latent_height", "latent_width")[axis]
            return name, lambda group: 1 if key in group.layout.keys else None
        if axis < 0:
            axis += rank
        name = chosen_key(dimension_column(key, axis, rank), self._catalog.names, self._schema.resolution_tag)
        stored = self._schema.stored_key(key)
        return name, lambda group: _fixed_size(group, stored, axis)

    def _selected(self, name: str) -> np.ndarray:
        return self._selection.of(self._whole(name))

    def _whole(self, name: str) -> np.ndarray:
        """A column for all rows. A score that is out of date is NaN."""
        column = self._catalog.column(name)
        if name.startswith(SCORE) and (is_stale := self._marks.stale(name.removeprefix(SCORE))) is not None:
            column[is_stale] = np.nan
        return column


def _fixed_size(group: ColumnGroup, key: str, axis: int) -> int | None:
    shape = group.layout.fixed_shapes.get(key)
    return shape[axis] if shape else None
