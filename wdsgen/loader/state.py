"""A saved state as JSON: the Loader's settings, its position and, after a change, the epoch's segments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError, warn

PLAN_VERSION = 2
"""A state's "plan_version". Any change that gives a saved position another batch must raise it."""
SORTED_BLOCKS = 1
"""The "plan_version" of batches from a single set whose blocks are sorted, as all but a huge set's are."""

SETTINGS = ("plan_version", "batching", "global_batch_size", "world_size", "small_blocks")
"""The keys that describe how a plan makes batches. A plan has only some of them."""
_OF_A_SEGMENT = (*SETTINGS, "sets", "mixture", "counts", "outline", "quotas")
_OUTLINE_BYTES = 3000
_SKETCH_BYTES = 800
_CURES = {
    "plan_version": "use the version of wdsgen that saved it",
    "data": "use the same sets, split and `where`; a mixture's state from wdsgen 0.2 also needs its weights",
    "global_batch_size": "use the same buckets",
}


def checked_state(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or not {"epoch", "step", "plan_version"} <= state.keys():
        raise WdsgenError(f"This is not a state from Loader.state_dict(): {state!r:.200}.")
    return {
        **state,
        "epoch": check_int("epoch", state["epoch"], 0),
        "step": check_int("step", state["step"], 0),
    }


def require_same(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuse a state that differs in any of the Loader's `own` values."""
    faults = [
        f"its {name} is {saved.get(name)!r:.200}, and this Loader's is {value!r:.200} "
        f"({_CURES.get(name, f'use the same {name}')})"
        for name, value in own.items()
        if saved.get(name) != value
    ]
    if faults:
        raise WdsgenError(
            f"The state was saved with another order of batches: {'; '.join(faults)}. "
            "To start the next epoch in the new order instead, call set_epoch, and load no state."
        )


def versions_in(state: Mapping[str, Any], count: int) -> list[Any]:
    """The version of each of a state's sets. The first release saved none, and its sets are version 1."""
    versions = state.get("version", [1] * count)
    return versions if isinstance(versions, list) else [versions]


def with_segments(state: dict[str, Any], records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The state with these segments. Each keeps only what differs from the one before it."""
    fits = sum(len(one.get("outline") or "") for one in (state, *records)) <= _OUTLINE_BYTES
    state, *records = _with_short_sketches([state, *records])
    before, segments = state, []
    for record in records:
        record = {**record} if fits else {**record, "outline": None}
        changes = {name: record.get(name) for name in _OF_A_SEGMENT if record.get(name) != before.get(name)}
        segments.append(changes | {"steps": record["steps"]})
        before = record
    if not fits:
        state = {name: value for name, value in state.items() if name != "outline"}
    # Through JSON, so that the state shares no list with the Loader.
    plain: dict[str, Any] = json.loads(json.dumps(state | ({"segments": segments} if segments else {})))
    return plain


def _with_short_sketches(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The more views a state has, the fewer erased samples each one's sketch can account for."""
    sketches = {one["sketch"] for record in records for one in record.get("sets") or () if "sketch" in one}
    length = max(_SKETCH_BYTES // max(len(sketches), 1) // 4 * 4, 8)  # base64 can be cut at every fourth

    def shortened(one: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**one, "sketch": one["sketch"][:length]} if "sketch" in one else one

    return [
        {**record, "sets": list(map(shortened, record["sets"]))} if record.get("sets") else {**record}
        for record in records
    ]


def segments_in(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The epoch's segments, each with all its settings. The last is the one that the run was in."""
    record = {name: state.get(name) for name in _OF_A_SEGMENT}
    records = []
    for changes in state.get("segments") or [{"steps": state["step"]}]:
        records.append(record := record | changes)
    return records


def from_first_release(state: Mapping[str, Any], identity: Mapping[str, Any], length: int) -> dict[str, Any]:
    """Translate a mixture's state from 0.1, whose epochs could be longer and could lack some buckets."""
    current = {**state, "plan_version": PLAN_VERSION, "step": min(state["step"], length)}
    # Where buckets differ in batch size, a state lists the size of each bucket that its epochs have.
    sizes = iter(str(identity.get("global_batch_size")).split())
    if all(size in sizes for size in str(state.get("global_batch_size")).split()):
        current["global_batch_size"] = identity.get("global_batch_size")
    require_same(current, identity)
    if 0 < current["step"] < length:
        warn(
            f"This mixture's state has the order of wdsgen 0.1, which starved some buckets. It resumes at "
            f"epoch {state['epoch']}, step {current['step']} in the current order, so the rest of this epoch "
            "may repeat some samples and miss others."
        )
    return current
