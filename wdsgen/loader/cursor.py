"""A Loader's position, and the rules by which it moves."""

from dataclasses import replace

import torch

from wdsgen.loader.planner import Planner
from wdsgen.loader.position import Position, checked
from wdsgen.loader.schedule.base import Step
from wdsgen.runtime.arguments import check_int


class Cursor:
    """Holds the position of the next batch.

    A pass is one `for` loop over the Loader. It has `repetitions` epochs, or no end if that is negative.
    """

    def __init__(self, planner: Planner, position: Position) -> None:
        self._planner, self._position = planner, position
        self._shared: tuple[torch.Tensor, int] | None = None
        """The epoch in shared memory, and the value that was last put there."""

    @property
    def position(self) -> Position:
        if self._position.restored and (again := self._planner.restore_again()):
            self._position = replace(again, chosen=self._position.chosen)
        return self._position

    @position.setter
    def position(self, position: Position) -> None:
        self._position = position
        if self._shared and (epoch := self.epoch_and_step[0]) != self._shared[1]:
            self._shared = self._shared[0].fill_(epoch), epoch

    def shared_epoch(self) -> torch.Tensor:
        """A number that follows the epoch, also in worker processes that have already started."""
        epoch = self.epoch_and_step[0]
        self._shared = self._shared or (torch.tensor(epoch).share_memory_(), epoch)
        return self._shared[0]

    @property
    def epoch_length(self) -> int:
        """The steps of the current epoch. A resumed epoch can have a few more than the others."""
        return self._planner.course.length(self.position.epoch)

    @property
    def epoch_and_step(self) -> tuple[int, int]:
        """The position as users see it. A state from the end of an epoch is at the start of the next."""
        position = self.position
        if position.restored and self._is_past_its_epoch:
            return position.epoch + 1, 0
        return position.epoch, position.used

    @property
    def is_under_way(self) -> bool:
        """Whether the position comes from a delivered batch or a saved state, rather than from a `seek`."""
        return self.position.delivered or self.position.restored

    def pass_number(self, repetitions: int) -> int:
        return self.position.epoch // repetitions if repetitions > 0 else 0

    def pass_length(self, repetitions: int) -> int:
        return self.epoch_length + (repetitions - 1) * len(self._planner.schedule())

    def steps_left(self, repetitions: int) -> int:
        """The steps from the position to the end of its pass."""
        later_epochs = repetitions - 1 - self.position.epoch % repetitions
        return self.epoch_length - self.position.step + later_epochs * len(self._planner.schedule())

    def seek(self, epoch: int, step: int = 0) -> None:
        course = self._planner.course
        if (epoch, step) != (self.position.epoch, self.position.step):
            course = course.seeking(check_int("epoch", epoch, 0), check_int("step", step, 0))
        self.position = checked(epoch, step, course.length(epoch))
        self._planner.use_course(course)

    def choose_pass(self, number: int, repetitions: int) -> None:
        """Go to the start of another pass. Choosing the current pass keeps the step."""
        if check_int("epoch", number, 0) == self.pass_number(repetitions):
            self.position = replace(self.position, chosen=True)
        else:
            self.seek(number * max(repetitions, 1))

    def restart_pass(self, number: int, repetitions: int) -> None:
        """Go to the start of a pass, even the current one, unless that would undo a restore.

        A pass without end goes on, and so does a pass from which a framework has fetched ahead.
        """
        if self.position.held or (repetitions < 0 and self.is_under_way):
            return
        if self.position.restored and number <= self.pass_number(repetitions):
            return
        self.seek(number * max(repetitions, 1))

    def hold_last_batch(self) -> None:
        """Note that the last batch has been fetched ahead by a framework, and not trained on."""
        if self.position.delivered and self.position.step:
            self.position = replace(self.position, held=True)

    def begin_pass(self) -> None:
        if self.position.held:  # the pass that held this batch was given up, so it is delivered again
            self.position = Position(self.position.epoch, self.position.used, delivered=True)
        if self._is_past_its_epoch:
            self.next_epoch()

    def begin_epoch(self) -> None:
        """Before an epoch's first batch, a Loader that follows its sets goes to their newest versions."""
        if not self.position.step:
            self._planner.follow(self.position.epoch)

    def deliver(self, step: Step, is_held: bool) -> None:
        self.position = Position(step.epoch, step.number + 1, delivered=True, held=is_held)

    def is_just_after(self, step: Step) -> bool:
        return self.position.epoch == step.epoch and self.position.step == step.number + 1

    def next_epoch(self) -> None:
        self.seek(self.position.epoch + 1)

    @property
    def _is_past_its_epoch(self) -> bool:
        return not self.position.chosen and self.position.step == self.epoch_length
