"""`convert`: from any known layout to a set."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from wdsgen.conversion.driver import run_conversion
from wdsgen.conversion.settings import Settings
from wdsgen.inputs.listing import Listing
from wdsgen.jobs.report import Progress, Report
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import declared, flag, take, takes
from wdsgen.sources.base import Source
from wdsgen.sources.kinds import source_for
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location, Options, Url


@takes(declared(Settings), and_others=True)
def convert(
    src: Url | Sequence[Url],
    dest: Url,
    *,
    kind: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Convert a source to a set. After an interruption, the same call goes on from the finished shards.

    Args:
        src: A file, a folder or a pattern, or several. Like `dest`, each may be an fsspec URL.
        kind: The source's layout, such as "folder". By default it is recognised.
        options: Those of the source, such as caption_columns=["text"]. `wdsgen convert --help` lists them.
    """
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
