"""`wdsgen dupes`."""

import io
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image

from wdsgen.cli import flags, terminal
from wdsgen.cli.cards import Card, Row, strip
from wdsgen.cli.sheet import draw_sheet
from wdsgen.cli.terminal import say
from wdsgen.codecs.image.crops import View, fit_image
from wdsgen.codecs.video.codec import is_video_key
from wdsgen.editing.dupes.groups import DISTANCE, Duplicate, compared_key, crosses_splits, find_duplicates
from wdsgen.editing.dupes.signatures import files_of, frames_at, keys_to_read
from wdsgen.editing.matching import listed_as, shared_keys
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.pairs import has_pairs
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location

_MOST_GROUPS, _MOST_CARDS = 20, 8
"""In the printed list and on the sheet. --json has all."""
_SIDE = 512


def dupes(
    url: flags.Url,
    keys: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the keys of all copies but one there, for `remove --keys`."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw the groups there, as a PNG.")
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
    extra = [one for group in groups for one in group[1:]]
    lines = _summary(groups, tables, compared)
    if keys:
        shared = shared_keys(opened.tables().values())
        Location(keys, options).write(
            "".join(f"{listed_as(one.split, one.key, shared)}\n" for one in extra).encode()
        )
    if sheet:
        picture = io.BytesIO()
        rows = [_row(group, tables) for group in groups[:_MOST_GROUPS]]
        draw_sheet(f"Duplicates in {opened.root.name}", lines, [], rows).save(picture, "PNG")
        Location(sheet, options).write(picture.getvalue())
    if as_json:
        about = {"compared": compared, "duplicates": len(extra), "also_in_train": _also_in_train(groups)}
        terminal.say_json(about | {"groups": list(map(_as_json, groups))})
        return
    for number, line in enumerate(lines):
        say(line, "" if number else "bold")
    for group in groups[:_MOST_GROUPS]:
        rows_of_text = [[_role(group, one), one.split, one.key, one.origin] for one in group[:_MOST_CARDS]]
        terminal.table(_title(group), ["Split", "Key", "Origin"], rows_of_text)
    if len(groups) > _MOST_GROUPS:
        say(f"... and {counted(len(groups) - _MOST_GROUPS, 'more group')}, which --json lists.")
    if extra:
        say()
        say(
            f"Next: wdsgen remove {shlex.quote(str(opened.root))} --keys {shlex.quote(keys)}"
            if keys
            else "--keys FILE lists the copies for `wdsgen remove`."
        )


def _summary(groups: Sequence[list[Duplicate]], tables: Mapping[str, Table], compared: str) -> list[str]:
    copies = [one.is_exact for group in groups for one in group[1:]]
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
    leaks = (group for group in groups if any(one.split == "train" for one in group))
    return dict(Counter(one.split for group in leaks for one in group if one.split != "train"))


def _title(group: list[Duplicate]) -> str:
    return f"{len(group):,} copies" + (", across splits" if crosses_splits(group) else "")


def _role(group: list[Duplicate], one: Duplicate) -> str:
    return "keep" if one is group[0] else "exact" if one.is_exact else "near"


def _as_json(group: list[Duplicate]) -> dict[str, Any]:
    samples = [
        {"key": one.key, "split": one.split, "origin": one.origin, "match": _role(group, one)}
        for one in group
    ]
    return {"crosses_splits": crosses_splits(group), "samples": samples}


def _row(group: list[Duplicate], tables: Mapping[str, Table]) -> Row:
    return Row(
        _title(group), "", [_card(one, _role(group, one), tables[one.split]) for one in group[:_MOST_CARDS]]
    )


def _card(one: Duplicate, role: str, table: Table) -> Card:
    [(_, files)] = files_of(table, np.array([one.row]), keys_to_read(table, "image"))
    views, spans, sizes = dict[str, Image.Image](), {}, []
    for key, data in files:
        name = "video" if is_video_key(key) else key
        name = f"loser's {name}" if name in views else name
        if is_video_key(key):
            facts, frames = frames_at(data, (0, 0.33, 0.67, 1), _SIDE)
            views[name], spans[name] = strip(frames), len(frames)
            sizes.append(facts.size)
        else:
            views[name] = Image.fromarray(fit_image(data, None, View(), False).pixels.transpose(1, 2, 0))
            sizes.append(views[name].size)
            views[name].thumbnail((_SIDE, _SIDE))
    notes = [f"{role}, in {one.split}, {sizes[0][0]}×{sizes[0][1]}"]
    return Card(views, None, notes, one.origin, dropped=False, padding=False, spans=spans)
