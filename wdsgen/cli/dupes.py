"""`wdsgen dupes`: the groups of duplicates as a list, as JSON or as a contact sheet."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from wdsgen.cli import flags, terminal
from wdsgen.cli.terminal import say
from wdsgen.editing.dupes.groups import DISTANCE, Duplicate, compared_key, crosses_splits, find_duplicates
from wdsgen.editing.matching import listed_as, shared_keys
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.pairs import has_pairs
from wdsgen.preview.cards import Row
from wdsgen.preview.duplicates import duplicate_card
from wdsgen.preview.sheet import draw_sheet, save_sheet
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location

_MOST_GROUPS, _MOST_CARDS = 20, 8
"""How many groups, and samples of a group, are printed and drawn. --json lists them all."""


def dupes(
    url: flags.Url,
    keys: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Write the keys of the surplus copies to this file, for `remove --keys`."
        ),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the groups in this PNG file.")
    ] = None,
    distance: Annotated[
        int, typer.Option(min=0, max=10, help="How many of the 64 bits of two pictures' hashes may differ.")
    ] = DISTANCE,
    where: flags.Where = None,
    version: flags.Version = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Find exact and near duplicates, such as resized or re-compressed pictures, within and across splits."""
    options = flags.storage_options(storage)
    opened = OpenedSet(url, options, version)
    tables = opened.tables(None, where)
    compared = compared_key(tables)
    if sheet and compared != "image":
        raise WdsgenError(f"{opened.root} has no pictures to draw. Leave out --sheet.")
    with terminal.progress("Comparing") as progress:
        groups = find_duplicates(tables, distance, progress)
    extra = [sample for group in groups for sample in group[1:]]
    lines = _summary(groups, tables, compared)
    if keys:
        shared = shared_keys(opened.tables().values())
        Location(keys, options).write(
            "".join(f"{listed_as(sample.split, sample.key, shared)}\n" for sample in extra).encode()
        )
    if sheet:
        rows = [_row(group, tables) for group in groups[:_MOST_GROUPS]]
        picture = draw_sheet(f"Duplicates in {opened.root.name}", lines, [], rows)
        save_sheet(picture, Location(sheet, options), "PNG")
    if as_json:
        about = {"compared": compared, "duplicates": len(extra), "also_in_train": _also_in_train(groups)}
        terminal.say_json(about | {"groups": list(map(_as_json, groups))})
        return
    say(lines[0], "bold")
    for line in lines[1:]:
        say(line)
    for group in groups[:_MOST_GROUPS]:
        rows_of_text = [
            [_role(group, sample), sample.split, sample.key, sample.origin] for sample in group[:_MOST_CARDS]
        ]
        terminal.table(_title(group), ["Split", "Key", "Origin"], rows_of_text)
    if len(groups) > _MOST_GROUPS:
        say(f"... and {counted(len(groups) - _MOST_GROUPS, 'more group')}, which --json lists.")
    if extra:
        say()
        if keys:
            say(f"Next: wdsgen remove {shlex.quote(str(opened.root))} --keys {shlex.quote(keys)}")
        else:
            say("--keys FILE lists the copies for `wdsgen remove`.")


def _summary(groups: Sequence[list[Duplicate]], tables: Mapping[str, Table], compared: str) -> list[str]:
    copies = [sample.is_exact for group in groups for sample in group[1:]]
    total = counted(sum(map(len, tables.values())), "sample")
    lines = [
        f"{counted(len(copies), 'duplicate')} among {total}: "
        f"{sum(copies):,} exact, {len(copies) - sum(copies):,} near."
    ]
    for split, count in _also_in_train(groups).items():
        lines.append(f"{count:,} of the {len(tables[split]):,} samples of {split} are also in train.")
    if any(map(has_pairs, tables.values())):
        lines.append("Preference pairs were compared whole, and each is listed by its winner.")
    if compared != "image":
        lines.append(f"The set has no pictures, so only samples with equal {compared} were looked for.")
    return lines


def _also_in_train(groups: Sequence[list[Duplicate]]) -> dict[str, int]:
    leaks = (group for group in groups if any(sample.split == "train" for sample in group))
    return dict(Counter(sample.split for group in leaks for sample in group if sample.split != "train"))


def _title(group: list[Duplicate]) -> str:
    return f"{len(group):,} copies" + (", across splits" if crosses_splits(group) else "")


def _role(group: list[Duplicate], sample: Duplicate) -> str:
    if sample is group[0]:
        return "keep"
    return "exact" if sample.is_exact else "near"


def _as_json(group: list[Duplicate]) -> dict[str, Any]:
    samples = [
        {"key": sample.key, "split": sample.split, "origin": sample.origin, "match": _role(group, sample)}
        for sample in group
    ]
    return {"crosses_splits": crosses_splits(group), "samples": samples}


def _row(group: list[Duplicate], tables: Mapping[str, Table]) -> Row:
    cards = [
        duplicate_card(sample, _role(group, sample), tables[sample.split]) for sample in group[:_MOST_CARDS]
    ]
    return Row(_title(group), "", cards)
