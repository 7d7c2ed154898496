"""What a changed sample takes over from the set that is being updated."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import ROWS, TENSOR
from wdsgen.codecs.image.further import is_further_reference
from wdsgen.codecs.variants import split_tags
from wdsgen.conversion.model_source import StoredOutputs, input_column
from wdsgen.format.stacked import stack_marker, stacked_values
from wdsgen.read.table import Table
from wdsgen.write.sample import Sample

StoredRow = tuple[str, int]
"""A split, and a row of it."""


class RowPlan(NamedTuple):
    """One sample of a record that an update writes."""

    key: str
    source_row: int
    """Which of the source's rows it is, if the record is stacked."""
    replaces: StoredRow | None
    is_left_out: bool
    """It was removed, or only fills a gap. In a stacked record it is written, and its row deleted."""
    places: tuple[int, int] | None = None
    """The place and the position of the row that it replaces, if that is of the same split."""


class Reuse(NamedTuple):
    """For one record that an update writes."""

    key: str
    split: str
    rows: tuple[RowPlan, ...]
    outputs: Mapping[str, StoredRow]
    """By role, a stored sample for which that model had the same input as the source gives."""
    moved_from: int | None
    """If a person chose its split: the hash of the split that it had then."""
    is_unstacked: bool
    """The source stacks its rows, and the set stores each by itself."""

    @property
    def live(self) -> list[RowPlan]:
        return [row for row in self.rows if not row.is_left_out]


def arranged(sample: Sample, reuse: Reuse, row: RowPlan | None) -> Sample:
    """The source's sample under its key in the set. If it is stacked: with the set's rows, or `row` alone."""
    if ROWS not in sample.fields:
        return replace(sample, key=reuse.key)
    name, tensor, metas = stacked_values(sample.fields)
    if row:
        fields = {one: value for one, value in sample.fields.items() if one != ROWS}
        fields |= {name: tensor[row.source_row, ...]} | ({"json": metas[row.source_row]} if metas else {})
        columns = dict(sample.row_columns[row.source_row])
        return replace(sample, fields=fields, key=row.key, columns=columns, row_columns=(), row_origins=())
    order = [one.source_row for one in reuse.rows]
    fields = sample.fields | {name: tensor[order], ROWS: stack_marker(len(order), name)}
    fields |= {"json": [metas[i] for i in order]} if metas else {}
    origins = [sample.row_origins[i] for i in order] if sample.row_origins else ()
    columns_by_row = [sample.row_columns[i] for i in order]
    return replace(sample, fields=fields, key=reuse.key, row_columns=columns_by_row, row_origins=origins)


def stored_outputs(reuse: Reuse, sample: Sample, tables: Mapping[str, Table]) -> StoredOutputs:
    """The stored outputs of the models that need not run on a sample, which has its inputs' hashes."""
    by_role, replaces, is_unchecked = {}, reuse.live[0].replaces, False
    hashes = sample.row_columns[0] if sample.row_columns else sample.columns
    for role, about in next(iter(tables.values())).manifest.models.items():
        column = input_column(role)
        for split, row in filter(None, (replaces, reuse.outputs.get(role))):
            table = tables[split]
            if role in by_role or column not in hashes or column not in table.catalog.names:
                continue
            [cells] = table.index.cells([column], np.array([row]))
            if cells.get(column) == hashes[column] and about.get("fields"):
                by_role[role] = _stored(table, row, about["fields"])
                is_unchecked |= role == "vae" and bool(table.marks.unchecked_clips[row])
    if replaces and "text_encoder" not in by_role:
        return StoredOutputs(by_role, _replaced_text(tables[replaces[0]], replaces[1]), is_unchecked)
    return StoredOutputs(by_role, None, is_unchecked)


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
