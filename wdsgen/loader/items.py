"""What a plan orders: the samples or prompt groups of the sets, sorted into buckets on the index alone."""

from collections.abc import Sequence

import numpy as np

from wdsgen.read.dataset import Dataset
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching import Batching, BucketKey

_CHUNK = 1 << 19
"""Columns are worked through in parts, since a set may have a hundred million rows."""


class Items:
    """One set's items, numbered in stored order or, if `in_source_order`, in that.

    Attributes:
        buckets: Each bucket's items, ascending.
        outliers: How many images `aspect_buckets` left out.
    """

    def __init__(self, dataset: Dataset, batching: Batching, in_source_order: bool) -> None:
        if not len(dataset):
            raise WdsgenError(f"{dataset!r} has no samples that pass its `where`. Loosen that.")
        self.dataset, self.outliers = dataset, 0
        self._firsts: np.ndarray | None = None
        self._counts: np.ndarray | None = None
        if batching.unit == "prompts" and (groups := dataset._column("group")) is not None:
            self._firsts, counts = _runs(groups)
            self._counts = counts if batching.takes_whole_groups else None
            if len(np.unique(groups[self._firsts])) < len(counts):
                raise WdsgenError(
                    f"The samples of a prompt group lie apart in {dataset!r}. "
                    "Write each group's samples together, in one shard."
                )
        if in_source_order and (positions := dataset._column("position")) is not None:
            order = np.argsort(self._of_items(positions))
            self._firsts = order if self._firsts is None else self._firsts[order]
            self._counts = None if self._counts is None else self._counts[order]
        self.count = len(dataset) if self._firsts is None else len(self._firsts)
        self.buckets = self._sorted_into_buckets(batching)

    @property
    def sample_bytes(self) -> float:
        """What reading one sample takes, on average. A stacked row needs all that its group shares."""
        entry = self.dataset._entry
        if entry.stacked:
            location = self.dataset._index.locations(np.zeros(1, np.int64))[0]
            return int(location["size"]) + int(location["row_size"])
        return sum(shard.size for shard in entry.shards) / entry.samples

    @property
    def samples_per_item(self) -> float:
        return 1 if self._counts is None else len(self.dataset) / self.count

    def sizes(self, items: np.ndarray) -> np.ndarray:
        return np.ones(len(items), np.int64) if self._counts is None else self._counts[items]

    def rows(self, items: np.ndarray, within: np.ndarray | int = 0) -> np.ndarray:
        """The index's row for the sample `within` each item."""
        samples = (items if self._firsts is None else self._firsts[items]) + within
        return samples if self.dataset._rows is None else self.dataset._rows[samples]

    def _of_items(self, column: np.ndarray) -> np.ndarray:
        return column if self._firsts is None else column[self._firsts]

    def _sides(self, width: str, height: str) -> tuple[np.ndarray, np.ndarray] | None:
        widths, heights = self.dataset._column(width), self.dataset._column(height)
        if widths is None or heights is None:
            return None
        return self._of_items(widths), self._of_items(heights)

    def _sorted_into_buckets(self, batching: Batching) -> dict[BucketKey, np.ndarray]:
        grids, codes = self._grids()
        crops = self._add_crops(batching, codes, len(grids))
        buckets: dict[int, list[np.ndarray]] = {}
        kind = np.int32 if self.count < 2**31 else np.int64
        small = np.min_scalar_type(len(grids) * (len(crops) + 1))  # which numpy sorts by radix
        for start in range(0, self.count, _CHUNK):
            part = codes[start : start + _CHUNK].astype(small)
            order = np.argsort(part, kind="stable")
            firsts, _ = _runs(part[order])
            for first, items in zip(firsts, np.split((order + start).astype(kind), firsts[1:]), strict=True):
                buckets.setdefault(int(part[order[first]]), []).append(items)
        del codes
        return {
            BucketKey(crops[code // len(grids)], grids[code % len(grids)]): np.concatenate(buckets.pop(code))
            for code in list(buckets)
            if code // len(grids) < len(crops)
        }

    def _grids(self) -> tuple[Sequence[tuple[int, int] | None], np.ndarray]:
        """The latent grids, and which one each item has."""
        sides = self._sides("latent_width", "latent_height")
        if sides is None:
            return [None], np.zeros(self.count, np.int32)
        grids: dict[int, int] = {}
        codes = sides[0]  # overwritten as it is used
        for start in range(0, self.count, _CHUNK):
            widths, heights = (side[start : start + _CHUNK] for side in sides)
            pairs = widths.astype(np.int64) << 32 | heights
            firsts, counts = _runs(pairs)
            distinct, which = np.unique(pairs[firsts], return_inverse=True)
            numbers = np.array([grids.setdefault(pair, len(grids)) for pair in distinct.tolist()])
            widths[:] = np.repeat(numbers[which], counts)
        return [divmod(pair, 1 << 32) for pair in grids], codes

    def _add_crops(
        self, batching: Batching, codes: np.ndarray, grids: int
    ) -> Sequence[tuple[int, int] | None]:
        """Add each item's aspect bucket to its code. One past the last bucket is for those left out."""
        aspect = batching.aspect
        if aspect is None:
            return [None]
        sides = self._sides("width", "height")
        if sides is None:
            raise WdsgenError(
                f"{self.dataset!r} has no images, and aspect buckets need them. "
                "Leave out aspect=: latents are bucketed by their shape."
            )
        count, example = 0, 0
        for start in range(0, self.count, _CHUNK):
            crops, is_outlier = aspect.assign(*(side[start : start + _CHUNK] for side in sides))
            example = example if count else start + int(is_outlier.argmax())
            count += int(is_outlier.sum())
            codes[start : start + _CHUNK] += (
                np.where(is_outlier & aspect.drops_outliers, len(aspect), crops) * grids
            )
        if count:
            aspect.warn_of_outliers(
                count, self.dataset._index.cell("origin", int(self.rows(np.array([example]))[0]))
            )
            self.outliers = count if aspect.drops_outliers else 0
        return list(aspect)


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its length."""
    firsts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    return firsts, np.diff(firsts, append=len(values))
