"""Records that hold a whole prompt group: what the rows share once, and what differs stacked."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wdsgen.codecs.fields import ROWS, decode_value
from wdsgen.runtime.errors import WdsgenError

ERASED_ROWS = "erased"
"""A key of `rows.json`: a number in hex, with a bit set for each row that has been erased."""


def stack_marker(count: int, tensor: str) -> dict[str, Any]:
    """The value of `rows.json` for a record whose `tensor`, and `json` if it has one, hold `count` rows."""
    return {"count": count, "tensor": tensor}


def row_key(key: str, row: int) -> str:
    return f"{key}_{row:02d}"


def stacked_values(sample: Mapping[str, Any]) -> tuple[str, Any, list[Any] | None]:
    """The stacked tensor's name, its rows, and each row's JSON."""
    marker = decode_value(ROWS, sample[ROWS])
    name = marker.get("tensor") if isinstance(marker, dict) else None
    if not isinstance(name, str) or not name.endswith(".npy") or name not in sample:
        raise WdsgenError(
            f'{ROWS} is reserved for stacked records, and must name an .npy field under "tensor"'
        )
    rows = decode_value(name, sample[name])
    metas = decode_value("json", sample["json"]) if "json" in sample else None
    count = rows.shape[0] if rows.ndim else 0
    if not count or count != marker.get("count"):
        raise WdsgenError(f"{ROWS} counts {marker.get('count')} rows, and {name} has {count}")
    if "json" in sample and (not isinstance(metas, list) or len(metas) != count):
        raise WdsgenError(f"json must be a list with an item for each of the record's {count} rows")
    return name, rows, metas


def split_rows(sample: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The samples in a record. They share its memory."""
    if ROWS not in sample:
        return [dict(sample)]
    try:
        name, rows, metas = stacked_values(sample)
    except WdsgenError as error:
        raise WdsgenError(f"Sample {sample.get('__key__')!r}: {error}.") from None
    erased = _erased_rows(sample)
    shared = {field: value for field, value in sample.items() if field != ROWS}
    return [
        {**shared, "__key__": row_key(sample.get("__key__", ""), i), name: rows[i, ...]}
        | ({} if metas is None else {"json": metas[i]})
        for i in range(len(rows))
        if not erased >> i & 1
    ]


def _erased_rows(sample: Mapping[str, Any]) -> int:
    with suppress(ValueError, TypeError):  # another tool's marker may use the key otherwise
        return int(decode_value(ROWS, sample[ROWS]).get(ERASED_ROWS, "0"), 16)
    return 0
