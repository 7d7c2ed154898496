"""Where a Loader is."""

from dataclasses import dataclass
from typing import Any

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError


@dataclass(frozen=True, eq=False)
class Position:
    """The next batch to deliver. After an epoch's last batch, `step` is its length until the pass ends."""

    epoch: int = 0
    step: int = 0
    chosen: bool = False
    """The user asked for this epoch with `set_epoch`, so a pass that starts at its end is empty."""
    restored: bool = False
    """The position comes from a saved state, and nothing has been delivered since."""
    delivered: bool = False
    """A pass reached this position, and not a restore or a `seek`."""
    held: bool = False
    """A framework that fetches ahead holds the previous batch, and has not trained on it yet."""

    @property
    def used(self) -> int:
        """How many of the epoch's batches need not be delivered again."""
        return self.step - self.held


def checked(epoch: Any, step: Any, length: int, *, restored: bool = False) -> Position:
    """The position that a user asked for, in epochs of `length` steps."""
    if check_int("step", step, 0) > length:
        raise WdsgenError(f"An epoch has {length:,} steps, so there is no step {step}.")
    return Position(check_int("epoch", epoch, 0), int(step), restored=restored)
