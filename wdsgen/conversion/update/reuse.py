"""What a changed sample takes over from the set that is being updated."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.base import StoreOptions
from wdsgen.codecs.fields import TENSOR
from wdsgen.codecs.image.further import is_further_reference
from wdsgen.codecs.metadata import SCORE
from wdsgen.codecs.variants import split_tags
from wdsgen.conversion.model_source import StoredOutputs, input_column
from wdsgen.read.table import Table
from wdsgen.write.records import Record, make_record
from wdsgen.write.sample import Sample

StoredRow = tuple[str, int]
"""A split, and a row of it."""


class Reuse(NamedTuple):
    """For one sample that an update writes."""

    replaces: StoredRow | None
    outputs: Mapping[str, StoredRow]
    """By role, a stored sample for which that model had the same input."""


def stored_outputs(reuse: Reuse, tables: Mapping[str, Table]) -> StoredOutputs:
    """The stored outputs of the models that need not run on a sample."""
    by_role = {}
    for role, (split, row) in reuse.outputs.items():
        by_role[role] = _stored(tables[split], row, tables[split].manifest.models[role]["fields"])
    if reuse.replaces and "text_encoder" not in by_role:
        return StoredOutputs(by_role, _replaced_text(tables[reuse.replaces[0]], reuse.replaces[1]))
    return StoredOutputs(by_role)


def _stored(table: Table, row: int, fields: Collection[str]) -> dict[str, Any]:
    """These fields of a row, in all their variants, and with the latents of every reference."""
    plain = {key: split_tags(key)[0] for key in table.schema.member_names}
    keys = [key for key, one in plain.items() if one in fields or is_further_reference(one, TENSOR, fields)]
    [stored] = table.reader.read_raw(np.array([row]), keys)
    return {name: value for name, value in stored.items() if name != "__key__"}


def _replaced_text(table: Table, row: int) -> tuple[dict[str, Any], int | None] | None:
    """Of a sample's several captions, some may be unchanged."""
    fields = {"caption", *table.manifest.models.get("text_encoder", {}).get("fields", ())}
    column = input_column("text_encoder")
    if len(fields) == 1 or column not in table.catalog.names or table.split.added.keys() & fields:
        return None
    [cells] = table.index.cells([column], np.array([row]))
    return _stored(table, row, fields), cells.get(column)


def carry_additions(record: Record, reuse: Reuse, tables: Mapping[str, Table]) -> None:
    """Give a record what `add` gave the sample, unless that was made from what has changed."""
    if reuse.replaces is None or not (table := tables[reuse.replaces[0]]).split.added:
        return
    added, names, rows = table.split.added, table.schema.member_names, np.array([reuse.replaces[1]])
    [old] = table.reader.read_raw(rows, {*added, *(key for inputs in added.values() for key in inputs)})
    [scores] = table.index.scores(table.index.added_scores, rows)
    # In the order of their adding, as one may have been made from another.
    for key, inputs in added.items():
        name = names.get(key, "")
        if key not in scores and (name not in old or name in record.members):
            continue
        members = [names[one] for one in inputs if one in names]
        if record.stacked or any(old.get(member) != record.members.get(member) for member in members):
            record.notes.append(f"changed samples that need {key} added again")
        elif key in scores:
            record.columns[SCORE + key] = scores[key]
        else:
            carried = make_record(Sample({name: old[name]}), record.key, "", StoreOptions(keep_metadata=True))
            record.members |= carried.members
            record.tensors |= carried.tensors
            record.columns |= carried.columns
