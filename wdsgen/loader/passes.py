"""A Loader as frameworks expect a DataLoader to be: whole passes, which they number themselves."""

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from wdsgen.runtime.arguments import check_int

if TYPE_CHECKING:
    from wdsgen.loader.loader import Loader


class Sampler:
    """What Lightning looks for, to start each of its epochs."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        """Start the epoch afresh, as a DataLoader would, unless a state has just been restored.

        A pass without end goes on, and so does one from which Lightning has fetched ahead.
        """
        loader = self._loader
        position, is_endless = loader._position, loader.repetitions < 0
        if position.held or (is_endless and (position.delivered or position.restored)):
            return
        if not (position.restored and epoch <= loader._pass):
            loader.seek(epoch * max(loader.repetitions, 1))


class Passes:
    """Reads any batch by its index, which counts from the first batch of epoch 0. It moves the Loader."""

    def __init__(self, loader: "Loader") -> None:
        self.loader = loader
        self._batches: Generator[Any, None, None] | None = None
        self._valid: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None, "_valid": None}

    @property
    def length(self) -> int | None:
        """Of a pass, or None if it has no end."""
        return None if self.loader.repetitions < 0 else len(self.loader)

    @property
    def start(self) -> tuple[int, int]:
        """The number of the next pass, and how many of its batches are done with."""
        position, length = self.loader._position, self.length
        if length is None:
            return 0, self._index
        number = self.loader._pass
        done = self._index - number * length
        is_over = (position.delivered or done == length) and not position.chosen
        return (number + 1, 0) if is_over else (number, done)

    def set_epoch(self, number: int) -> None:
        """Start this pass afresh, unless a restore or a `seek` has just chosen a step in it."""
        if self.loader._position.delivered and self.length is not None:
            self.loader.seek(check_int("epoch", number, 0) * self.loader.repetitions)
        else:
            self.loader.set_epoch(number)

    def place_on(self, device: torch.device) -> None:
        """Unless the Loader was given a device of its own."""
        if self.loader._device is None and device.type != "cpu":
            self.loader._use_device(device)

    def begin(self) -> None:
        """Let go of an unfinished pass."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def read(self, index: int) -> Any:
        if self._batches is None or index != self._index:
            self.begin()
            self.loader.seek(*divmod(index, self._epoch_length))
        self._batches = self._batches or iter(self.loader)
        batch = next(self._batches)
        self._valid = batch.get("valid") if isinstance(batch, Mapping) else None
        return batch

    def finish(self, end: int) -> None:
        """Leave the pass that ends before this index, unless the Loader has been moved since."""
        if self._index == end and self._batches and self.loader._position.delivered:
            next(self._batches, None)  # by ending itself, the pass keeps the next one's first batches ready
        elif self._index == end:
            self.loader.seek(end // self._epoch_length)
        self.begin()

    def valid(self) -> list[bool]:
        """For each sample of the batch that was read last, whether it is not padding."""
        if self._valid is not None:
            return [bool(flag) for flag in torch.as_tensor(self._valid).tolist()]
        step = self.loader._delivered  # a user's stage has made something else of the batch
        return [bool(repeat < 0) for repeat in step.repeats] if step else []

    @property
    def _epoch_length(self) -> int:
        return len(self.loader._schedule())

    @property
    def _index(self) -> int:
        return self.loader._position.epoch * self._epoch_length + self.loader._position.step
