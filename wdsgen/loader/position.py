"""Where a Loader is, and saving that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError

_CURES = {
    "plan_version": "use the wdsgen that saved it",
    "data": "use the same sets, split, `where` and mixture",
    "world_size": "packs are planned for one world size",
    "global_batch_size": "keep batch size × world size the same",
}


@dataclass(frozen=True, eq=False)
class Position:
    """The next batch to deliver. After an epoch's last batch, `step` is its length until the pass ends."""

    epoch: int = 0
    step: int = 0
    chosen: bool = False
    """The user has asked for this very epoch, so a pass that starts at its end is empty."""
    restored: bool = False
    """It comes from a saved state, and nothing has been delivered since."""
    delivered: bool = False
    """A pass has come this far, as opposed to a restore or a `seek`."""
    held: bool = False
    """The batch before this one lies with a framework that fetches ahead, and has not been trained on."""

    @property
    def used(self) -> int:
        """How many of the epoch's batches need not be delivered again."""
        return self.step - self.held


def checked(epoch: Any, step: Any, length: int, *, restored: bool = False) -> Position:
    if check_int("step", step, 0) > length:
        raise WdsgenError(f"An epoch has {length:,} steps, so there is no step {step}.")
    return Position(check_int("epoch", epoch, 0), int(step), restored=restored)


def restored(state: Any, identity: Mapping[str, Any], length: int) -> Position:
    """The position in a saved state, if it means the same batch here."""
    if not isinstance(state, Mapping) or not {"epoch", "step", "plan_version"} <= state.keys():
        raise WdsgenError(f"This is not a state from Loader.state_dict(): {state!r:.200}.")
    faults = [
        f"its {name} is {state.get(name)!r:.200}, and this Loader's is {value!r:.200} "
        f"({_CURES.get(name, 'use the same')})"
        for name, value in identity.items()
        if state.get(name) != value
    ]
    if faults:
        raise WdsgenError(
            f"The state is of another order of batches: {'; '.join(faults)}. "
            "To go on in the new order instead, call seek(epoch, step)."
        )
    return checked(state["epoch"], state["step"], length, restored=True)


def saved_versions(state: Any, count: int) -> list[int] | None:
    """The version of each of `count` sets in a saved state, or None if it is no state for so many."""
    if not isinstance(state, Mapping):
        return None
    versions = state.get("version", [1] * count)  # the first release's sets are version 1
    versions = versions if isinstance(versions, list) else [versions]
    return versions if len(versions) == count else None
