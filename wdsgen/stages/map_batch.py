"""A user's own function of a batch, which a Loader runs in advance."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wdsgen.plan.hashing import derive
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context


class map_batch(BatchStage):
    """Applies your own function to each batch.

    A Loader runs it in advance, on several batches at once, so it must not depend on their order. It
    runs on threads, unless the Loader has `processes=True`: then it is pickled and sent to the workers, which
    suits a function that holds the interpreter lock.

    Args:
        function: Takes (batch, rng) and returns the new batch. It may change its argument in place. `rng`
            is a numpy `Generator` that follows from the seed, the epoch, the step and the rank, so a resume
            is exact. For torch's functions, seed a `torch.Generator` with `int(rng.integers(2**63))`.
    """

    stored_name = "map_batch"

    def __init__(
        self, function: Callable[[dict[str, Any], np.random.Generator], Any], *, seed: int = 0
    ) -> None:
        super().__init__(seed)
        if not callable(function):
            raise WdsgenError(f"map_batch takes a function of (batch, rng), not {function!r:.80}.")
        self.function = function

    def apply_to_tensors(self, batch: Any, context: Context) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise self._not_a_batch()
        # Each rank has a different first slot, and so gets different numbers.
        key = derive(context.key, self._salt, *context.slots[:1].tolist())
        result = self.function(dict(batch), np.random.Generator(np.random.PCG64(key)))
        if not isinstance(result, Mapping):
            raise WdsgenError(
                f"map_batch's function must return the batch, as a dict, not {type(result).__name__}."
            )
        return dict(result)
