"""All that a set of format 1, which wdsgen 0.1 wrote, needs in order to be read and changed.

Such a set is version 1, and each of its splits is one fragment. What its index lacks is told by that
fragment's `Layout`.
"""

from typing import Any

from wdsgen.codecs.fields import stored_fields
from wdsgen.format.fragments import ColumnGroup, Fragment, FragmentList, Layout, Shard
from wdsgen.format.paths import HEAD, SHARD_NAME, version_name
from wdsgen.format.sidefiles import SideFile
from wdsgen.storage.location import Location


def manifest_values(body: dict[str, Any]) -> dict[str, Any]:
    """What today's manifest has and this one lacks, but for the splits."""
    splits, provenance = body["splits"], body["provenance"]
    class_counts = [split["class_count"] for split in splits.values() if split["class_count"] is not None]
    return {
        "version": 1,
        "change": {"command": provenance.get("command", "")},
        "written": dict.fromkeys(splits, 1),
        "next_shard": {name: _next_shard(split) for name, split in splits.items()},
        "class_count": max(class_counts, default=None),
        "models": {role: _model(about) for role, about in provenance.get("models", {}).items()},
    }


def fragment_list(split: dict[str, Any]) -> FragmentList:
    """The fragment list of a split's entry in the manifest. It has no file until the set's first commit."""
    layout = Layout(
        fields=tuple(stored_fields(split["fields"])),
        columns=None,
        key_size=split["key_size"],
        stacked=split["stacked"],
        index_format=1,
        lists_metadata=False,
    )
    shards = tuple(Shard(**shard) for shard in split["shards"])
    group = ColumnGroup(layout, SideFile(**split["catalog"]), SideFile(**split["locations"]), shards)
    return FragmentList.of([Fragment(split["samples"], (group,))], None)


def manifest_name(format_version: int, version: int) -> str:
    """Where a version's manifest lies, in a set whose newest has this format. Format 1 has only the head."""
    return HEAD if format_version == 1 else version_name(version)


def buckets_by_grid_alone(format_version: int) -> bool:
    """Whether a set's buckets follow the latent grid and no other shape. Saved states rely on it."""
    return format_version == 1


def sorts_blocks(format_version: int) -> bool:
    """Whether a single set has the sorted order of blocks at any size, as all its saved states then do."""
    return format_version == 1


def keep_manifest(root: Location, format_version: int) -> None:
    """Before a commit replaces the head of a set of this format: keep its only manifest as version 1."""
    if format_version != 1:
        return
    data = (root / HEAD).read()
    if not (root / version_name(1)).entry():  # checked after reading: the head changes only once this exists
        (root / version_name(1)).write_if_absent(data)


def _next_shard(split: dict[str, Any]) -> int:
    matches = (SHARD_NAME.fullmatch(shard["name"]) for shard in split["shards"])
    return max((int(match[2]) + 1 for match in matches if match), default=0)


def _model(about: dict[str, Any]) -> dict[str, Any]:
    """In format 1, `text_length` was where captions were cut, and no length to pad to."""
    return {"max_tokens" if name == "text_length" else name: value for name, value in about.items()}
