"""Keeping the counts of Lightning's loops true to a Loader that has a length.

Lightning measures a loader once, before it restores it, and ends an epoch by its own count of batches. Both
are wrong after a resume with other settings, and when a Loader follows a set that changes.
"""

import math
from typing import Any


def measure(trainer: Any, loader: Any) -> None:
    """Give the loop that reads this Loader its present length, as reloading the dataloaders would."""
    loop = trainer.fit_loop
    if trainer.validating or trainer.sanity_checking:
        validation = loop.epoch_loop.val_loop
        for place in places_in(validation, loader):
            validation._max_batches[place] = _limited(len(loader), trainer.limit_val_batches)
        return
    for place in places_in(loop, loader):
        # In place, since the running iterator shares the list.
        loop._combined_loader.limits[place] = _limited(len(loader), trainer.limit_train_batches)
    if not sets_the_pace(loop, loader):
        return
    loop.max_batches = loop._data_fetcher.length = _limited(len(loader), trainer.limit_train_batches)
    if isinstance(trainer.val_check_interval, float) and not getattr(
        trainer, "_val_check_time_interval", None
    ):
        trainer.val_check_batch = max(int(loop.max_batches * trainer.val_check_interval), 1)


def places_in(loop: Any, loader: object) -> list[int]:
    """The places of this Loader among the iterables that the loop was given."""
    given = loop._combined_loader.flattened if loop._combined_loader is not None else []
    return [place for place, one in enumerate(given) if one is loader]


def sets_the_pace(loop: Any, loader: object) -> bool:
    """Whether the length of this Loader is that of Lightning's epochs, though it may be one of several."""
    if not places_in(loop, loader):
        return False
    combined = loop._combined_loader
    choose = min if combined._mode == "min_size" else max
    return choose(combined.flattened, key=_length) is loader


def resume(trainer: Any, epoch: int, length: int, left: int) -> bool:
    """Go to where a restored Loader is: `left` steps before the end of an epoch of `length` steps.

    Returns whether Lightning goes on with the epoch after it.
    """
    loop = trainer.fit_loop
    batches, limit = loop.epoch_loop.batch_progress, loop.max_batches
    if left and not batches.is_last_batch:
        done = limit - left
        if limit < length:  # limit_train_batches counts the batches that were trained on
            done = max(done, min(batches.current.processed, limit - 1))
        _count_batches(batches, done)
        # Lightning counts an epoch as finished where max_steps has ended a run in the middle of it.
        _count_epochs(loop, started=epoch + 1, finished=epoch)
        return False
    _count_batches(batches, limit)
    if _was_saved_by_the_last_validation(loop, epoch):
        return False  # Lightning has the epoch's closing hooks still to call, and reads no batch for that
    if batches.total.completed < batches.total.processed:  # as Lightning would, had the epoch gone on
        batches.increment_completed()
        loop.epoch_loop._batches_that_stepped += 1
    _count_epochs(loop, started=epoch + 1, finished=epoch + 1)
    return True


def _was_saved_by_the_last_validation(loop: Any, epoch: int) -> bool:
    batches = loop.epoch_loop.batch_progress
    return bool(
        loop.restarting
        and loop.epoch_progress.current.processed == epoch
        and batches.total.completed == batches.total.processed
        and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
    )


def _count_batches(batches: Any, done: int) -> None:
    """The counts move together, as their differences tell Lightning which hook saved the checkpoint."""
    current, shift = batches.current, done - batches.current.processed
    for name in ("ready", "started", "processed", "completed"):
        setattr(current, name, getattr(current, name) + shift)


def _count_epochs(loop: Any, started: int, finished: int) -> None:
    for counts in (loop.epoch_progress.current, loop.epoch_progress.total):
        counts.ready = counts.started = started
        counts.processed = counts.completed = finished
    # The fit loop's own setter takes every run with max_steps for one that restarts.
    loop._restarting = loop.epoch_loop.restarting = started > finished
    if hasattr(loop, "update_restart_stage"):  # Lightning 2.5 added it
        loop.update_restart_stage()


def _limited(length: int, limit: float) -> int:
    """A whole number limits the batches, and a float is a share of them."""
    return min(length, limit) if isinstance(limit, int) else max(int(length * limit), 1)


def _length(iterable: Any) -> float:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):
        return math.inf
