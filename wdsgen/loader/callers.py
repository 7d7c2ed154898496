"""What a training framework is doing with a Loader.

Frameworks tell an iterable nothing, and a user's wrapper may lie between the two. So this reads the call
stack, once at the start of each pass. It imports none of them.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from wdsgen.runtime.errors import WdsgenError, warn

USE_A_DATALOADER = (
    "With Accelerate, prepare loader.as_dataloader(). For the Trainer of transformers, use "
    "`from wdsgen.integrations.transformers import Trainer`, and give it the Loader itself."
)


class LightningLoop(NamedTuple):
    holds_a_batch: bool
    """Where it knows no length, Lightning keeps one batch in hand, to notice the end in time."""
    batches_trained: int
    """In all epochs, those before a resume too. 0 unless this is the loader that it trains on."""


def lightning_loop() -> LightningLoop | None:
    """None unless it is Lightning that asks for a batch."""
    fetcher = next(_callers("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"), None)
    if fetcher is None:
        return None
    fit = next(_callers("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"), None)
    trains = fit is not None and fit._data_fetcher is fetcher
    return LightningLoop(
        holds_a_batch=trains and fetcher.length is None and hasattr(fetcher, "prefetch_batches"),
        batches_trained=fit.epoch_loop.batch_progress.total.processed if fit and trains else 0,
    )


def refuse_second_division(loader: object, world_size: int) -> None:
    """Raise if Accelerate is about to treat one rank's batches as if they were the samples of all ranks."""
    # Only the dataset of as_dataloader() has passes.
    callers = [
        one
        for one in _callers("accelerate.data_loader")
        if not hasattr(getattr(one, "dataset", None), "passes")
    ]
    for caller in callers:
        if world_size > 1 and (processes := _divides_among(caller)) > 1:
            raise WdsgenError(
                f"This Loader gives one rank's batches, and Accelerate is dividing them among {processes} "
                f"processes again, which would lose samples. {USE_A_DATALOADER}"
            )
        if getattr(caller, "dataset", None) is loader and _stacks_items(caller):
            raise WdsgenError(
                f"This Loader gives batches, and a DataLoader is taking each for a sample. {USE_A_DATALOADER}"
            )
    if callers:
        warn(f"Accelerate reads ahead of this Loader, so a resume will not be exact. {USE_A_DATALOADER}")


def _divides_among(caller: Any) -> int:
    """A dispatcher reads on the first process alone. The others drop what is not their process's share."""
    parts = caller, getattr(caller, "state", None), getattr(caller, "batch_sampler", None)
    return max(getattr(part, "num_processes", 1) for part in parts)


def _stacks_items(caller: Any) -> bool:
    """A collator of the user's own may well unwrap a list of one batch."""
    collator = getattr(caller, "collate_fn", None)
    module = getattr(getattr(collator, "data_collator", collator), "__module__", None) or ""
    return getattr(caller, "batch_size", None) is not None and module.startswith(("torch.", "transformers."))


def _callers(*modules: str) -> Iterator[Any]:
    """The objects of these modules whose methods are running, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"]
