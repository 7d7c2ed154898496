"""A sample on its way into a set: its fields, and what else its source knows about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


def row_origins(origin: str, rows: int) -> list[str]:
    return [f"{origin}, row {row}" for row in range(rows)]


@dataclass(slots=True)
class Sample:
    fields: dict[str, Any]
    """By their names in the tar, such as "caption.txt". A value of None is a field that the sample lacks."""
    name: Any = None
    """Gives a new key its readable start, as a file's name does."""
    key: str | None = None
    """The key that the sample has in another set, and keeps."""
    group: Any = None
    """The id of its prompt group: a number or text."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Its values for further columns of the index, such as {"repeats": 10}."""
    row_columns: Sequence[Mapping[str, Any]] = ()
    """In a stacked record, in place of `columns`: the values of each row."""
    row_origins: Sequence[str] = ()
    """In a stacked record, where each row came from. By default, the record's origin and the row's number."""
    notes: list[str] = field(default_factory=list)
    """What the summary should count about it."""
    is_left_out: bool = False
    """It is sound and yet not wanted. Only its notes are used."""
    is_caption_rewritten: bool = False
    """Its caption comes from the set that is being updated, where `encode` has rewritten it once."""
    hash_order: str = "*"
    """What goes into the hash of its content, in order. Sets hold such hashes, so a source never changes it.

    `*` stands for the fields that are not named. `__key__`, `__stored_key__`, `__group__` and `__columns__`
    stand for `name`, `key`, `group` and the columns.
    """

    def origins(self, origin: str, rows: int) -> Sequence[str]:
        """In a stacked record that came from `origin`: the origin of each of its rows."""
        return self.row_origins or row_origins(origin, rows)

    def add_columns(self, columns: Mapping[str, Any]) -> None:
        """Set these values in the index, for each of its rows if it is stacked."""
        if self.row_columns:
            self.row_columns = [{**row, **columns} for row in self.row_columns]
        else:
            self.columns = {**self.columns, **columns}
