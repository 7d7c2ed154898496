"""The rows of a noise-scores set, merged from metadata files that overlap."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsgen.codecs.fields import KNOWN_SCORES, scores_of
from wdsgen.inputs.tables.columns import number_of
from wdsgen.inputs.tables.json_rows import json_rows, row_word
from wdsgen.inputs.text import Row, TextFile
from wdsgen.runtime.errors import WdsgenError

Values = dict[str, Any]


@dataclass
class Metadata:
    rows: dict[int, dict[int, tuple[str, Values]]] = field(default_factory=dict)
    """By prompt id, then by sample index: where the row first stands, and its values."""
    faults: list[tuple[str, str]] = field(default_factory=list)
    """Where each unusable row stands, and why it is so."""


def merge_metadata(files: Sequence[tuple[str, TextFile]], counts: Counter[str]) -> Metadata:
    """The first row of an identity wins, and later ones fill in the scores that it lacks."""
    metadata = Metadata()
    for name, file in files:
        word = row_word(file)
        for row in _whole_rows(file, counts):
            origin = f"{name}, {word} {row.number}"
            try:
                values = _checked(row)
            except WdsgenError as error:
                metadata.faults.append((origin, str(error)))
                continue
            group = metadata.rows.setdefault(values["prompt_id"], {})
            _, first = group.setdefault(values["sample_idx"], (origin, values))
            if first is not values:
                counts["repeated rows merged"] += 1
                counts["conflicting rows"] += _conflict(first, values)
                _fill_in(first, values)
    return metadata


def score_fault(values: Values) -> str | None:
    """What keeps a merged row from being used. A score that is null is merely missing."""
    for home, name in _score_places(values):
        value = home[name]
        is_score = name in KNOWN_SCORES or isinstance(value, float)
        if is_score and value is not None and not scores_of({"scores": {name: value}}):
            is_nan = isinstance(value, float) and math.isnan(value)
            return f"{name} is {'NaN' if is_nan else repr(value)[:80]}, and a score must be a finite number"
    return None


def _whole_rows(file: TextFile, counts: Counter[str]) -> Iterator[Row]:
    """Without blank lines, or the part of a last line that an interrupted generator leaves."""
    last = None
    for row in json_rows(file):
        if not row.text.strip():
            counts["blank lines skipped"] += 1
            continue
        if last:
            yield last
        last = row
    if last and last.fault and not _is_whole(last.text):
        counts["cut last lines ignored"] += 1
    elif last:
        yield last


def _is_whole(text: str) -> bool:
    return text.rstrip().endswith("}") and text.count("{") == text.count("}")


def _checked(row: Row) -> Values:
    if row.fault:
        raise WdsgenError(row.fault)
    values = row.value
    if not isinstance(values, dict):
        raise WdsgenError("it is not a JSON object")
    for key in ("prompt_id", "sample_idx"):
        if key not in values:
            raise WdsgenError(f"it has no {key}, only {', '.join(map(repr, values))[:300] or 'braces'}")
        number = number_of(values[key])
        if type(number) not in (int, float) or not 0 <= number < 2**63 or number != int(number):
            raise WdsgenError(f"{key} must be a whole number of 0 or more, not {repr(values[key])[:80]}")
        values[key] = int(number)
    if not isinstance(values.get("prompt"), str | None):
        raise WdsgenError(f"the prompt must be text, not {repr(values['prompt'])[:80]}")
    if not isinstance(values.get("scores"), dict | None):
        raise WdsgenError('scores must give each score by its name, such as {"hpsv2": 0.25}')
    for home, name in _score_places(values):
        home[name] = number_of(home[name])
    return values


def _score_places(values: Values) -> list[tuple[Values, str]]:
    nested = values.get("scores") or {}
    return [(values, name) for name in KNOWN_SCORES if name in values] + [(nested, name) for name in nested]


def _conflict(first: Values, later: Values) -> bool:
    a, b = (
        {"seed": row.get("seed"), "prompt": row.get("prompt"), **scores_of(row)} for row in (first, later)
    )
    return any(a[key] != b[key] for key in a.keys() & b.keys() if None not in (a[key], b[key]))


def _fill_in(first: Values, later: Values) -> None:
    known = scores_of(first)
    for name, score in scores_of(later).items():
        if name in known:
            continue
        homes = [home for home, key in _score_places(first) if key == name]
        if not homes and (name not in KNOWN_SCORES or first.get("scores") is not None):
            first["scores"] = first.get("scores") or {}
            homes = [first["scores"]]
        for home in homes or [first]:
            home[name] = score
