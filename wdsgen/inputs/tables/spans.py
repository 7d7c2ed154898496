"""The start and end that a table's row gives for its video: in seconds, timecodes or frames."""

import math
import re
from collections.abc import Collection, Mapping
from datetime import time, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from wdsgen.inputs.tables.columns import find_column
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.stable import stable_form

SECONDS, MILLISECONDS, FRAMES = "seconds", "milliseconds", "frames"

_SECONDS = ("{}_time_(seconds)", "{}_seconds", "{}_secs", "{}_sec", "{}_s", "{}_time", "{}_timestamp")
_NAMES = {
    SECONDS: (*_SECONDS, "{}_timecode", "{}_tc", "time_{}", "clip_{}", "segment_{}", "{}_(s)"),
    MILLISECONDS: ("{}_ms", "{}_time_ms", "{}_milliseconds"),
    FRAMES: ("{}_frame", "frame_{}", "{}_frame_index", "{}_frame_idx"),
}
_FORMS = [*((form, unit) for unit, forms in _NAMES.items() for form in forms), ("{}", SECONDS)]
"""The preferred first. A bare `start` comes last, as it says least about its unit."""
_LISTED = ("timestamp", "timestamps")
_NUMBER = r"(?:\d{1,12}(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?0?\d)?"
_CLOCK = re.compile(rf"(?:(?:(\d{{1,4}}):)?(\d{{1,4}}):)?({_NUMBER}) ?s?", re.ASCII)
_SMPTE = re.compile(r"(\d\d?):(\d\d):(\d\d)([:;])(\d{2,3})", re.ASCII)


@stable_form("SpanColumns", "start end unit is_length")
class SpanColumns(NamedTuple):
    """Without an `end`, `start` may also hold both moments as a list."""

    start: str | None
    end: str | None
    unit: str = SECONDS
    is_length: bool = False
    """`end` holds the span's length."""

    @property
    def names(self) -> list[str]:
        return [name for name in (self.start, self.end) if name]


@stable_form("Bounds", "start end unit is_length")
class Bounds(NamedTuple):
    """One row's cells as text. An empty cell stands for the file's own start or end."""

    start: str
    end: str
    unit: str
    is_length: bool


class Moment(NamedTuple):
    """A place in a video, by the clock or by a frame's number."""

    value: float
    is_frame: bool


def span_columns(present: Collection[str]) -> SpanColumns | None:
    return _span_columns(tuple(present))


@lru_cache(64)
def _span_columns(present: tuple[str, ...]) -> SpanColumns | None:
    def find(form: str, *words: str) -> str | None:
        return next(
            (name for word in words if (name := find_column(present, form.format(word))) in present), None
        )

    found = [
        SpanColumns(find(form, "start", "begin"), find(form, "end", "stop"), unit) for form, unit in _FORMS
    ]
    if both := next((one for one in found if one.start and one.end), None):
        return both
    if one := next((one for one in found if one.start), None):
        length = find(
            "{}", *{SECONDS: ["duration"], MILLISECONDS: ["duration_ms"]}.get(one.unit, ["num_frames"])
        )
        return one._replace(end=length, is_length=bool(length))
    listed = find("{}", *_LISTED)
    return next((one for one in found if one.end), SpanColumns(listed, None) if listed else None)


def bounds_of(row: Mapping[str, Any]) -> Bounds | None:
    """None if the row gives neither a start nor an end."""
    if not (columns := span_columns(row)):
        return None
    start, end = (row[name] if name else None for name in (columns.start, columns.end))
    if not columns.end and (pair := _pair(start)):
        start, end = pair
    elif not columns.end and find_column(_LISTED, columns.start or "") in _LISTED:
        return None  # a date, say
    bounds = Bounds(_text(start), _text(end), columns.unit, columns.is_length)
    return bounds if bounds.start or (bounds.end and not bounds.is_length) else None


def _pair(cell: Any) -> list[Any] | None:
    if isinstance(cell, str) and cell.strip()[:1] in ("[", "(") and cell.count("[") < 2:
        cell = [part.strip(" '\"") for part in cell.strip()[1:-1].split(",")]
    is_pair = (
        isinstance(cell, list | tuple) and len(cell) == 2 and not isinstance(cell[0], list | tuple | dict)
    )
    return list(cell) if is_pair else None


def _text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.6f}".rstrip("0").rstrip(".")
    return "" if cell is None else (cell.isoformat() if isinstance(cell, time) else str(cell)).strip()[:80]


def moment_of(cell: str, unit: str, fps: float) -> Moment:
    if smpte := _SMPTE.fullmatch(cell):
        minutes, rate = 60 * int(smpte[1]) + int(smpte[2]), round(fps)
        # A drop-frame timecode skips two numbers in thirty at the start of nine minutes in ten.
        dropped = rate // 15 * (minutes - minutes // 10) if smpte[4] == ";" else 0
        return Moment((60 * minutes + int(smpte[3])) * rate + int(smpte[5]) - dropped, True)
    if not (clock := _CLOCK.fullmatch(cell)):
        raise WdsgenError(f"{cell!r} is no number of {unit}, and no timecode such as 00:01:02.500")
    value = 3600 * int(clock[1] or 0) + 60 * int(clock[2] or 0) + float(clock[3].replace(",", "."))
    if clock[2] or unit == SECONDS:
        return Moment(value, False)
    if re.fullmatch(r"\d{1,3}[.,]\d{3}", cell) and value % 1:  # these are whole, so the mark groups thousands
        value = round(1000 * value)
    return Moment(value / 1000, False) if unit == MILLISECONDS else Moment(round(value), True)
