"""Computed values that are missing or out of date. No reader delivers them."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from wdsgen.codecs.metadata import SCORE
from wdsgen.format.producers import CAPTIONER, FUNCTION, STALE, Producer
from wdsgen.read.columns import Columns
from wdsgen.read.expression import parse_where
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError

_HAVE_DEFAULTS = ("caption", "meta")


def due(table: Table, key: str) -> np.ndarray:
    """For each selected sample: whether the producer must run on it, going by its inputs as they are."""
    marks, producer = table.marks, table.marks.producers[key]
    is_due = marks.mark(key) != 0
    if (condition := producer.condition(table.name)) is not None:
        is_missing = table.selected(~marks.is_set(STALE + key))
        if is_missing.any() and not producer.replaces:
            is_missing &= ~has_value(table, key)
        if is_missing.any() and condition:
            is_missing &= parse_where(condition)(Columns(table))
        is_due[table.selected_rows()[is_missing]] = True
    return table.selected(is_due & ~marks.is_by_hand(key))


def has_value(table: Table, name: str) -> np.ndarray:
    """For each selected sample: whether it has this field or score, up to date or not."""
    if name == "caption" and name in table.catalog.names:  # a sample without one is stored with an empty one
        return table.index.has(name) & (Columns(table)[name] != "")
    if name in table.schema.member_names:
        return table.index.has(name)
    return ~np.isnan(table.selected(table.catalog.column(SCORE + name)))


def pending_samples(table: Table, key: str, seen: Collection[str] = ()) -> np.ndarray | None:
    """For each selected sample: whether the producer's value is pending. None if none is."""
    marks, producer = table.marks, table.marks.producers[key]
    parts = []
    if marks.stale(key) is not None or producer.condition(table.name) is not None:
        parts.append(due(table, key))
    for maker in set(marks.upstream(key)).difference(seen):
        if (waiting := pending_samples(table, maker, [*seen, key])) is not None:
            parts.append(waiting & has_value(table, key) & ~table.selected(marks.is_by_hand(key)))
    is_pending = np.logical_or.reduce(parts)
    return is_pending if is_pending.any() else None


class Pending:
    """What is pending in some splits of one set.

    Attributes:
        counts: By batch key or score, how many of the selected samples have it pending.
        note: The same in words, with the command that computes it. None if nothing is pending.
    """

    def __init__(self, tables: Collection[Table]) -> None:
        counts, by_producer, producers = Counter[str](), Counter[str](), dict[str, Producer]()
        for table in tables:
            for key, producer in table.marks.producers.items():
                if (is_pending := pending_samples(table, key)) is not None:
                    count, producers[key] = int(is_pending.sum()), producer
                    by_producer[key] += count
                    counts.update(dict.fromkeys(_delivered(table, key, producer), count))
        self.counts = dict(counts)
        self.note: str | None = None
        if by_producer:
            listed = ", ".join(f"{key} for {counted(count, 'sample')}" for key, count in by_producer.items())
            self.note = (
                f"Pending, as missing or out of date: {listed}. {_cure(next(iter(tables)), producers)}"
            )


def _delivered(table: Table, key: str, producer: Producer) -> list[str]:
    return [name for name in producer.outputs if name == key or name in table.schema.fields]


def require_current(table: Table, keys: Collection[str], *, if_stored: bool = False) -> None:
    """Refuse to deliver these fields or scores if any selected sample has one pending.

    Args:
        if_stored: The reader leaves out what a sample lacks, so only values that are out of date count.
    """
    for key, producer in table.marks.producers.items():
        if set(producer.outputs).isdisjoint(keys) or (is_pending := pending_samples(table, key)) is None:
            continue
        if if_stored:
            is_pending &= has_value(table, key)
        if is_pending.any():
            raise refusal(table, key, f"{counted(int(is_pending.sum()), 'sample')} of {table}")


def require_complete(table: Table, keys: Collection[str]) -> None:
    """Refuse to decode a field that is pending, or that only some of the selected samples were given."""
    require_current(table, keys)
    for key in sorted(table.split.partial_keys.intersection(keys, table.split.added)):
        if key not in _HAVE_DEFAULTS and (missing := table.index.count_missing(key)):
            raise WdsgenError(
                f"{missing:,} of the {len(table):,} samples of {table} have no {key}. Add it to them, "
                "leave it out of decode's fields, or select the others with "
                f"where=lambda s: s[{'has_' + key!r}]."
            )


def refusal(table: Table, key: str, samples: str) -> WdsgenError:
    marks = table.marks
    upstream = {
        maker: marks.producers[maker]
        for maker in marks.upstream(key)
        if pending_samples(table, maker) is not None
    }
    return WdsgenError(
        f"The {key} of {samples} is pending: it is missing, or was made from something that has changed "
        f"since. {_cure(table, upstream | {key: marks.producers[key]})}"
    )


def _cure(table: Table, producers: Mapping[str, Producer]) -> str:
    if unknown := [one for one in producers.values() if one.is_unknown_model]:
        return (
            f"The set does not know the model that made its {unknown[0].outputs[0]}. Give those samples "
            f"their {' and '.join(unknown[0].outputs)} with `wdsgen add`, or encode this set to a new one."
        )
    words = [f"wdsgen update {shlex.quote(str(table.root))}"]
    kinds = {one.kind for one in producers.values()}
    if CAPTIONER in kinds:
        words.append("--endpoint URL")
    if FUNCTION in kinds:
        words.append("--function MODULE:NAME")
    functions = [key for key, one in producers.items() if one.kind == FUNCTION]
    in_python = f", or wdsgen.update(url, {functions[0]}=function)" if functions else ""
    return f"Run `{' '.join(words)}`{in_python}."
