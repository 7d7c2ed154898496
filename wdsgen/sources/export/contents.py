"""The list of an export's samples, and what the trainers' own files say about each.

The list is JSON Lines. Its first line has the `layout`, the `classes`, the `image_format`, the optional
`fields` and the `further` members that samples have, and an image folder's `columns`. The others are *items*:

    file, split, key      the sample's picture or video, from the export's folder; and its place in its set
    caption, cls, meta    exactly as the set has them, with any added scores in `meta`
    mask, further         the file of its loss mask; and by member name, those of its further images
    repeats, is_reg, group, preferred
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from wdsgen.codecs.caption_lists import CAPTIONS, listed_captions
from wdsgen.codecs.image.further import first_of
from wdsgen.codecs.metadata import scores_of
from wdsgen.inputs.media import is_video_name

CONTENTS = "wdsgen-export.jsonl"
METADATA = "metadata.jsonl"
CAPTION_FILE, CAPTIONS_FILE = ".txt", ".captions"

Item = dict[str, Any]

_ABSENT = {"float": None, "str": "", "json": "null"}


def one_line(caption: str) -> str:
    """A caption file's text. Trainers read only its first line, or take each line for a caption."""
    return " ".join(filter(None, map(str.strip, caption.splitlines()))) + "\n"


def captions_of(item: Item) -> list[str]:
    return listed_captions(item.get("meta")) or [item.get("caption", "")]


def wildcard_lines(item: Item) -> str:
    """A line for each caption. Where kohya picks a line, it takes only doubled braces as typed."""
    return "".join(map(one_line, captions_of(item))).replace("{", "{{").replace("}", "}}")


def loose_values(item: Item) -> dict[str, Any]:
    """An item's scores, and the other values at the top of its metadata."""
    meta = item.get("meta")
    if not isinstance(meta, dict):
        return {}
    values = {name: one for name, one in meta.items() if name not in (CAPTIONS, "scores") and _is_value(one)}
    return values | scores_of(meta)


def _is_value(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None


def table_row(item: Item, header: Mapping[str, Any]) -> dict[str, Any]:
    """An item's line in an image folder's metadata.

    `datasets` refuses splits whose first rows differ in their types, so only a number is ever null.
    """
    row: dict[str, Any] = {"file_name": item["file"].partition("/")[2]}
    fields, classes = header["fields"], header["classes"]
    if "caption" in fields:
        row["text"] = item.get("caption", "")
    if CAPTIONS in fields:
        row[CAPTIONS] = captions_of(item)
    if "cls" in fields:
        row["label"] = label = item.get("cls", -1)
        if classes:
            row["label_name"] = classes[label] if 0 <= label < len(classes) else ""
    for name, default in (("repeats", 1), ("is_reg", False), ("group", -1), ("preferred", -1)):
        if name in fields:
            row[name] = item.get(name, default)
    files = ({"loss_mask@": item["mask"]} if "mask" in item else {}) | item.get("further", {})
    references: dict[str, list[str]] = {}
    for member, path in files.items():
        name, _, kind = member.partition("@")
        # `datasets` decodes every file_name column as it does the first.
        column = "file_name" if is_video_name(path) == is_video_name(item["file"]) else "path"
        if kind.startswith("reference"):
            first = first_of(name)
            name = first if first and f"{first}_{column}s" in references else name
            references.setdefault(f"{name}_{column}s", []).append(path.partition("/")[2])
        else:
            row[f"{name}_{column}"] = path.partition("/")[2]
    values = loose_values(item)
    for column, (name, kind) in header["columns"].items():
        if name not in values:
            row[column] = _ABSENT[kind]
        elif kind == "json":
            row[column] = json.dumps(values[name])
        else:
            row[column] = float(values[name]) if kind == "float" else values[name]
    return row | references
