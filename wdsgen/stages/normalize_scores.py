"""A score as a regression target."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from wdsgen.codecs.metadata import SCORE, scores_of
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import SCORES, BatchStage, Context, agreed

T = TypeVar("T")


class normalize_scores(BatchStage):
    """Adds a score as `raw_y`, and `y` = (raw_y − mean) / max(std, 1e-8), both float32 [B].

    Args:
        target: The score's name. It is an error if some samples lack it: select the others with `where`.
        stats: {"mean": ..., "std": ...}, or `Dataset.stats`. A Loader takes the train split's mean and
            population std, whichever split it reads.
    """

    stored_name = "normalize_scores"

    def __init__(self, target: str, *, stats: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._target = target
        self._moments = None if stats is None else _moments(stats, target)

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        for table in tables:
            column = table.index.column(SCORE + self._target)
            if missing := len(table) if column is None else int(np.isnan(column).sum()):
                known = ", ".join(table.index.stats) or "none"
                raise WdsgenError(
                    f"{missing:,} of the {len(table):,} samples of {table} have no {self._target} "
                    f"score. Choose another (it has: {known}), or select those that have it with "
                    f"where=lambda s: np.isfinite(s[{self._target!r}])."
                )
        if any(self._target in table.split.added for table in tables):
            self.index_scores = [self._target]
        else:
            self._require("meta", keys)
        self._moments = self._moments or agreed(
            tables, lambda one: _moments(one.train_stats, self._target), "stats"
        )

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        if SCORES not in batch:
            self._require("meta", batch)
        if self._moments is None:
            raise WdsgenError("In a plain pipeline, normalize_scores needs stats=, such as dataset.stats.")
        count = len(batch[SCORES if SCORES in batch else "meta"])
        pairs = zip(batch.get("meta", [None] * count), batch.get(SCORES, [{}] * count), strict=True)
        scores = [(scores_of(meta) | added).get(self._target) for meta, added in pairs]
        if None in scores:
            example = f", such as {batch['__key__'][scores.index(None)]!r}," if "__key__" in batch else ""
            raise WdsgenError(
                f"{scores.count(None)} samples of a batch{example} have no {self._target} score. "
                "Choose another target."
            )
        raw, (mean, std) = np.array(scores, np.float64), self._moments
        return {"raw_y": raw.astype(np.float32), "y": ((raw - mean) / std).astype(np.float32)}


def denormalize(y: T, stats: Mapping[str, Any]) -> T:
    """Undo `normalize_scores`.

    Args:
        y: A tensor, an array or a number.
        stats: The score's statistics, such as `dataset.stats[target]`.
    """
    mean, std = _moments(stats, next(iter(stats), "") if len(stats) == 1 else None)
    values: Any = y
    return values * std + mean


def _moments(stats: Mapping[str, Any], target: str | None) -> tuple[float, float]:
    try:
        own = stats[target] if target is not None and target in stats else stats
        return float(own["mean"]), max(float(own["std"]), 1e-8)
    except (KeyError, TypeError, ValueError):
        raise WdsgenError(
            f'The stats have no "mean" and "std"{f" for {target}" if target else ""}: {stats!r:.200}. '
            "Pass one score's, such as dataset.stats[target]."
        ) from None
