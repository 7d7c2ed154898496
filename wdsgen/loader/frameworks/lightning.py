"""What a Loader must know of a Lightning `Trainer` to resume exactly.

Lightning fetches one batch ahead where it knows no length, and restores no loader from a checkpoint at the
end of an epoch. It tells the loader of neither, so both are read from its `Trainer`.
"""

import gc
import sys
import weakref
from typing import Any

from wdsgen.loader.cursor import Cursor
from wdsgen.loader.frameworks import lightning_loops
from wdsgen.loader.frameworks.instances import live_instances
from wdsgen.runtime.errors import WdsgenError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class LightningLink:
    """One Loader's link to the `Trainer` that uses it. Without Lightning it does nothing."""

    def __init__(self) -> None:
        self._trainer: weakref.ref[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LightningLink, ()

    def connect(self, loader: Any) -> None:
        """Look for the running `Trainer`, unless it is known already."""
        if self._running_trainer() is not None:
            return
        running = [trainer for trainer in _instances("trainer.trainer", "Trainer") if _is_running(trainer)]
        if running:
            # A callback may run a second Trainer, so prefer the Trainer that trains on this Loader.
            self._trainer = weakref.ref(max(running, key=lambda trainer: _trains_on(trainer, loader)))
        elif loader.repetitions < 0 and gc.get_freeze_count():  # the count walks every frozen object
            _refuse_hidden_trainer(loader)

    @property
    def is_connected(self) -> bool:
        return self._running_trainer() is not None

    def resume(self, loader: Any, cursor: Cursor, is_started: bool = False) -> int | None:
        """In a run from a checkpoint, restore the Loader if Lightning has not, and correct its counts.

        Returns the epoch that Lightning goes on with, if the counts were set.
        """
        trainer = self._running_trainer()
        if not (trainer and trainer.training and trainer.ckpt_path):
            return None
        loop = trainer.fit_loop
        if not lightning_loops.places_in(loop, loader):
            return None
        if _load_states(loop, type(loader), has_epochs=loader.repetitions > 0) and is_started:
            iter(loop._data_fetcher)  # which drops a batch that was fetched ahead
        if loader.repetitions < 0 or not cursor.position.restored:
            return None
        lightning_loops.measure(trainer, loader)
        if not lightning_loops.sets_the_pace(loop, loader):
            if is_started and not loop.epoch_loop.restarting:  # a new epoch starts every loader afresh
                cursor.seek(loop.epoch_progress.current.processed * loader.repetitions)
            return None
        number, left = cursor.pass_number(loader.repetitions), cursor.steps_left(loader.repetitions)
        if lightning_loops.resume(trainer, number, len(loader), left):
            number += 1
            cursor.seek(number * loader.repetitions)
        return number

    def restore_wrapper(self, loader: Any) -> None:
        """Load the state of a user's wrapper around an endless Loader, if Lightning has not."""
        trainer = self._running_trainer()
        if loader.repetitions < 0 and trainer is not None and _trains_on(trainer, loader):
            _load_states(trainer.fit_loop, object, has_epochs=False)

    def measure(self, loader: Any) -> None:
        """Tell Lightning the length of the pass that the Loader is about to start."""
        lightning_loops.measure(self._running_trainer(), loader)

    def fetches_ahead(self, loader: object) -> bool:
        """Whether Lightning always holds one batch of this Loader that it has not trained on."""
        trainer = self._running_trainer()
        if trainer is None or not _trains_on(trainer, loader):
            return False
        fetcher = trainer.fit_loop._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "prefetch_batches")

    def batches_trained(self, loader: object) -> int:
        """How many of this Loader's batches Lightning has trained on, including those before a resume."""
        trainer = self._running_trainer()
        if trainer is None or not _trains_on(trainer, loader):
            return 0
        return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def _running_trainer(self) -> Any:
        trainer = self._trainer() if self._trainer else None
        return trainer if trainer is not None and _is_running(trainer) else None


def is_read_by_lightning(iterable: object) -> bool:
    """Whether one of Lightning's loops is iterating over this very object."""
    return any(_reads(fetcher, iterable) for fetcher in _instances("loops.fetchers", "_DataFetcher"))


def _load_states(loop: Any, kind: type[Any], has_epochs: bool) -> bool:
    """Load the states that Lightning has read from a checkpoint and not used, into loaders of this kind."""
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    stateful = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    if len(states) != len(stateful):
        return False
    try:
        for one, state in zip(stateful, states, strict=True):
            if isinstance(one, kind):
                one.load_state_dict(state)
    except WdsgenError:
        # After a finished epoch nothing is owed, so a run may go on with any other data or order.
        if not (has_epochs and loop.epoch_loop.batch_progress.is_last_batch):
            raise
    return bool(states)


def _refuse_hidden_trainer(loader: Any) -> None:
    """A loop makes its fetcher just before it calls `iter()`, so `gc.freeze()` has not hidden that."""
    if is_read_by_lightning(loader):
        raise WdsgenError(
            "gc.freeze() has hidden Lightning's Trainer, and without it a Loader that repeats cannot resume "
            "exactly. Call gc.freeze() before you make the Trainer, or in on_train_start."
        )


def _instances(module: str, class_name: str) -> list[Any]:
    modules = [sys.modules.get(f"{package}.{module}") for package in _PACKAGES]
    classes = [getattr(imported, class_name) for imported in modules if imported]
    return live_instances(*classes) if classes else []


def _is_running(trainer: Any) -> bool:
    # A Trainer whose constructor has failed has no state.
    return hasattr(trainer, "state") and trainer.state.status == "running"


def _reads(fetcher: Any, iterable: object) -> bool:
    combined = fetcher._combined_loader
    if combined is None or combined._iterator is None:  # not started, or torn down
        return False
    return any(given is iterable for given in combined.flattened)


def _trains_on(trainer: Any, loader: object) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    if fetcher is None or fetcher.iterator is None or not trainer.training:
        return False
    if any(isinstance(given, type(loader)) for given in fetcher.combined_loader.flattened):
        return _reads(fetcher, loader)
    # Lightning was given no Loader. One that starts during its first fetch is inside a user's wrapper.
    return bool(fetcher.fetched == 0)
