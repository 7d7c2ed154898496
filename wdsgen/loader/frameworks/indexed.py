"""A Loader as Accelerate expects a DataLoader to be: whole passes, whose batches are read by their places."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from wdsgen.loader.passes import Passes
from wdsgen.runtime.arguments import check_int

Place = tuple[int, int]
"""An epoch, and a step in it."""


class IndexedLoader:
    """Reads any batch by its place. Reading moves the Loader.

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
        self._distrusts = False
        self._miscount = 0
        """What to add to the epochs that the training loop names, to get the Loader's."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None, "_valid": None, "is_prepared": False}

    @property
    def world_size(self) -> int:
        return self._passes.planner.schedule().world_size

    @property
    def follows(self) -> bool:
        return self._passes.planner.follows

    @property
    def ignores_counts(self) -> bool:
        """Whether the next pass starts at the restored step, whichever epoch and step the loop works out."""
        may_miscount = self._passes.planner.has_changed or self.follows or self._distrusts
        return self._cursor.position.restored and may_miscount

    @property
    def start(self) -> Place:
        """The place at which the next pass starts."""
        position, repetitions = self._cursor.position, self.loader.repetitions
        if repetitions > 0 and not position.chosen and (position.delivered or self.is_at_end):
            return (self._cursor.pass_number(repetitions) + 1) * repetitions, 0
        return position.epoch, position.step

    @property
    def next_pass(self) -> int:
        return self.start[0] // self.loader.repetitions if self.loader.repetitions > 0 else 0

    @property
    def named_pass(self) -> int:
        """The number of the next pass, as the training loop counts."""
        return self.next_pass - self._miscount

    @property
    def whole_length(self) -> int:
        """The steps of a pass that starts afresh. The Loader must have a length."""
        return int(len(self._passes.planner.schedule()) * self.loader.repetitions)

    @property
    def steps_left(self) -> int:
        """The steps that the next pass delivers. The Loader must have a length."""
        if self.start != self._place:
            return self.whole_length
        return self._cursor.steps_left(self.loader.repetitions)

    @property
    def is_at_end(self) -> bool:
        return self.loader.repetitions > 0 and not self._cursor.steps_left(self.loader.repetitions)

    def state_dict(self) -> dict[str, Any]:
        """The Loader's state. It notes a change, which puts the loop's counts off in later resumes too."""
        state: dict[str, Any] = self.loader.state_dict()
        return state | {"has_changed": True} if self._passes.planner.has_changed else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)
        self._miscount = 0

    def distrust_counts(self) -> None:
        """Keep a restored step even where nothing has changed, for a loop whose own counts may have."""
        self._distrusts = True

    def set_epoch(self, number: int) -> None:
        """Start this pass afresh, unless a restore or a `seek` has just chosen a step in it."""
        cursor, repetitions = self._cursor, self.loader.repetitions
        named = check_int("epoch", number, 0)
        number = max(named + self._miscount, 0)
        if self.ignores_counts:
            is_saved_pass = number == cursor.pass_number(repetitions)
            cursor.position = replace(cursor.position, chosen=is_saved_pass)
            if not (is_saved_pass or self._miscount):
                self._miscount = self.next_pass - named
            return
        if cursor.position.delivered and repetitions > 0:
            cursor.seek(number * repetitions)
        else:
            self.loader.set_epoch(number)
        cursor.begin_epoch()

    def place_on(self, device: torch.device) -> None:
        """Deliver batches on this device, unless the Loader was given a device."""
        if self._passes.supply.device is None and device.type != "cpu":
            self._passes.supply.use_device(device)

    def begin_pass(self) -> None:
        """Go to the start of the next pass. From then on the Loader has that pass's length."""
        self.abandon_pass()
        if self.start != self._place:
            self._cursor.seek(*self.start)
        self._cursor.begin_epoch()

    def abandon_pass(self) -> None:
        """Stop the work of an unfinished pass."""
        if self._batches:
            self._batches.close()
        self._batches = None

    def places(self, epoch: int, step: int) -> Iterator[Place]:
        """From this place to the end of its pass. An epoch's length is known once its first batch is read."""
        for number in count(epoch):
            while step < self._passes.planner.course.length(number):
                yield number, step
                step += 1
            if self.loader.repetitions > 0 and (number + 1) % self.loader.repetitions == 0:
                return
            step = 0

    def read(self, place: Place) -> Any:
        is_next = place == self._place or (
            place == (self._place[0] + 1, 0) and not self._cursor.steps_left(1) and not self.is_at_end
        )
        if self._batches is None or not is_next:
            self.abandon_pass()
            self._cursor.seek(*place)
            self._batches = iter(self.loader)
        batch = next(self._batches)
        self._valid = batch.get("valid") if isinstance(batch, Mapping) else None
        return batch

    def finish(self, number: int) -> None:
        """Leave this pass, unless the Loader has been moved from its end."""
        if self.is_at_end and self._cursor.pass_number(self.loader.repetitions) == number:
            if self._batches and self._cursor.position.delivered:
                next(self._batches, None)  # a pass that runs to its end keeps the next one's batches ready
            else:
                self._cursor.next_epoch()
        self.abandon_pass()

    def valid(self) -> list[bool]:
        """For each sample of the batch that was read last, False if it is padding."""
        if self._valid is not None:
            return [bool(flag) for flag in torch.as_tensor(self._valid).tolist()]
        step = self._passes.last_step  # a user's stage has removed "valid" from the batch
        return [bool(repeat < 0) for repeat in step.repeats] if step else []

    @property
    def _place(self) -> Place:
        return self._cursor.position.epoch, self._cursor.position.step
