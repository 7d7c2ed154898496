"""A Loader as Accelerate expects a DataLoader to be: whole passes, whose batches are read by index."""

from collections.abc import Generator, Mapping
from typing import Any

import torch

from wdsgen.loader.passes import Passes
from wdsgen.runtime.arguments import check_int


class IndexedLoader:
    """Reads any batch by its index, which counts from the first batch of epoch 0. Reading moves the Loader.

    Attributes:
        loader: The public Loader, whose parts `passes` holds.
        is_prepared: Whether an accelerator has prepared it.
        is_being_prepared: Whether an adapted accelerator is preparing it at this moment.
    """

    def __init__(self, loader: Any, passes: Passes) -> None:
        self.loader = loader
        self.is_prepared = self.is_being_prepared = False
        self._passes, self._cursor = passes, passes.cursor
        self._batches: Generator[Any, None, None] | None = None
        self._valid: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None, "_valid": None, "is_prepared": False}

    @property
    def length(self) -> int | None:
        """The number of batches in a pass, or None if a pass has no end."""
        return None if self.loader.repetitions < 0 else len(self.loader)

    @property
    def world_size(self) -> int:
        return self._passes.planner.schedule().world_size

    @property
    def start(self) -> tuple[int, int]:
        """The number of the next pass, and how many of its batches need no delivering."""
        position, length = self._cursor.position, self.length
        if length is None:
            return 0, self._index
        number = self._cursor.pass_number(self.loader.repetitions)
        done = self._index - number * length
        is_over = (position.delivered or done == length) and not position.chosen
        return (number + 1, 0) if is_over else (number, done)

    def set_epoch(self, number: int) -> None:
        """Start this pass afresh, unless a restore or a `seek` has just chosen a step in it."""
        if self._cursor.position.delivered and self.length is not None:
            self._cursor.seek(check_int("epoch", number, 0) * self.loader.repetitions)
        else:
            self.loader.set_epoch(number)

    def place_on(self, device: torch.device) -> None:
        """Deliver batches on this device, unless the Loader was given a device."""
        if self._passes.supply.device is None and device.type != "cpu":
            self._passes.supply.use_device(device)

    def abandon_pass(self) -> None:
        """Stop the work of an unfinished pass."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def read(self, index: int) -> Any:
        if self._batches is None or index != self._index:
            self.abandon_pass()
            self._cursor.seek(*divmod(index, self._cursor.epoch_length))
            self._batches = iter(self.loader)
        batch = next(self._batches)
        self._valid = batch.get("valid") if isinstance(batch, Mapping) else None
        return batch

    def finish(self, end: int) -> None:
        """Leave the pass that ends before this index, unless the Loader has been moved since."""
        if self._index == end and self._batches and self._cursor.position.delivered:
            next(self._batches, None)  # a pass that runs to its end keeps the next pass's first batches ready
        elif self._index == end:
            self._cursor.seek(end // self._cursor.epoch_length)
        self.abandon_pass()

    def valid(self) -> list[bool]:
        """For each sample of the batch that was read last, False if it is padding."""
        if self._valid is not None:
            return [bool(flag) for flag in torch.as_tensor(self._valid).tolist()]
        step = self._passes.last_step  # a user's stage has removed "valid" from the batch
        return [bool(repeat < 0) for repeat in step.repeats] if step else []

    @property
    def _index(self) -> int:
        position = self._cursor.position
        return position.epoch * self._cursor.epoch_length + position.step
