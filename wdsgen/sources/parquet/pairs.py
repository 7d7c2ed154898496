"""Pick-a-Pic's columns: two pictures for one caption, and which of them a person preferred."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from wdsgen.inputs.tables.columns import find_column, number_of
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import PREFERRED
from wdsgen.write.sample import Sample

PICTURES = ("jpg_0", "jpg_1")
TIES = "ties left out"
UNLABELLED = "unlabelled pairs left out"
IDENTICAL = "pairs of identical pictures left out"

_VERDICT = ("label_0", "label_1", "has_label", "are_different", "image_0_uid", "image_1_uid")


@stable_form("PairColumns", "pictures verdict")
class PairColumns(NamedTuple):
    """The columns of a table of preference pairs, as the table spells them."""

    pictures: tuple[str, ...]
    verdict: tuple[tuple[str, str], ...]
    """The small columns that decide what becomes of a row, each as its usual name and its spelling."""

    @property
    def verdict_names(self) -> list[str]:
        return [name for _, name in self.verdict]

    def outcome(self, cell: Callable[[str], Any]) -> int | str:
        """Which of the pictures has won, or else why the row is left out."""
        row = {usual: cell(name) for usual, name in self.verdict}
        first, second = _label(row, "label_0"), _label(row, "label_1")
        if row.get("has_label") in (False, "False", "false") or first is None:
            return UNLABELLED
        uid = row.get("image_0_uid")
        if row.get("are_different") in (False, "False", "false") or (uid and uid == row.get("image_1_uid")):
            return IDENTICAL
        second = 1 - first if second is None else second
        return TIES if first == second else int(second > first)


def pair_columns(names: Collection[str]) -> PairColumns | None:
    """Pick-a-Pic's columns among these names, or None for a table of another layout."""
    found = {usual: name for usual in (*PICTURES, *_VERDICT) if (name := find_column(names, usual)) in names}
    if not {*PICTURES, "label_0"} <= found.keys():
        return None
    pictures = tuple(found.pop(usual) for usual in PICTURES)
    return PairColumns(pictures, tuple(found.items()))


def _label(row: dict[str, Any], name: str) -> float | None:
    label = number_of(row.get(name))
    if label is None or (isinstance(label, float) and math.isnan(label)) or label == -1:
        return None
    if not isinstance(label, int | float) or not 0 <= label <= 1:
        raise WdsgenError(f"its {name} is {repr(label)[:80]}, and must be from 0 to 1")
    return label


def half_of_pair(shared: Sample, pictures: list[bytes], group: str, is_winner: bool) -> Sample:
    """One of a row's two samples. `pictures` has the winner first."""
    sample = Sample(
        shared.fields | {"jpg": pictures[0 if is_winner else 1]},
        group=group,
        columns={PREFERRED: int(is_winner)},
        hash_order="* __group__ __columns__",
    )
    if pictures[0] == pictures[1]:  # though the row does not say so
        sample.is_left_out, sample.notes = True, [IDENTICAL] if is_winner else []
    return sample
