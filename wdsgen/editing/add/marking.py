"""What follows from new values: who gave each, and which computed values they put out of date."""

from collections.abc import Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.codecs.metadata import META, SCORE
from wdsgen.conversion.hashes import SUBJECT
from wdsgen.conversion.identity import subject_key
from wdsgen.editing.add.column_groups import NewGroups
from wdsgen.format.producers import BY, COMPUTED, GIVEN, HAND, MODEL, SOURCE_KEYS, STALE, UNKNOWN, Producer
from wdsgen.read.pending import has_value
from wdsgen.read.table import Table

_NOTHING = np.array([0, xxh3_64_intdigest(b"")], np.uint64)
"""The checksums of a member that is absent, and of an empty one."""


def mark(groups: NewGroups, makers: Mapping[str, Producer], due: Mapping[str, np.ndarray]) -> None:
    """Add the columns that record the new values' state.

    Args:
        makers: The producers that made them. With none, they are a person's.
        due: In an update: by a producer's key, the rows that it was run for.
    """
    table, written = groups.table, groups.written
    before = {key: _checksums(table, key, written[key]) for key in groups.checksums}
    by_models = any(one.kind == MODEL for one in makers.values())
    # The metadata is written only for the sake of its list of captions.
    for name in makers.keys() & written.keys() if by_models else written.keys() - {"meta"}:
        _note_source(groups, name, written[name], before.get(name))
        groups.set_column(BY + name, written[name], COMPUTED if name in makers else HAND)

    changes = {key: _change(key, before[key], checksums) for key, checksums in groups.checksums.items()}
    for key, producer in table.marks.producers.items():
        if key not in makers:
            _put_out_of_date(groups, key, producer, changes, before)
            if key in written and (
                producer.kind == MODEL or STALE + key in {*table.catalog.names, *groups.is_given}
            ):
                groups.set_column(STALE + key, written[key], 0)
    for key in makers:
        _bring_up_to_date(groups, key, groups.is_done & due.get(key, True), written.get(key))
    subject = subject_key(table.schema.fields.keys() - {"caption", "text"})
    if subject in changes and not by_models:
        _drop_hand_scores(groups, changes[subject] != 0, written)


def _checksums(table: Table, key: str, is_wanted: np.ndarray) -> np.ndarray:
    checksums = np.zeros(len(is_wanted), np.uint64)
    if key in table.schema.member_names:
        checksums[is_wanted] = table.reader.checksums(np.flatnonzero(is_wanted), key)
    return checksums


def _change(key: str, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """0 where a field keeps its bytes. Going back to the earlier bytes gives the same number again."""
    factor = np.uint64(xxh3_64_intdigest(key.encode()) | 1)
    return np.where(after == 0, np.uint64(0), (before * factor) ^ (after * factor))


def _note_source(groups: NewGroups, name: str, is_written: np.ndarray, checksums: np.ndarray | None) -> None:
    """Record the source's value where it is replaced for the first time, unless the conversion has."""
    marks, catalog = groups.table.marks, groups.table.catalog
    is_first = is_written & ~marks.is_set(BY + name) & ~marks.is_set(GIVEN + name)
    if checksums is not None:
        is_first &= ~marks.is_set(SUBJECT) & (checksums != 0) & (name not in groups.table.split.added)
        groups.set_column(GIVEN + name, is_first, checksums[is_first])
        return
    for column in (META + name, name, SCORE + name):
        if column in catalog.names:
            values = catalog.column(column).astype(np.float64)
            has_one = is_first & ~np.isnan(values)
            groups.set_column(GIVEN + name, has_one, values[has_one].view(np.uint64))


def _put_out_of_date(
    groups: NewGroups,
    key: str,
    producer: Producer,
    changes: Mapping[str, np.ndarray],
    before: Mapping[str, np.ndarray],
) -> None:
    table, marks = groups.table, groups.table.marks
    if not (inputs := [changes[name] for name in producer.inputs if name in changes]):
        return
    change = np.bitwise_xor.reduce(inputs)
    is_made = marks.is_set(STALE + key)
    if producer.is_unknown_model:  # its input was the source's value, if the source gave one
        for name in changes.keys() & set(producer.inputs):
            is_made |= ~marks.is_set(BY + name) & ~np.isin(before[name], _NOTHING)
    elif key not in SOURCE_KEYS:
        is_made[table.selected_rows()[has_value(table, key)]] = True
    is_hit = (change != 0) & is_made & ~marks.is_by_hand(key)
    groups.set_column(STALE + key, is_hit, (marks.mark(key) ^ change)[is_hit])


def _bring_up_to_date(
    groups: NewGroups, key: str, is_done: np.ndarray, is_written: np.ndarray | None
) -> None:
    """Where the producer gave nothing, an earlier value stays, unless it is out of date."""
    table = groups.table
    is_left = is_done & (table.marks.mark(key) != 0)
    if is_written is not None:
        is_left &= ~is_written
    if SCORE + key in table.catalog.names:
        groups.set_column(SCORE + key, is_left, np.nan)
    elif key in table.schema.fields:  # a field cannot be taken away, so it stays pending
        is_left[table.selected_rows()[~has_value(table, key)]] = False
        is_done = is_done & ~is_left
    groups.set_column(STALE + key, is_done, 0)


def _drop_hand_scores(groups: NewGroups, is_changed: np.ndarray, written: Mapping[str, np.ndarray]) -> None:
    """A person's score was of the earlier picture."""
    table = groups.table
    for name in table.index.added_scores:
        is_gone = is_changed & table.marks.is_by_hand(name) & ~written.get(name, np.False_)
        groups.set_column(SCORE + name, is_gone, np.nan)
        groups.set_column(BY + name, is_gone, COMPUTED)
        if name in table.manifest.producers:
            groups.set_column(STALE + name, is_gone, UNKNOWN)
