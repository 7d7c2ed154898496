"""Tracing samples through a set's history: every row that was one of them, in any version and split."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.conversion.identity import identities, name_in
from wdsgen.editing.erase.history import History
from wdsgen.editing.matching import SPLIT_MARK, qualified
from wdsgen.editing.pairs import other_halves
from wdsgen.format.catalog import Catalog
from wdsgen.format.removed import read_erased, read_listed, veiled_key
from wdsgen.read.columns import Where, selection
from wdsgen.read.expression import parse_where
from wdsgen.read.lineage import lineage
from wdsgen.read.table import Table
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError, warn


@dataclass
class Trace:
    """What the history has of one sample.

    Attributes:
        rows: Its rows, each as a split, a fragment's id and a row of that fragment.
        versions: By split, the versions that have it there.
        identities: All that it has been known by, as rows of `IDENTITY`.
        partners: The split and key of the other half of its preference pair.
    """

    key: str
    rows: list[tuple[str, str, int]] = field(default_factory=list)
    versions: dict[str, set[int]] = field(default_factory=dict)
    identities: list[dict[str, Any]] = field(default_factory=list)
    partners: set[tuple[str, str]] = field(default_factory=set)

    @property
    def lifetime(self) -> set[int]:
        return set().union(*self.versions.values())

    def continues(self, other: "Trace") -> bool:
        """Whether this is the sample that has its key in another split, before or after a move."""
        own, theirs = self.lifetime, other.lifetime
        is_handed_over = any(version + 1 in theirs or version - 1 in theirs for version in own)
        return not own & theirs and (is_handed_over or bool(self._signs() & other._signs()))

    def take_over(self, other: "Trace") -> None:
        self.rows += other.rows
        self.versions |= other.versions
        self.identities += other.identities
        self.partners |= other.partners

    def _signs(self) -> set[Any]:
        return {sign for one in self.identities for sign in (one["subject"], name_in(one["origin"])) if sign}


def trace_keys(history: History, names: Sequence[str], split: str | None) -> tuple[list[Trace], int, int]:
    """The samples that these keys name, how many of the keys are erased already, and how many name none."""
    splits = {name for manifest in history.kept.values() for name in manifest.written}
    meanings: dict[str, list[tuple[str | None, str]]] = {}
    for name in names:
        prefix, mark, rest = name.partition(SPLIT_MARK)
        is_qualified = mark and prefix in splits and split in (None, prefix)
        meanings[name] = [(prefix, rest), (split, name)] if is_qualified else [(split, name)]
    traces = _traces(history, {key for own in meanings.values() for _, key in own})
    listed = read_erased(history.root, history.newest)
    erased = set(zip(listed["split"].to_pylist(), listed["key"].to_pylist(), strict=True))
    erased |= {(None, key) for _, key in erased}

    found, done, unmatched = [], 0, []
    for name, own in meanings.items():
        named = next(filter(None, (_in_split(traces, *meaning) for meaning in own)), [])
        if len(named) > 1:
            places = [next(iter(one.versions)) for one in named]
            raise WdsgenError(
                f"The list to erase: the key {name!r} names one sample in the {places[0]} split of "
                f"{history.root}, and another in the {places[1]} split, in this version or an earlier one. "
                f"Pass --split, or write it as {qualified(places[0], name)!r}."
            )
        found += named
        if not named and any((place, veiled_key(key)) in erased for place, key in own):
            done += 1
        elif not named:
            unmatched.append(name)
    if unmatched and len(unmatched) == len(names):
        raise WdsgenError(
            f"The list to erase: no key of its {len(names):,}, such as {names[0]!r}, is in any version of "
            f"{history.root}. `wdsgen ls` lists keys and origins. The set is as it was."
        )
    if unmatched:
        warn(
            f"The list to erase: {len(unmatched):,} of its {len(names):,} keys, such as {unmatched[0]!r}, "
            f"name no sample of {history.root}, and are ignored."
        )
    return _distinct(found), done, len(unmatched)


def trace_where(history: History, where: Where | str, split: str | None) -> list[Trace]:
    """The samples that pass `where` in the last version that has them."""
    select = selection(parse_where(where) if isinstance(where, str) else where)
    passed: list[tuple[int, str, str]] = []
    for version, name, rows in _last_seen(history, split):
        try:
            table = Table(history.root, history.kept[version], name, select=select)
        except WdsgenError as error:
            if rows is None or isinstance(error, StorageError | DamagedError):
                raise
            continue  # the condition is on a column that came later
        chosen = table.selected_rows() if rows is None else np.intersect1d(table.selected_rows(), rows)
        passed += [(version, name, key) for key in table.catalog.arrow("key").take(chosen).to_pylist()]
    traces = _traces(history, {key for _, _, key in passed})
    return _distinct(
        one
        for version, name, key in passed
        for one in _in_split(traces, name, key)
        if max(one.lifetime) == version
    )


def with_partners(history: History, traces: list[Trace]) -> list[Trace]:
    """These samples, and then the other halves of their preference pairs."""
    known = {(split, one.key) for one in traces for split in one.versions}
    partners = sorted(set().union(*(one.partners for one in traces)) - known)
    found = _traces(history, {key for _, key in partners})
    return traces + _distinct(one for partner in partners for one in _in_split(found, *partner))


def _last_seen(history: History, split: str | None) -> Iterator[tuple[int, str, np.ndarray | None]]:
    """Each version and split with the rows that the next version lacks. For the newest, those are None."""
    for name in history.newest.splits if split is None else [split]:
        yield history.newest.version, name, None
    for earlier, later in pairwise(history.kept.values()):
        for name in (one for one in earlier.splits if split in (None, one)):
            if name not in later.splits:
                yield earlier.version, name, history.table(earlier.version, name).selected_rows()
            elif later.splits[name].lists != earlier.splits[name].lists and (
                gone := lineage(history.table(earlier.version, name), history.table(later.version, name)).gone
            ):
                yield earlier.version, name, gone.written_out()


def _traces(history: History, keys: Collection[str]) -> dict[str, list[Trace]]:
    """By key, the samples that have or had it."""
    by_split: dict[tuple[str, str], Trace] = {}

    def trace_of(split: str, key: str) -> Trace:
        return by_split.setdefault((split, key), Trace(key, versions={split: set()}))

    wanted = pa.array(list(keys), pa.string())
    for (split, name), states in history.fragments.items() if keys else ():
        last = states[max(states)]
        stored = Catalog(history.root, [last]).arrow("key")
        rows = np.flatnonzero(pc.is_in(stored, wanted).to_numpy())
        if not len(rows):
            continue
        traces = [trace_of(split, key) for key in stored.take(rows).to_pylist()]
        for version, fragment in states.items():
            for number in np.flatnonzero(history.is_live(fragment, rows)).tolist():
                traces[number].versions[split].add(version)
        table = history.alone(max(states), split, last)
        known, others = identities(table, rows).to_pylist(), other_halves(table, rows).tolist()
        for trace, row, identity, other in zip(traces, rows.tolist(), known, others, strict=True):
            trace.rows.append((split, name, row))
            trace.identities.append(identity)
            if other >= 0:
                trace.partners.add((split, stored[other].as_py()))
    for identity in _listed_as_removed(history, wanted):
        trace_of(identity["split"], identity["key"]).identities.append(identity)

    found: dict[str, list[Trace]] = {}
    for trace in by_split.values():
        others = found.setdefault(trace.key, [])
        for same in [one for one in others if trace.continues(one)]:
            if trace.continues(same):  # which an earlier one of them may have changed
                trace.take_over(same)
                others.remove(same)
        others.append(trace)
    return found


def _listed_as_removed(history: History, keys: pa.Array) -> Iterator[dict[str, Any]]:
    """Such a sample may have no row left, if its version was pruned."""
    for file in dict.fromkeys(file for manifest in history.kept.values() for file in manifest.removed):
        if file.name.endswith(".parquet"):
            listed = read_listed(history.root, file)
            yield from listed.filter(pc.is_in(listed["key"], keys)).to_pylist()


def _in_split(traces: dict[str, list[Trace]], split: str | None, key: str) -> list[Trace]:
    return [one for one in traces.get(key, ()) if split is None or split in one.versions]


def _distinct(traces: Iterable[Trace]) -> list[Trace]:
    return list({id(one): one for one in traces}.values())
