"""Refusing a Loader inside an ordinary `DataLoader`, where its batches would be repeated or lost."""

import gc
import sys
from types import GeneratorType
from typing import Any, NoReturn

import torch

from wdsgen.runtime.errors import WdsgenError, warn

USE_A_DATALOADER = (
    "With Accelerate, prepare loader.as_dataloader(). For the Trainer of transformers, use "
    "`from wdsgen.integrations.transformers import Trainer`, and give it the Loader itself."
)


def refuse_worker() -> None:
    if torch.utils.data.get_worker_info():
        raise WdsgenError(
            "A Loader cannot run in a DataLoader's worker, since each worker would repeat its batches. "
            "Iterate over the Loader itself: it prefetches."
        )


def refuse_unknown_length(loader: Any, follows: bool) -> None:
    """For a framework that must know the length of a pass when the pass starts."""
    if follows and loader.repetitions > 1:
        raise WdsgenError(
            f"With follow=True, the length of repeat({loader.repetitions}) is not known in advance, and the "
            "trainer needs it. Leave repeat out and train for more epochs, or train by steps on repeat()."
        )


def refuse_inexact_state() -> NoReturn:
    raise WdsgenError(
        "Accelerate has read batches of this Loader that are not trained on yet, and a resume from this "
        f"state would miss them. Save between epochs, or change the dataloader. {USE_A_DATALOADER}"
    )


def refuse_second_division(loader: object, world_size: int) -> bool:
    """Raise if Accelerate is about to treat one rank's batches as if they were the samples of all ranks.

    Returns whether Accelerate reads ahead of the Loader.
    """
    reads_ahead = False
    for dataloader in _running_dataloaders():
        if not _is_fetching(dataloader):  # the Loader is used beside it, for example to validate
            continue
        processes = _divides_among(dataloader)
        if world_size > 1 and processes > 1:
            raise WdsgenError(
                f"This Loader gives one rank's batches, and Accelerate is dividing them among {processes} "
                f"processes again, which would lose samples. {USE_A_DATALOADER}"
            )
        if dataloader.dataset is loader and _stacks_items(dataloader):
            raise WdsgenError(
                f"This Loader gives batches, and a DataLoader is taking each for a sample. {USE_A_DATALOADER}"
            )
        warn(
            "Accelerate reads ahead of this Loader, so a resume will not be exact from within an epoch, "
            f"and state_dict() is refused there. {USE_A_DATALOADER}"
        )
        reads_ahead = True
    return reads_ahead


def _running_dataloaders() -> list[Any]:
    """The ordinary prepared dataloaders that are in the middle of a pass, and read in this process."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.GradientState._shared_state:
        return []
    running = []
    for dataloader in state.GradientState().dataloader_references:
        if dataloader is None or dataloader.num_workers or hasattr(dataloader.dataset, "indexed_loader"):
            continue
        # Only a dispatcher has a state, and it reads on the first process alone.
        if not hasattr(dataloader, "state") or dataloader.state.process_index == 0:
            running.append(dataloader)
    return running


def _is_fetching(dataloader: Any) -> bool:
    """Whether the dataloader is waiting for its dataset, rather than for the body of the user's loop."""
    passes = [one for one in gc.get_referrers(type(dataloader).__iter__) if isinstance(one, GeneratorType)]
    paused = [one for one in passes if one.gi_suspended]
    is_paused = any(held is dataloader for held in gc.get_referents(*paused))
    return not is_paused and any(one.gi_running for one in passes)


def _divides_among(dataloader: Any) -> int:
    """The number of processes is kept by a dispatcher's state, or by the shard of a dataset or sampler."""
    parts = [getattr(dataloader, name, None) for name in ("state", "dataset", "batch_sampler", "sampler")]
    # skip_first_batches puts another batch sampler around the shard.
    parts += [getattr(part, "batch_sampler", None) for part in parts]
    return max(getattr(part, "num_processes", 1) for part in parts)


def _stacks_items(dataloader: Any) -> bool:
    """Whether it has a stock collator. A user's collator may unwrap a list of one batch, which is fine."""
    collator = getattr(dataloader.collate_fn, "data_collator", dataloader.collate_fn)
    module = getattr(collator, "__module__", None) or ""
    return dataloader.batch_size is not None and module.startswith(("torch.", "transformers."))
