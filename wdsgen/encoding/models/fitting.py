"""Makes a model's work fit the GPU."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from wdsgen.encoding.models.base import Model
from wdsgen.encoding.models.devices import FINISHED_WORK_IS_KEPT, free_memory, is_out_of_memory
from wdsgen.runtime.errors import WdsgenError, warn

T = TypeVar("T")
R = TypeVar("R")


class Fitter:
    """Runs one model's work in batches, and makes room whenever the GPU runs out of memory.

    The cheapest remedy comes first: half the batch, then the whole GPU for this model, then some of its
    layers in RAM. Tiles come last, since only they change the values. Each remedy stays in force.
    """

    def __init__(self, model: Model, largest_batch: int) -> None:
        self._model, self._wanted_batch = model, largest_batch
        self.largest_batch = largest_batch
        self._has_warned = False

    def in_batches(
        self, items: Sequence[T], run: Callable[[Sequence[T]], list[R]], weight: int = 1
    ) -> list[R]:
        """The result for each item. An item counts as `weight` pictures."""
        results: list[R] = []
        if not items:
            return results
        with self._model.running():
            while part := items[len(results) : len(results) + max(self.largest_batch // weight, 1)]:
                try:
                    results += run(part)
                    continue
                except (RuntimeError, WdsgenError) as error:
                    if not is_out_of_memory(error):
                        raise
                self._make_room(len(part), weight)
                free_memory(self._model.device)
        return results

    def _make_room(self, count: int, weight: int) -> None:
        weights = self._model.weights
        if count > 1:
            self.largest_batch = count // 2 * weight
            if not self._has_warned:
                warn(f"The GPU ran out of memory on a batch of {count}. Going on with smaller batches.")
                self._has_warned = True
        elif weights.clear_card() or weights.offload_more():
            weights.needs_whole_card, self.largest_batch = True, self._wanted_batch
        elif not self._model.use_smaller_tiles():
            raise WdsgenError(
                "The GPU ran out of memory on a single sample. Free its memory, or choose a larger one. "
                f"{FINISHED_WORK_IS_KEPT} Or start again with a smaller --size or --frames, "
                "or with --model-dtype bfloat16."
            )
