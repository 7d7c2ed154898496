"""What a Loader must know of a Lightning `Trainer` to resume exactly.

Lightning fetches one batch ahead where it knows no length, and restores no loader from a checkpoint at the
end of an epoch. It tells the loader of neither, so both are read from its `Trainer`.
"""

import gc
import sys
import weakref
from typing import Any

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
        elif gc.get_freeze_count():
            _refuse_hidden_trainer(loader)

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


def _refuse_hidden_trainer(loader: Any) -> None:
    """A loop makes its fetcher just before it calls `iter()`, so `gc.freeze()` has not hidden that."""
    if loader.repetitions < 0 and is_read_by_lightning(loader):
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
