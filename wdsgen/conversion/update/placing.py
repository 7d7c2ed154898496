"""The key and the split that each of the source's records has after an update."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, count

import numpy as np
import pyarrow as pa

from wdsgen.conversion.hashes import SUBJECT
from wdsgen.conversion.identity import file_in, name_in, plain_hash
from wdsgen.conversion.keys import key_of
from wdsgen.conversion.update.matching import Known, erased_samples, match, removed_samples, stored_samples
from wdsgen.conversion.update.reuse import Reuse, RowPlan
from wdsgen.conversion.update.worker import Found
from wdsgen.format.producers import BY, GIVEN, HAND, SPLIT
from wdsgen.format.removed import Removed, key_hash
from wdsgen.format.stacked import row_key
from wdsgen.read.table import Table
from wdsgen.write.sample import Sample

Chosen = tuple[str, int | None]
"""A split, and `Reuse.moved_from`."""


class Placing:
    """A sample that the set knows keeps its key, and its side of a split that was dealt.

    Args:
        doubtful: By split, the rows that the records may be.
        keeps_deal: Whether samples are dealt to splits as they were last time.
        restores: Whether removed samples come back.

    Attributes:
        left_out: How many of the source's samples stay out, because a person removed them.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        doubtful: Mapping[str, np.ndarray],
        removed: Removed,
        *,
        keeps_deal: bool,
        restores: bool,
    ) -> None:
        self._tables, self._doubtful, self._removed = tables, doubtful, removed
        self._keeps_deal, self._restores = keeps_deal, restores
        self._is_unstacked = not any(table.schema.is_stacked for table in tables.values())
        self._together: dict[int | str, Chosen] = {}
        """Where each group lies, and each file that the source lists several times."""
        self._numbers: dict[tuple[str, str], np.ndarray] = {}
        self._taken: set[tuple[str | None, str]] = set()
        self._last_slots: dict[str, int] = {}
        self._known_removals: set[str] = set()
        self.left_out = 0

    def plans(self, records: Sequence[Found]) -> Iterator[Reuse | None]:
        """For each record, where it goes and what it takes over. None if all its samples stay out."""
        if not records:
            return
        stored = [
            one for name, table in self._tables.items() for one in stored_samples(table, self._doubtful[name])
        ]
        gone = removed_samples(self._removed, self._tables.values())
        gone += erased_samples(self._removed, records, stored)
        self._known_removals = {one.key for one in gone}
        matches = match(records, [*stored, *gone])
        self._note_taken_keys(records, matches, gone)
        if any(record.is_stacked for record in records):
            for one in (*stored, *gone):
                record_key, _, slot = one.key.rpartition("_")
                self._last_slots[record_key] = max(
                    int(slot) if slot.isdecimal() else 0, self._last_slots.get(record_key, 0)
                )
        kept_splits = [self._kept_split(*pair) for pair in zip(records, matches, strict=True)]
        for record, own, kept in zip(records, matches, kept_splits, strict=True):
            split, moved_from = kept or self._split_of_new(record)
            key = self._key(record, own, split)
            rows = self._rows(record, own, key)
            if any(not row.is_left_out for row in rows):
                yield Reuse(key, split, rows, {}, moved_from, record.is_stacked and self._is_unstacked)
            else:
                yield None

    def _kept_split(self, record: Found, own: Sequence[Known | None]) -> Chosen | None:
        stored = next((one for one in own if one and one.row is not None), None)
        chosen = (
            self._staying(record, stored.split, stored.row) if stored and stored.row is not None else None
        )
        if chosen and (bond := _bond(record)) is not None:
            self._together.setdefault(bond, chosen)
        return chosen

    def _staying(self, record: Found, split: str, row: int) -> Chosen | None:
        """The split of a stored row, if a record that belongs with it is to lie there."""
        moved_from = int(self._column(split, GIVEN + SPLIT)[row])
        if self._column(split, BY + SPLIT)[row] == HAND and (
            record.is_dealt or moved_from == plain_hash(record.split)
        ):
            return split, moved_from
        return (split, None) if record.is_dealt and self._keeps_deal else None

    def _split_of_new(self, record: Found) -> Chosen:
        """It joins the other samples of its group, or the other captions of its picture."""
        if (bond := _bond(record)) is not None and bond in self._together:
            return self._together[bond]
        if record.group is None and name_in(record.origins[0]) != record.origins[0]:
            subject = np.uint64(record.subjects[0])
            for name, (subjects, rows) in self._by_subject.items():
                place = np.searchsorted(subjects, subject)
                if place < len(rows) and subjects[place] == subject:
                    return self._staying(record, name, rows[place]) or (record.split, None)
        return record.split, None

    @cached_property
    def _by_subject(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each split, its samples' subjects in ascending order, and their rows."""
        found = {}
        for name, table in self._tables.items():
            subjects = table.selected(self._column(name, SUBJECT))
            order = np.argsort(subjects)
            found[name] = subjects[order], table.selected_rows()[order]
        return found

    def _column(self, split: str, name: str) -> np.ndarray:
        if (split, name) not in self._numbers:
            self._numbers[split, name] = self._tables[split].marks.numbers(name)
        return self._numbers[split, name]

    def _note_taken_keys(
        self, records: Sequence[Found], matches: Sequence[Sequence[Known | None]], gone: Sequence[Known]
    ) -> None:
        """Find which of the new samples' usual keys already stand for another sample."""
        import pyarrow.compute as pc

        self._taken = {(one.split, one.key) for own in matches for one in own if one}
        self._taken.update((None, one.key) for one in gone)
        new = [record for record, own in zip(records, matches, strict=True) if not any(own)]
        if not new:
            return
        keys = pa.array(
            [record.keys[0] for record in new] + [_content_key(record) + _suffix(record) for record in new]
        )
        for name, table in self._tables.items():
            staying = table.catalog.arrow("key").take(
                np.setdiff1d(table.selected_rows(), self._doubtful[name])
            )
            self._taken.update((name, key) for key in staying.filter(pc.is_in(staying, keys)).to_pylist())

    def _key(self, record: Found, own: Sequence[Known | None], split: str) -> str:
        """A key from a row's number may once have been another sample's, so an update makes none."""
        if known := next(filter(None, own), None):
            return known.key.rpartition("_")[0] if record.is_stacked else known.key
        suffix = _suffix(record)
        is_counted = not record.has_own_key and name_in(record.origins[0]) != record.origins[0]
        usual = [] if is_counted else [record.keys[0].removesuffix(suffix)]
        choices = chain(usual, [_content_key(record)], (f"{_content_key(record)}-{n}" for n in count(2)))
        splits = [None, split, *([] if record.has_own_key else self._tables)]
        key = next(one for one in choices if not any((name, one + suffix) in self._taken for name in splits))
        self._taken.add((split, key + suffix))
        return key

    def _rows(self, record: Found, own: Sequence[Known | None], key: str) -> tuple[RowPlan, ...]:
        """A stacked row keeps its number, as that is part of its key. So the record may have gaps."""
        plans, next_slot = {}, self._last_slots.get(key, -1) + 1 if any(own) else 0
        for number, known in enumerate(own):
            is_removed = known.row is None if known else self._is_removed_by_key(record, number)
            is_left_out = is_removed and (not self._restores or bool(known and known.is_erased))
            self.left_out += is_left_out
            replaces = (known.split, known.row) if known and known.row is not None else None
            record_key, _, slot = known.key.rpartition("_") if known else ("", "", "")
            if not record.is_stacked:
                return (RowPlan(key, 0, replaces, is_left_out),)
            if record_key != key:
                slot, next_slot = str(next_slot), next_slot + 1
            plans[int(slot)] = RowPlan(row_key(key, int(slot)), number, replaces, is_left_out)
        # A gap is a copy of a row that stays, so that it never stores an erased one.
        filler = next((one.source_row for one in plans.values() if not one.is_left_out), 0)
        staying = {slot: one for slot, one in plans.items() if not one.is_left_out}
        return tuple(
            staying.get(slot, RowPlan(row_key(key, slot), filler, None, True))
            for slot in range(max(plans) + 1)
        )

    def _is_removed_by_key(self, record: Found, number: int) -> bool:
        key = record.keys[number]
        splits = {record.split, *self._tables} if not record.has_own_key else [record.split]
        return key not in self._known_removals and any(
            key_hash(one, key) in self._removed.key_hashes for one in splits
        )


def _bond(record: Found) -> int | str | None:
    """What it shares with the records that must lie in its split."""
    if record.group is not None:
        return record.group
    return None if record.has_own_key else file_in(record.origins[0])


def _suffix(record: Found) -> str:
    """What the key of its first sample has after the record's own."""
    return row_key("", 0) if record.is_stacked else ""


def _content_key(record: Found) -> str:
    """A key in the usual form, which follows from the record's subject as well as its origin."""
    name = record.keys[0].removesuffix(_suffix(record))
    name = name if record.has_own_key else name.rpartition("-")[0]
    return key_of(Sample({}, name=name), f"{record.origins[0]} {record.subjects[0]}")
