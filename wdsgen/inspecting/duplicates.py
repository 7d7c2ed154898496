"""`dupes`: the groups of duplicates, the list of surplus copies, and a contact sheet."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from wdsgen.editing.dupes.groups import (
    DISTANCE,
    MOST_DISTANCE,
    Duplicate,
    compared_key,
    crosses_splits,
    find_duplicates,
)
from wdsgen.editing.matching import listed_as, shared_keys
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.pairs import has_pairs
from wdsgen.jobs.report import Progress
from wdsgen.preview.cards import Row
from wdsgen.preview.duplicates import duplicate_card
from wdsgen.preview.sheet import draw_sheet, save_sheet
from wdsgen.read.columns import Where
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location, Options, Url

SHOWN_GROUPS, SHOWN_COPIES = 20, 8
"""How many groups, and how many samples of each group, are printed and drawn."""


def dupes(
    url: Url,
    *,
    keys: Url | None = None,
    sheet: Url | None = None,
    distance: int = DISTANCE,
    where: Where | str | None = None,
    version: int | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Find exact and near duplicates, such as resized or re-compressed pictures, within and across splits.

    Args:
        keys: Write the keys of the surplus copies to this file, for `wdsgen remove --keys`.
        sheet: Draw the first groups in this PNG file.
        distance: How many of the 64 bits of two pictures' hashes may differ, up to 10.
        where: Compare only the samples that pass this condition.
        version: By default, the newest.

    Returns:
        What `wdsgen dupes --json` prints. Each of its "groups" has "samples", the copy to keep first.
    """
    if distance not in range(MOST_DISTANCE + 1):
        raise WdsgenError(f"distance must be a whole number from 0 to {MOST_DISTANCE}, not {distance!r}.")
    opened = OpenedSet(url, storage_options, version)
    tables = opened.tables(None, where)
    compared = compared_key(tables)
    if sheet and compared != "image":
        raise WdsgenError(f"{opened.root} has no pictures to draw. Leave out --sheet.")
    groups = find_duplicates(tables, int(distance), progress or (lambda done, total: None))
    surplus = [sample for group in groups for sample in group[1:]]
    found: dict[str, Any] = {
        "compared": compared,
        "samples": {name: len(table) for name, table in tables.items()},
        "pairs": any(map(has_pairs, tables.values())),
        "duplicates": len(surplus),
        "also_in_train": _also_in_train(groups),
        "groups": list(map(_as_json, groups)),
    }
    if keys:
        shared = shared_keys(opened.tables().values())
        lines = (f"{listed_as(sample.split, sample.key, shared)}\n" for sample in surplus)
        Location(keys, storage_options).write("".join(lines).encode())
    if sheet:
        rows = [_sheet_row(group, tables) for group in groups[:SHOWN_GROUPS]]
        picture = draw_sheet(f"Duplicates in {opened.root.name}", summary_lines(found), [], rows)
        save_sheet(picture, Location(sheet, storage_options), "PNG")
    return found


def summary_lines(found: Mapping[str, Any]) -> list[str]:
    """What `dupes` returned, in a few sentences."""
    matches = Counter(sample["match"] for group in found["groups"] for sample in group["samples"])
    total = counted(sum(found["samples"].values()), "sample")
    lines = [
        f"{counted(found['duplicates'], 'duplicate')} among {total}: "
        f"{matches['exact']:,} exact, {matches['near']:,} near."
    ]
    for split, count in found["also_in_train"].items():
        lines.append(f"{count:,} of the {found['samples'][split]:,} samples of {split} are also in train.")
    if found["pairs"]:
        lines.append("Preference pairs were compared whole, and each is listed by its winner.")
    if (compared := found["compared"]) != "image":
        lines.append(f"The set has no pictures, so only samples with equal {compared} were looked for.")
    return lines


def group_title(group: Mapping[str, Any]) -> str:
    title = f"{len(group['samples']):,} copies"
    return f"{title}, across splits" if group["crosses_splits"] else title


def _also_in_train(groups: Sequence[list[Duplicate]]) -> dict[str, int]:
    leaks = (group for group in groups if any(sample.split == "train" for sample in group))
    return dict(Counter(sample.split for group in leaks for sample in group if sample.split != "train"))


def role_in(group: list[Duplicate], sample: Duplicate) -> str:
    """Whether the sample is the one to "keep", or an "exact" or a "near" copy."""
    if sample is group[0]:
        return "keep"
    return "exact" if sample.is_exact else "near"


def _as_json(group: list[Duplicate]) -> dict[str, Any]:
    samples = [
        {"key": sample.key, "split": sample.split, "origin": sample.origin, "match": role_in(group, sample)}
        for sample in group
    ]
    return {"crosses_splits": crosses_splits(group), "samples": samples}


def _sheet_row(group: list[Duplicate], tables: Mapping[str, Table]) -> Row:
    cards = [
        duplicate_card(sample, role_in(group, sample), tables[sample.split])
        for sample in group[:SHOWN_COPIES]
    ]
    return Row(group_title(_as_json(group)), "", cards)
