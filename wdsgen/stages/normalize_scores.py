"""A score as a regression target."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from wdsgen.codecs.metadata import SCORE, scores_of
from wdsgen.read.pending import require_current
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, Inputs, agreed
from wdsgen.stages.order import Place
from wdsgen.stages.samples import FACTS

T = TypeVar("T")


class normalize_scores(BatchStage):
    """Adds a score as `raw_y`, and `y` = (raw_y − mean) / max(std, 1e-8), both float32 [B].

    Args:
        target: The score's name. It is an error if some samples lack it: select the rest with `where`.
        stats: {"mean": ..., "std": ...}, or `Dataset.stats`. A Loader takes the train split's mean and
            population std, whichever split it reads.
    """

    stored_name = "normalize_scores"
    place = Place.NORMALIZE_SCORES

    def __init__(self, target: str, *, stats: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._target = target
        self._moments = None if stats is None else _moments(stats, target)

    def _bind(self, tables: Sequence[Table], keys: Collection[str]) -> None:
        for table in tables:
            require_current(table, [self._target])
            column = table.index.column(SCORE + self._target)
            missing = len(table) if column is None else int(np.isnan(column).sum())
            if missing:
                known = ", ".join(table.index.stats) or "none"
                raise WdsgenError(
                    f"{missing:,} of the {len(table):,} samples of {table} have no {self._target} "
                    f"score. Choose another target (the set has: {known}), or select the samples that "
                    f"have it with where=lambda s: np.isfinite(s[{self._target!r}])."
                )
        if any(self._target in table.split.added for table in tables):
            self.index_scores = [self._target]
        if self._moments is None:
            self._moments = agreed(tables, lambda table: _moments(table.train_stats, self._target), "stats")

    def _check(self, inputs: Inputs) -> None:
        if not self.index_scores and FACTS not in inputs.keys:
            self._require("meta", inputs.keys)

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        if self._moments is None:
            raise WdsgenError("In a plain pipeline, normalize_scores needs stats=, such as dataset.stats.")
        scores = self._scores(batch, len(context.slots))
        if None in scores:
            example = f", such as {batch['__key__'][scores.index(None)]!r}," if "__key__" in batch else ""
            raise WdsgenError(
                f"{scores.count(None)} samples of a batch{example} have no {self._target} score. "
                "Choose another target."
            )
        raw, (mean, std) = np.array(scores, np.float64), self._moments
        return {"raw_y": raw.astype(np.float32), "y": ((raw - mean) / std).astype(np.float32)}

    def _scores(self, batch: Mapping[str, Any], count: int) -> list[float | None]:
        """Each sample's score from the index, or else from its metadata."""
        scores: list[float | None] = [None] * count
        if "meta" in batch:
            scores = [scores_of(meta).get(self._target) for meta in batch["meta"]]
        for i, facts in enumerate(batch.get(FACTS, ())):
            added = facts.scores.get(self._target, math.nan)
            if not math.isnan(added):
                scores[i] = added
        return scores


def denormalize(y: T, stats: Mapping[str, Any]) -> T:
    """Undo `normalize_scores`.

    Args:
        y: A tensor, an array or a number.
        stats: The score's statistics, such as `dataset.stats[target]`.
    """
    only_name = next(iter(stats)) if len(stats) == 1 else None
    mean, std = _moments(stats, only_name)
    values: Any = y
    return values * std + mean


def _moments(stats: Mapping[str, Any], target: str | None) -> tuple[float, float]:
    """The mean and std, from the stats of one score or from a dict of stats by score."""
    try:
        moments = stats[target] if target is not None and target in stats else stats
        return float(moments["mean"]), max(float(moments["std"]), 1e-8)
    except (KeyError, TypeError, ValueError):
        raise WdsgenError(
            f'The stats have no "mean" and "std"{f" for {target}" if target else ""}: {stats!r:.200}. '
            "Pass the stats of one score, such as dataset.stats[target]."
        ) from None
