"""Makes a model's work fit the GPU."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from wdsgen.encoding.models.devices import FINISHED_WORK_IS_KEPT
from wdsgen.runtime.errors import WdsgenError, warn

T = TypeVar("T")
R = TypeVar("R")


class Fitter:
    """Runs one model's work in batches, which shrink until they fit the GPU and then stay that size."""

    def __init__(self, largest_batch: int) -> None:
        self.largest_batch = largest_batch

    def in_batches(
        self, items: Sequence[T], run: Callable[[Sequence[T]], list[R]], weight: int = 1
    ) -> list[R]:
        """The result for each item. An item counts as `weight` pictures."""
        results: list[R] = []
        while part := items[len(results) : len(results) + max(self.largest_batch // weight, 1)]:
            try:
                results += run(part)
            except torch.cuda.OutOfMemoryError:
                if len(part) == 1:
                    raise _out_of_memory() from None
                self.largest_batch = len(part) // 2 * weight
                warn(f"The GPU ran out of memory on a batch of {len(part)}. Going on with {len(part) // 2}.")
        return results


def _out_of_memory() -> WdsgenError:
    return WdsgenError(
        "The GPU ran out of memory on a single sample. Free its memory, or choose a larger one. "
        f"{FINISHED_WORK_IS_KEPT} Or start again with a smaller --size or --frames, "
        "or with --model-dtype bfloat16."
    )
