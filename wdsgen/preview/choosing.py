"""Choosing what to draw: some steps of a run, or the samples with given keys."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

import wdsgen
from wdsgen.preview.batches import Batch
from wdsgen.read.columns import Where
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import PREFERRED


def read_steps(
    loaders: Mapping[int, "wdsgen.Loader"], epoch: int, step: int, count: int, world_size: int
) -> list[Batch]:
    """Up to `count` steps from each rank's loader, in order of step and then of rank."""
    batches: list[Batch] = []
    for rank, loader in loaders.items():
        if step >= len(loader):
            raise WdsgenError(f"An epoch has steps 0 to {len(loader) - 1}, and no step {step}. Lower --step.")
        loader.seek(epoch, step)
        label = {"__rank__": rank} if world_size > 1 else {}
        batches += [batch | label for batch in islice(loader, count)]
    return sorted(batches, key=lambda batch: batch["__step__"])


def having_keys(keys: list[str], split: str) -> Where:
    """A `where` that selects the samples with these keys, and their partners in preference pairs."""

    def where(columns: Any) -> np.ndarray:
        wanted = set(keys)
        chosen = np.fromiter((key in wanted for key in columns.key), bool)
        if absent := wanted.difference(columns.key[chosen]):
            raise WdsgenError(
                f"The {split} split has no sample with the key {min(absent)!r}. "
                "Give a key from a batch's __key__, and the --split that it came from."
            )
        return np.isin(columns.group, columns.group[chosen]) if PREFERRED in columns else chosen

    return where
