"""Where a Loader is, and saving that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError, warn

PLAN_VERSION = 2
"""A state's "plan_version". Any change that gives a saved position another batch must raise it."""
SORTED_BLOCKS = 1
"""The "plan_version" of batches from a single set whose blocks are sorted, as all but a huge set's are."""

_CURES = {
    "plan_version": "use the version of wdsgen that saved it",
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


def restored(state: Any, identity: Mapping[str, Any], length: int) -> Position:
    """The position in a saved state. Refuses a state that was saved with other data or settings."""
    if not isinstance(state, Mapping) or not {"epoch", "step", "plan_version"} <= state.keys():
        raise WdsgenError(f"This is not a state from Loader.state_dict(): {state!r:.200}.")
    # Version 0.1 gave the states of mixtures this number too.
    is_reordered = has_sorted_blocks(state) and identity["plan_version"] == PLAN_VERSION
    if is_reordered:
        state = _in_current_order(state, identity, length)
    faults = [
        f"its {name} is {state.get(name)!r:.200}, and this Loader's is {value!r:.200} "
        f"({_CURES.get(name, f'use the same {name}')})"
        for name, value in identity.items()
        if state.get(name) != value
    ]
    if faults:
        raise WdsgenError(
            f"The state was saved with another order of batches: {'; '.join(faults)}. "
            "To go on in the new order instead, call seek(epoch, step)."
        )
    position = checked(state["epoch"], state["step"], length, restored=True)
    if is_reordered and 0 < position.step < length:
        warn(
            f"This mixture's state has the order of wdsgen 0.1, which starved some buckets. It resumes at "
            f"epoch {position.epoch}, step {position.step} in the current order, so the rest of this epoch "
            "may repeat some samples and miss others."
        )
    return position


def has_sorted_blocks(state: Any) -> bool:
    return isinstance(state, Mapping) and state.get("plan_version") == SORTED_BLOCKS


def _in_current_order(state: Mapping[str, Any], identity: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Translate a mixture's state from 0.1, whose epochs could be longer and could lack some buckets."""
    current = {
        **state,
        "plan_version": PLAN_VERSION,
        "step": min(check_int("step", state["step"], 0), length),
    }
    # Where buckets differ in batch size, a state lists the size of each bucket that its epochs have.
    sizes = iter(str(identity.get("global_batch_size")).split())
    if all(size in sizes for size in str(state.get("global_batch_size")).split()):
        current["global_batch_size"] = identity.get("global_batch_size")
    return current


def saved_versions(state: Any, count: int) -> list[int] | None:
    """The version of each of `count` sets in a saved state, or None if the state does not list that many."""
    if not isinstance(state, Mapping):
        return None
    versions = state.get("version", [1] * count)  # the first release's sets are version 1
    versions = versions if isinstance(versions, list) else [versions]
    return versions if len(versions) == count else None
