"""Reading several sets together, in chosen proportions."""

import json
import math
import numbers
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from wdsgen.format.meaning import Meaning, require_mixable
from wdsgen.plan.hashing import derive
from wdsgen.plan.shares import apportion
from wdsgen.read.dataset import Dataset
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.sample_latents import sample_latents
from wdsgen.storage.location import Url

_MOST_PASSES = 1000
_MOST_REPEATED = 100_000_000
"""An epoch that exceeds both limits is refused, since its plan would fill the memory with repeats."""


class Mixture:
    """Sets for one `Loader` to read together, in exact proportions. `batch["dataset"]` tells them apart.

    By default an epoch has every sample once. If an epoch takes only part of a set, the next epoch takes the
    next part. Under `group_by_prompt` and `k_repeat`, all numbers count prompts.

    Args:
        datasets: For each set, its folder or fsspec URL, or a `Dataset`.
        weights: Each set's share of an epoch. For a schedule, map steps of the run to the weights that hold
            from then on: {0: [1, 1], 5000: [3, 1]}.
        repeats: In place of weights, how many times an epoch goes through each set, such as [1, 10].
            A fraction such as 0.5 takes part of a set.
        samples: With weights, how many samples an epoch has. By default, as many as the sets have together.
    """

    def __init__(
        self,
        datasets: Sequence[Url | Dataset],
        *,
        weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None,
        repeats: Sequence[float] | None = None,
        samples: int | None = None,
    ) -> None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise WdsgenError(f"A Mixture takes a list of sets or their URLs, not {type(datasets).__name__}.")
        if repeats is not None and (weights is not None or samples is not None):
            raise WdsgenError("A Mixture takes either repeats, or weights and samples.")
        self.datasets = list(datasets)
        self._schedule = _schedule(weights, len(datasets)) if isinstance(weights, Mapping) else {}
        if self._schedule:  # their mean plans an epoch that has every bucket that any of them has
            weights = np.mean([np.divide(one, sum(one)) for one in self._schedule.values()], axis=0).tolist()
        self._weights = _factors("weights", weights, len(datasets))
        self._repeats = _factors("repeats", repeats, len(datasets))
        self._samples = None if samples is None else min(check_int("samples", samples), 2**62)

    def counts(self, sizes: Sequence[int]) -> list[int]:
        """How many items an epoch takes from each set."""
        if self._repeats:
            counts = [round(size * times) for size, times in zip(sizes, self._repeats, strict=True)]
        else:
            counts = apportion(self._samples or sum(sizes), self._weights or sizes)
        if sum(counts) > sum(sizes) * _MOST_PASSES and sum(counts) > _MOST_REPEATED:
            raise WdsgenError(
                f"An epoch of this mixture would have {float(sum(counts)):.3g} samples, from sets that have "
                f"{sum(sizes):,}. Lower its samples or repeats, and use Loader.repeat() to go on without end."
            )
        for number, factor in enumerate(self._repeats or self._weights or sizes):
            if factor and not counts[number]:
                raise WdsgenError(f"Set {number} of the mixture would give no sample. Raise its share.")
        return counts

    def shares(self, count: int, sizes: Sequence[int]) -> list[int]:
        """So many items, divided among the sets by their weights."""
        return apportion(
            count, [weight * bool(size) for weight, size in zip(self._weights or sizes, sizes, strict=True)]
        )

    @property
    def is_weighted(self) -> bool:
        """Whether an epoch has shares of the sets, rather than passes through them."""
        return bool(self._weights or self._samples)

    @property
    def has_fixed_length(self) -> bool:
        """Whether `samples` gives the length of an epoch."""
        return self._samples is not None

    @property
    def changes(self) -> list[int]:
        """The steps of a run at which the weights change, from 0. Empty without a schedule."""
        return list(self._schedule)

    def at(self, step: int) -> "Mixture":
        """With the weights that hold after so many steps of a run."""
        weights = self._schedule[self.changes[max(bisect_right(self.changes, step) - 1, 0)]]
        return Mixture(self.datasets, weights=weights, samples=self._samples)

    def identity(self) -> str:
        """For saved states: a hash of what it was given, apart from the sets."""
        weights = [f"{one / sum(self._weights):.9g}" for one in self._weights] if self._weights else None
        given = [len(self.datasets), weights, self._repeats, self._samples, list(self._schedule.items())]
        return f"{derive(json.dumps(given)):016x}"[:8]


def require_one_meaning(tables: Sequence[Table], keys: Collection[str] | None, stages: Sequence[Any]) -> None:
    """Refuse sets whose values mean different things. `keys` are decoded, or None for raw samples."""
    given = {name for stage in stages if isinstance(stage, sample_latents) for name in stage.given}
    sets = {(table.root.url, table.manifest.version, table.name): table for table in tables}.values()
    meanings = [Meaning.of(table, table.manifest, table.schema.fields) for table in sets]
    for first, other in combinations(meanings, 2):
        require_mixable(first, other, keys, given)


def _schedule(given: Mapping[int, Any], count: int) -> dict[int, list[float]]:
    steps = sorted(check_int("A step of weights", step, 0) for step in given)
    if steps[:1] != [0]:
        raise WdsgenError("A schedule of weights must start at step 0, as in {0: [1, 1], 5000: [3, 1]}.")
    return {step: _factors("weights", given[step], count) or [1.0] * count for step in steps}


def _factors(name: str, given: Any, count: int) -> list[float] | None:
    if given is None:
        return None
    values = given.tolist() if hasattr(given, "tolist") else given
    if not (
        isinstance(values, list | tuple)
        and len(values) == count
        and all(isinstance(value, numbers.Real) and 0 <= float(value) < math.inf for value in values)
        and any(values)
    ):
        raise WdsgenError(f"{name} must have a number of 0 or more for each of {count} sets, not {given!r}.")
    return [float(value) for value in values]
