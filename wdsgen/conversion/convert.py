"""`convert`: from any known layout to a set."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, Literal

from wdsgen.conversion.driver import run_conversion
from wdsgen.conversion.settings import Settings
from wdsgen.inputs.listing import Listing
from wdsgen.jobs.report import Progress, Report
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import flag, take
from wdsgen.sources.base import Source
from wdsgen.sources.kinds import source_for
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location, Options, Url


def convert(
    src: Url | Sequence[Url],
    dest: Url,
    *,
    kind: str | None = None,
    update: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    split: str | Mapping[str, float] | None = None,
    shard_size: int | str = Settings.shard_size,
    shuffle: bool = True,
    seed: int = 0,
    dtype: Any = None,
    null: Any = None,
    on_error: Literal["stop", "skip"] = "stop",
    workers: int | None = None,
    ray: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Convert a source to a set. After an interruption, the same call goes on from the finished shards.

    Args:
        src: A file, a folder or a pattern, or several. Like `dest`, each may be an fsspec URL.
        kind: The source's layout, such as "folder". By default it is recognised.
        update: Bring the set at `dest` in line with the source, doing only what has changed.
        overwrite: Replace the set at `dest`, which stays as it is until the new one commits.
        dry_run: Report what would be done, and write nothing.
        split: Shares such as {"train": 0.9, "val": 0.1}, dealt by a hash of each sample's group or origin.
        shuffle, seed: For the train split.
        dtype: Store floating tensors in this dtype rather than their own.
        null: The encoded empty prompt, or a .pt or .npy file with it.
        on_error: At an unusable sample: "stop", or "skip" it and list it.
        workers: How many processes. By default, one for each core. The bytes do not depend on it.
        ray: The address of a Ray cluster to run on.
        progress: Is called now and then with the work done and the work in all.
        options: The other flags of `wdsgen convert`, such as max_side=1024, and those of the source.
    """
    options.update(update=update, overwrite=overwrite, dry_run=dry_run, split=split, shard_size=shard_size)
    options.update(
        shuffle=shuffle, seed=seed, dtype=dtype, null=null, on_error=on_error, workers=workers, ray=ray
    )
    return run_conversion(*open_source(src, dest, kind, storage_options, options), progress)


def open_source(
    src: Url | Sequence[Url], dest: Url, kind: str | None, storage_options: Options, options: dict[str, Any]
) -> tuple[Source, Listing, Location, Settings]:
    """What `run_conversion` takes."""
    options = dict(options)
    settings = take(Settings, options)
    destination = Confined(dest, storage_options)
    null = [Location(settings.null, storage_options)] if isinstance(settings.null, str | os.PathLike) else []
    listing = Listing(src, storage_options, exclude=[destination, *null])
    source = source_for(listing, kind)
    own = take(source.Options, options)
    if options:
        known = ", ".join(flag(item.name) for item in fields(own))
        raise WdsgenError(
            f"The source is {source.kind}, which has no option {' or '.join(map(flag, options))}. "
            + (f"Besides the common options it has {known}." if known else "It has only the common options.")
        )
    return source(listing, own, settings.reading), listing, destination, settings
