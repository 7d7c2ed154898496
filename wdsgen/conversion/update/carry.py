"""What a sample that is written anew keeps: its hand values, and the computed ones whose inputs are equal."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.caption_lists import CAPTIONS, listed_captions, with_caption_replaced, with_captions
from wdsgen.codecs.fields import INTEGER, JSON, ROWS, TEXT, decode_value, parse_field_name
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.variants import split_tags
from wdsgen.conversion.hashes import SUBJECT
from wdsgen.conversion.identity import given_number, plain_hash, subject_key
from wdsgen.conversion.update.reuse import StoredRow
from wdsgen.format.producers import BY, COMPUTED, GIVEN, HAND, MODEL, SOURCE_KEYS, STALE, UNKNOWN
from wdsgen.read.table import Table
from wdsgen.runtime.errors import StorageError
from wdsgen.write.records import Record, make_record
from wdsgen.write.sample import Sample

_EMPTY = plain_hash("")


class Predecessor:
    """The stored sample that a new record replaces."""

    def __init__(self, place: StoredRow, tables: Mapping[str, Table]) -> None:
        self._table, self._rows = tables[place[0]], np.array([place[1]])
        table = self._table
        states = [name for name in table.catalog.names if name.startswith((BY, GIVEN, STALE, SUBJECT))]
        values = [
            *(SCORE + name for name in table.index.added_scores),
            *{"repeats"} & table.split.added.keys(),
        ]
        [self._cells] = table.index.cells([*states, *values], self._rows)
        self._is_unmarked = SUBJECT not in self._cells
        """Format 2 wrote it, and did not record who gave which value."""

    def give_fields(self, sample: Sample) -> None:
        """Put its hand fields and its model's caption in the source's sample, before any model sees that."""
        table, columns = self._table, sample.row_columns[0] if sample.row_columns else sample.columns
        names = [key for key in table.schema.fields if self._is_early(key) and self._stands(key, columns)]
        if self._cells.get(BY + CAPTIONS) == HAND and self._stands(CAPTIONS, columns):
            names.append(CAPTIONS)
        if not names:
            return
        if ROWS in sample.fields:
            raise StorageError(  # which --on-error skip does not pass over
                f"A sample of {table} has a {names[0]} of its own, which its stacked record cannot hold. "
                "Run `wdsgen compact` first, which stores each sample by itself. The set is as it was."
            )
        stored = self._read([*names, "meta", "caption"])
        own = {parse_field_name(name)[0]: name for name in sample.fields}
        caption = self._decoded(sample.fields, own.get("caption"))
        for key in names:
            if key == CAPTIONS:
                continue
            is_computed, member = self._cells.get(BY + key) == COMPUTED, table.schema.member_names[key]
            is_about_picture = is_computed or parse_field_name(member)[1] not in (TEXT, INTEGER, JSON)
            if is_about_picture and not self._has_same_inputs(key, columns):
                sample.notes.append(f"changed samples that need {key} added again")
                sample.add_columns({BY + key: COMPUTED, STALE + key: UNKNOWN} if is_computed else {})
            elif member in stored:
                if columns.get(GIVEN + key, _EMPTY) not in (_EMPTY, plain_hash(stored[member])):
                    sample.add_columns(self._outdated_by(key, {*own, *columns}))
                if key == "caption" and self._cells.get(STALE + "text") == 0:
                    options = table.manifest.provenance.get("options", {})
                    sample.is_caption_rewritten = bool(options.get("replace"))
                sample.fields.pop(own.get(key, ""), None)
                sample.fields[member], own[key] = stored[member], member
                sample.add_columns({BY + key: HAND} | self._state(key, BY, STALE))
        self._list_captions(sample, own, stored, caption, CAPTIONS in names)

    def _outdated_by(self, key: str, given: Collection[str]) -> dict[str, int]:
        """The marks of the source's values that were made from a field that is replaced."""
        producers = self._table.marks.producers.items()
        return {
            STALE + name: UNKNOWN
            for name, one in producers
            if key in one.inputs and {name, SCORE + name} & {*given}
        }

    def _list_captions(
        self,
        sample: Sample,
        own: Mapping[str, str],
        stored: Mapping[str, Any],
        was: str | None,
        is_kept: bool,
    ) -> None:
        """Make the sample's list of captions agree with its caption. `was` is the source's caption."""
        meta, caption = (self._decoded(sample.fields, own.get(key)) for key in ("meta", "caption"))
        if is_kept:
            stored_meta, was = (
                self._decoded(stored, self._table.schema.member_names.get(key)) for key in ("meta", "caption")
            )
            meta = sample.fields[own.get("meta", "json")] = with_captions(meta, listed_captions(stored_meta))
            sample.add_columns({BY + CAPTIONS: HAND})
        if caption != was and (listing := with_caption_replaced(meta, was, caption or "")):
            sample.fields[own.get("meta", "json")] = listing

    def give_rest(self, record: Record, number: int, running: Collection[str]) -> None:
        """Give a record's row its scores and computed fields. `running` are the roles of models that ran."""
        table = self._table
        own: dict[str, Any] = dict(record.row_columns[number]) if record.row_columns else record.columns
        columns = {**record.columns, **own}
        makers = {
            key: one
            for key, one in table.marks.producers.items()
            if one.name not in running or one.kind != MODEL
        }
        others = [name for name in table.split.added if not table.marks.maker_of(name)]
        for key in (*others, *makers):
            by = self._cells.get(BY + key)
            is_ours = (
                by is not None
                or STALE + key in self._cells
                or (self._is_unmarked and key in table.split.added)
            )
            if not is_ours or self._is_early(key) or key == "meta" or not self._stands(key, columns, record):
                continue
            if by is None and not self._is_unmarked and key not in table.manifest.producers:
                continue  # it came from the set that is the source
            value = next((name for name in (SCORE + key, key) if name in self._cells), None)
            if by == HAND and not (key in makers and makers[key].kind == MODEL):
                is_kept = key == "repeats" or self._has_same_subject(columns, record)
            else:
                is_kept = self._has_same_members(makers[key].inputs if key in makers else (), columns, record)
            if is_kept and value:
                own[value] = self._cells[value]
            elif is_kept and key in table.schema.fields:
                is_kept = not record.stacked and self._copy_fields(key, record)
            if is_kept:
                own |= {BY + key: COMPUTED} | ({STALE + key: 0} if STALE + key in columns else {})
                own |= self._state(key, BY, STALE, GIVEN)
            elif value or self._read([key]):
                record.notes.append(f"changed samples that need {key} added again")
                own |= {STALE + key: UNKNOWN} if key in table.manifest.producers else {}
        if record.row_columns:
            record.row_columns = [own if i == number else row for i, row in enumerate(record.row_columns)]

    def _is_early(self, key: str) -> bool:
        table, by = self._table, self._cells.get(BY + key)
        if key not in table.schema.fields or key == "meta":
            return False
        if key in SOURCE_KEYS and by is None:
            return (
                self._is_unmarked and key in table.split.added and table.reader.is_replaced(self._rows, key)
            )
        maker = table.marks.maker_of(key)
        is_models = maker is not None and table.marks.producers[maker].kind == MODEL
        return key in SOURCE_KEYS or (by == HAND and not is_models)

    def _stands(self, key: str, columns: Mapping[str, Any], record: Record | None = None) -> bool:
        """Whether the source still gives for it what it gave when the value was replaced."""
        is_field = key in self._table.schema.fields or key == CAPTIONS
        now = columns.get(GIVEN + key) if is_field else given_number(columns, key)
        if not self._is_unmarked or GIVEN + key in self._cells:
            return bool(now == self._cells.get(GIVEN + key))
        if BY + key in self._cells or record is None:
            return True
        return now is None and self._table.schema.member_names.get(key) not in record.members

    def _has_same_subject(self, columns: Mapping[str, Any], record: Record | None = None) -> bool:
        if not self._is_unmarked:
            return bool(self._cells[SUBJECT] == columns.get(SUBJECT))
        if not (key := subject_key(self._table.schema.fields)):
            return False
        if self._table.reader.checksums(self._rows, key)[0] == columns.get(SUBJECT):
            return True
        name = self._table.schema.member_names[key]
        return record is None or self._read([key]).get(name) == record.members.get(name)

    def _has_same_inputs(self, key: str, columns: Mapping[str, Any]) -> bool:
        """Going by what the source gave."""
        producer = self._table.manifest.producers.get(key) if self._cells.get(BY + key) == COMPUTED else None
        inputs = [GIVEN + name for name in producer.inputs] if producer and not self._is_unmarked else []
        return self._has_same_subject(columns) and all(
            self._cells.get(one) == columns.get(one) for one in inputs
        )

    def _has_same_members(self, keys: Collection[str], columns: Mapping[str, Any], record: Record) -> bool:
        names = self._table.schema.member_names
        stored = self._read(keys)
        for key in keys:
            if key not in names or names[key] == record.stacked:
                is_same = key in ("meta", *SOURCE_KEYS) or self._has_same_subject(columns, record)
            elif key == "meta" and record.stacked:
                is_same = False
            else:
                is_same = bytes(stored.get(names[key], b"")) == record.members.get(names[key], b"")
            if not is_same:
                return False
        return True

    def _copy_fields(self, key: str, record: Record) -> bool:
        """Copy what a producer made, in all its variants. Returns whether it had made anything."""
        table = self._table
        producer = table.marks.producers.get(key)
        outputs = set(producer.outputs) if producer else {key}
        embeds_captions = producer is not None and producer.name == "text_encoder"
        keys = [
            one
            for one in table.schema.member_names
            if split_tags(one)[0] in outputs or (embeds_captions and one.startswith("caption@"))
        ]
        if not (stored := self._read(keys)):
            return STALE + key in self._cells
        made = make_record(Sample(stored), record.key, "", StoreOptions(keep_metadata=True))
        record.members |= made.members
        record.tensors |= made.tensors
        record.columns |= made.columns
        return True

    def _state(self, key: str, *prefixes: str) -> dict[str, Any]:
        return {prefix + key: self._cells[prefix + key] for prefix in prefixes if prefix + key in self._cells}

    def _read(self, keys: Collection[str]) -> dict[str, Any]:
        [stored] = self._table.reader.read_raw(self._rows, keys)
        return {name: value for name, value in stored.items() if name != "__key__"}

    @staticmethod
    def _decoded(fields: Mapping[str, Any], name: str | None) -> Any:
        return None if not name or fields.get(name) is None else decode_value(name, fields[name])
