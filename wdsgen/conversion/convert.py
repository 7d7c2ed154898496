"""`convert`: from any known layout to a set."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from wdsgen.codecs.video.container import require_av
from wdsgen.conversion.driver import Then, run_conversion
from wdsgen.conversion.remembered import Remembered
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.writing import Conversion
from wdsgen.inputs.listing import Listing
from wdsgen.jobs.report import Progress, Report
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import declared, flag, take, takes
from wdsgen.sources.base import Source
from wdsgen.sources.cutter import Cutter
from wdsgen.sources.kinds import KINDS, source_for
from wdsgen.sources.sets.chosen_tars import owners_of
from wdsgen.sources.webdataset.source import Webdataset
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location, Options, Url

_MAY_NAME_FILES = ("images", "references")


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
    remembered = Remembered(Confined(dest, storage_options), bool(options.get("update")))
    if remembered.manifest.provenance.get("command") == "encode":
        raise WdsgenError(
            f"{remembered.root} was made by encode, and convert would drop its models' output. "
            "Run `wdsgen update` on it, or pass --overwrite in place of --update."
        )
    return convert_source(src, remembered, kind, storage_options, progress, options)


class Opened(NamedTuple):
    source: Source
    listing: Listing
    settings: Settings


def convert_source(
    src: Url | Sequence[Url],
    remembered: Remembered,
    kind: str | None,
    storage_options: Options,
    progress: Progress | None,
    options: dict[str, Any],
    then: Then | None = None,
) -> Report:
    return run_and_note(
        src, remembered, open_source(src, remembered, kind, storage_options, options), progress, then
    )


def run_and_note(
    src: Url | Sequence[Url],
    remembered: Remembered,
    opened: Opened,
    progress: Progress | None,
    then: Then | None,
) -> Report:
    """Run a conversion, and keep on this machine where its source lies."""

    def note(conversion: Conversion) -> None:
        # Only an option, or a table or config that is SRC itself, leads a source out of its folder.
        options = conversion.full_options
        is_plain = (
            source.kind == "folder" and listing.is_folder and not any(map(options.get, _MAY_NAME_FILES))
        )
        remembered.note(src, options, listing if is_plain else None)

    source, listing, settings = opened
    return run_conversion(source, listing, remembered.root, settings, progress, then=then, on_done=note)


def open_source(
    src: Url | Sequence[Url],
    remembered: Remembered,
    kind: str | None,
    storage_options: Options,
    options: dict[str, Any],
) -> Opened:
    """In an update, the options that are not given are those that the set was made with."""
    options, earlier_kind = dict(options), KINDS.get(remembered.options.get("from", ""))
    remembered.fill(Settings, options)
    settings = take(Settings, options)
    null = [Location(settings.null, storage_options)] if isinstance(settings.null, str | os.PathLike) else []
    listing = Listing(src, storage_options, exclude=[remembered.root, *null])
    if kind is None and earlier_kind is Webdataset and (owners := owners_of(listing)):
        # Reading through the index would give every sample another key, which is needless until it differs.
        is_current = all(one is None or one.split.is_whole[one.number] for one in owners.values())
        kind = Webdataset.kind if is_current else None
    elif kind is None and earlier_kind and listing.is_folder and not listing.sets:
        is_known = earlier_kind.recognises(listing) or not any(
            one.recognises(listing) for one in KINDS.values()
        )
        kind = earlier_kind.kind if is_known else None
    source = source_for(listing, kind)
    if source is earlier_kind:
        remembered.fill(source.Options, options)
    own = take(source.Options, options)
    if options:
        known = ", ".join(flag(item.name) for item in fields(own))
        raise WdsgenError(
            f"The source is {source.kind}, which has no option {' or '.join(map(flag, options))}. "
            + (f"Besides the common options it has {known}." if known else "It has only the common options.")
        )
    made = source(listing, own, settings.reading)
    if settings.clips:
        require_av()
        made.cutter = Cutter(settings.clips, settings.reading.limits)
        if settings.dry_run:
            made.note(
                "Each video counts as one sample here, since only decoding it tells how many clips it has."
            )
    return Opened(made, listing, settings)
