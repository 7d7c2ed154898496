"""`update`: bringing a set in line with its source, and computing what is pending."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from wdsgen.conversion.convert import convert_source
from wdsgen.conversion.identity import name_in
from wdsgen.conversion.remembered import Remembered, in_format_2, is_pattern
from wdsgen.conversion.settings import Settings
from wdsgen.editing.opened import OpenedSet
from wdsgen.encoding.encode import computing_pending, encode_source
from wdsgen.encoding.options import UPDATE, UPDATE_CAPTIONS, UPDATE_MODELS
from wdsgen.encoding.pending import Given, PendingWork, all_producers, is_named
from wdsgen.format.producers import FUNCTION, ROLE_KEYS
from wdsgen.jobs.report import Progress, Report
from wdsgen.read.pending import Pending
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.options import takes
from wdsgen.storage.location import Options, Url

_WHOLE_FOLDERS = ("folder", "kohya", "noise-scores")


@takes(UPDATE, and_others=True)
def update(
    url: Url,
    *,
    source: Url | Sequence[Url] | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Read what has changed in a set's source, and compute the values that are pending, as one version.

    It keeps the options and the models that the set was made with. What a set cannot keep is given again:

    >>> update("set", text_encoder=embed, aesthetic=score, endpoint="http://127.0.0.1:8080/v1")

    Args:
        source: Where the source lies, if it has moved or the set was made on another machine.
        options: Each function that `add` was given, under its own name or that of one of its values.
    """

    def taken(declared: Sequence[Any]) -> dict[str, Any]:
        return {one.name: options.pop(one.name) for one in declared if one.name in options}

    models, captioning, common = taken(UPDATE_MODELS), taken(UPDATE_CAPTIONS), taken(UPDATE)
    opened, settings = OpenedSet(url, storage_options), Settings(**common)
    _require_known(options, opened)
    if absent := sorted(models.keys() & ROLE_KEYS.keys() - opened.manifest.models.keys()):
        raise WdsgenError(f"{opened.root} has no {absent[0].replace('_', ' ')}. `wdsgen encode` adds one.")
    given, remembered = Given(models, options, captioning), Remembered(opened.root, is_update=True)
    work = PendingWork(opened, given, settings, progress)
    if source is None and (source := _source_of(opened, remembered)):
        is_plain = not settings.restore_removed and remembered.is_unchanged(storage_options)
        if is_plain and not settings.dry_run and not work.needs_source():
            work.run()
            unchanged = sum(split.samples for split in opened.manifest.splits.values())
            changes = {"added": 0, "replaced": 0, "removed": 0, "unchanged": unchanged}
            return opened.finish("update", changes | ({"computed": work.computed} if work.computed else {}))
    if source is None and settings.dry_run:
        return replace(opened.dry_report("update", {}), pending=Pending(opened.tables().values()).counts)
    if source is None:
        work.run()
        return opened.finish("update", {"computed": work.computed})
    then, common = computing_pending(given, settings, progress), common | {"update": True}
    if opened.manifest.provenance.get("command") != "encode":
        return convert_source(source, remembered, None, storage_options, progress, common, then)
    in_place = {one.name for one in opened.manifest.producers.values()}
    models = {name: one for name, one in models.items() if name not in in_place}
    return encode_source(source, remembered, None, storage_options, progress, common | models, then)


def _require_known(functions: dict[str, Any], opened: OpenedSet) -> None:
    producers = all_producers(opened)
    for name, function in functions.items():
        if not callable(function) or not any(is_named(name, *item) for item in producers.items()):
            known = ", ".join(key for key, one in producers.items() if one.kind == FUNCTION) or "none"
            raise WdsgenError(
                f"update cannot use {name}. Beside its options it takes a function that made a value of "
                f"{opened.root}, under that value's name: {known}. "
                "To change another option, give it to `convert --update` or `encode --update`."
            )


def _source_of(opened: OpenedSet, remembered: Remembered) -> list[str] | None:
    """Where the set's source is, if it has one and this machine knows."""
    provenance = opened.manifest.provenance
    if provenance.get("command") not in ("convert", "encode") or "fingerprint" not in provenance:
        return None
    places = remembered.source or _folder_in_format_2(opened)
    if places and all("://" in one or os.path.exists(one) or is_pattern(one) for one in places):
        return places
    fault = f"{', '.join(places)} is gone" if places else "this machine does not know where it is"
    warn(f"The source of {opened.root} was not read: {fault}. To follow it, give it once with --source.")
    return None


def _folder_in_format_2(opened: OpenedSet) -> list[str] | None:
    """That format names the folder that SRC lay in. It serves if all its subfolders gave samples."""
    earlier = in_format_2(opened.root, opened.manifest)
    folder = earlier.provenance.get("source", "") if earlier else ""
    if (
        not earlier
        or earlier.provenance["options"]["from"] not in _WHOLE_FOLDERS
        or not os.path.isdir(folder)
    ):
        return None
    origins = (origin for table in opened.tables().values() for origin in table.catalog.column("origin"))
    used = {(name_in(origin) or "").partition("/")[0] for origin in origins} | {"embeds"}
    folders = {
        entry.name for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith(".")
    }
    return [folder] if folders <= used else None
