"""What a call that writes a set tells its caller, while it runs and at its end."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.format.films import films_size
from wdsgen.format.manifest import Manifest, producers_of
from wdsgen.format.versions import read_manifest
from wdsgen.read.footage import footage_of
from wdsgen.read.pending import Pending
from wdsgen.read.table import Table
from wdsgen.runtime.errors import warn
from wdsgen.storage.location import Location

Progress = Callable[[int, int], None]
"""Is given the work done and the work in all, in about the bytes that it takes."""


def stretch_of(progress: Progress | None, start: int, length: int, total: int) -> Progress | None:
    """For one of several passes, whose work is the stretch of `total` that begins at `start`."""
    if progress is None:
        return None
    return lambda done, own_total: progress(start + done * length // max(own_total, 1), total)


@dataclass
class Report:
    """The result of a call that writes or changes a set."""

    kind: str
    """The source's layout, or else the command, such as "add"."""
    dest: str
    """The set's folder or URL."""
    samples: dict[str, int]
    """How many samples each split has."""
    shards: int
    """How many tars the set has."""
    size: int
    """The total size of the shards, and of the video files that samples are spans of, in bytes."""
    skipped: int = 0
    """Unusable samples that were left out. `.wdsgen/skipped.jsonl` lists them."""
    counts: dict[str, int] = field(default_factory=dict)
    """All else that is worth knowing, such as {"hidden files ignored": 2, "images encoded": 5}."""
    reused: int = 0
    """The shards that an earlier run had finished."""
    seconds: float = 0.0
    """How long the call took."""
    version: int | None = None
    """The set's version now. None in a dry run, where `samples` and `size` can be estimates."""
    changes: dict[str, int] = field(default_factory=dict)
    """In a set that was there: how many samples were "added", "replaced", "removed" and so on."""
    notes: list[str] = field(default_factory=list)
    """How the source was read, and what was left unread."""
    pending: dict[str, int] = field(default_factory=dict)
    """By batch key or score, how many samples now have it missing or out of date. `update` computes those."""


def report_of(
    kind: str, root: Location, manifest: Manifest, splits: Collection[str] = (), **rest: Any
) -> Report:
    """With the totals of these splits of a version, or of all."""
    chosen = {name: split for name, split in manifest.splits.items() if name in splits or not splits}
    return Report(
        kind=kind,
        dest=str(root),
        samples={name: split.samples for name, split in chosen.items()},
        shards=sum(split.shards for split in chosen.values()),
        size=sum(split.size for split in chosen.values()) + films_size(root, chosen.values()),
        version=manifest.version,
        **rest,
    )


def with_pending(report: Report, root: Location, manifest: Manifest) -> Report:
    """The report with what is pending in this version. That is also a warning, which gives the command."""
    tables = [Table(root, manifest, name) for name in manifest.splits if producers_of(manifest, name)]
    pending = Pending(tables)
    if pending.note:
        warn(pending.note)
    return replace(report, pending=pending.counts)


def with_footage(report: Report, root: Location) -> Report:
    """The report with the share of the videos that is used. If whole videos are mostly unused, it warns."""
    manifest = read_manifest(root, report.version)
    has_videos = "vae" in manifest.models or any(
        one.key in VIDEO_KEYS for split in manifest.splits.values() for one in split.fields
    )
    footage = footage_of([Table(root, manifest, name) for name in manifest.splits]) if has_videos else None
    if not footage:
        return report
    note = str(footage)
    if footage.used < footage.total / 2 and "vae" in manifest.models:
        note += (
            " Each sample gives one clip, from its start. To use more, write a set with --clips SECONDS, "
            "which cuts the videos into several samples."
        )
        if not footage.is_cut:
            warn(note)
    return replace(report, notes=[*report.notes, note])
