"""Reading several sets together, in chosen proportions."""

import math
import numbers
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from wdsgen.format.manifest import differing_models
from wdsgen.plan.shares import apportion
from wdsgen.read.dataset import Dataset
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError, warn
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
        weights: Each set's share of an epoch.
        repeats: In place of weights, how many times an epoch goes through each set, such as [1, 10].
            A fraction such as 0.5 takes part of a set.
        samples: With weights, how many samples an epoch has. By default, as many as the sets have together.
    """

    def __init__(
        self,
        datasets: Sequence[Url | Dataset],
        *,
        weights: Sequence[float] | None = None,
        repeats: Sequence[float] | None = None,
        samples: int | None = None,
    ) -> None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise WdsgenError(f"A Mixture takes a list of sets or their URLs, not {type(datasets).__name__}.")
        if repeats is not None and (weights is not None or samples is not None):
            raise WdsgenError("A Mixture takes either repeats, or weights and samples.")
        self.datasets = list(datasets)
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


def warn_of_other_models(tables: Sequence[Table]) -> None:
    for first, other in combinations([table for table in tables if table.manifest.models], 2):
        if differences := differing_models(first.manifest.models, other.manifest.models):
            warn(
                f"{first} and {other} were encoded with different models: {'; '.join(differences)}. "
                "Their tensors mean different things, unless those are copies of one model. "
                "Encode both with the same models."
            )
            return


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
