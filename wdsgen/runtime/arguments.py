"""Checks and parsers for the values that users pass."""

import math
import numbers
import re
from collections.abc import Collection, Iterable
from typing import Any

from wdsgen.runtime.errors import WdsgenError

Size = tuple[int, int]
"""Width, then height."""

_UNITS = ("", "k", "m", "g", "t")


def check_int(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise WdsgenError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_probability(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise WdsgenError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def check_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise WdsgenError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def parse_frames(value: Any) -> tuple[int, ...]:
    """Take a number of frames, a list of them, or None."""
    if value is None:
        return ()
    counts = value if isinstance(value, Iterable) else [value]
    return tuple(sorted({check_int("frames", count) for count in counts}))


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise WdsgenError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def parse_size(name: str, value: Any) -> Size:
    """Take a side, a (width, height) pair or "WIDTHxHEIGHT"."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+)\s*(?:[xX×]\s*(\d+)\s*)?", value)):
        value = (int(match[1]), int(match[2] or match[1]))
    if isinstance(value, numbers.Integral):
        value = (value, value)
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise WdsgenError(f"{name} must be a side or (width, height), such as 512 or 768x512, not {value!r}.")
    return check_int(name, value[0]), check_int(name, value[1])


def parse_bytes(name: str, value: Any) -> int:
    """Take a number of bytes, or text such as "256MB" (powers of 1000) or "1.5GiB" (powers of 1024)."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?\s*", str(value).lower())
    count = 0
    if match:
        base = 1024 if match[3] else 1000
        count = int(float(match[1]) * base ** _UNITS.index(match[2] or ""))
    if count < 1:
        raise WdsgenError(f"{name} must be a positive size such as 256MB or 2GiB, not {value!r}.")
    return count


def format_bytes(count: float) -> str:
    power = min((len(str(int(count))) - 1) // 3, len(_UNITS) - 1)
    return f"{count / 1000**power:.1f} {_UNITS[power].upper()}B" if power else f"{int(count)} B"


def counted(count: int, noun: str) -> str:
    """The count with its noun, such as "1 batch" or "2,000 batches"."""
    if count != 1:
        noun += "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}"
