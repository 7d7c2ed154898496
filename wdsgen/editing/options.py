"""The options of the calls that change a set. Each list is a function's keywords and a command's flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wdsgen.conversion.settings import Settings
from wdsgen.editing.captioning.options import CaptionOptions
from wdsgen.runtime.arguments import check_choice, check_int, parse_frames
from wdsgen.runtime.options import declared, option


@dataclass
class Choice:
    """Which samples a change is about."""

    where: Any = option(None, """Selects samples, as in 'aesthetic < 4 and "cat" in caption'.""")
    split: str | None = option(None, "Only this split. Default: all.")


@dataclass
class AddOptions:
    on: str = option("key", "The table's column that names the sample: key or origin.")
    fields: Sequence[str] | None = option(
        None, "The table's columns to add, or the batch keys that the function needs. Default: all."
    )
    size: Any = option(
        None,
        "Crop the function's pictures to this side, or WIDTHxHEIGHT. Default: one size a batch, as stored.",
    )
    frames: Any = option(
        None,
        "Give the function videos as clips of these lengths, such as 17 or 17,33, and not as their bytes.",
    )
    fps: float | None = option(None, "The clips' frame rate. Default: that of each video.")
    audio: int | None = option(
        None, "Give the function the clips' sound too, at this sample rate. Needs fps."
    )
    spatial: Sequence[str] | None = option(
        None,
        "A field of your own that lies over the picture, and gets its crop. NAME=no says that it does not.",
    )
    batch_size: int = option(32, "The most samples that the function gets at once.")
    workers: int | None = option(
        None, "Run the function in so many processes, with a GPU each if there are any. Default: in this one."
    )

    def __post_init__(self) -> None:
        self.on = check_choice("on", self.on, ("key", "origin"))
        self.batch_size = check_int("batch_size", self.batch_size)
        if self.fields is not None:
            self.fields = [self.fields] if isinstance(self.fields, str) else list(self.fields)
        if self.frames is not None:
            self.frames = parse_frames(self.frames)


@dataclass
class RemoveOptions:
    erase: bool = option(
        False, "Delete the samples' bytes and index entries from every version too. It cannot be undone."
    )


@dataclass
class CompactOptions:
    prune: bool = option(False, "Delete the files of all earlier versions. Jobs that read one will fail.")
    shard_size: Any = option(
        None,
        "About how large a shard is. If given, all shards are rewritten and shuffled. Default: as converted.",
    )


_REWRITING = declared(Settings, "shuffle", "seed", "workers", "ray")

ADD = [
    *declared(Choice),
    *declared(AddOptions),
    *declared(Settings, "ray", "ray_gpus", "encoding", "dry_run"),
]
REMOVE = [*declared(Choice), *declared(RemoveOptions), *declared(Settings, "dry_run")]
MERGE = [*declared(Settings, "shard_size", "overwrite"), *_REWRITING]
COMPACT = [*declared(Choice), *declared(CompactOptions), *_REWRITING]
EDIT = declared(Settings, "dry_run")
CAPTION = [*declared(CaptionOptions), *declared(Choice), *EDIT]
