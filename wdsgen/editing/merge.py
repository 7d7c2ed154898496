"""`merge`: several sets into a new one."""

import os
from collections.abc import Sequence
from typing import Any

from wdsgen.conversion.driver import run_conversion
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import MERGE
from wdsgen.editing.rewriting import set_source, unlimited
from wdsgen.jobs.report import Progress, Report
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import takes
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url
from wdsgen.storage.urls import redact


@takes(MERGE)
def merge(
    sets: Sequence[Url],
    dest: Url,
    *,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write the newest versions of several `sets` as one, split by split. It resumes as `convert` does.

    Keys, origins, scores, added fields, groups, class names, the null and the latents' scaling are kept.
    Sets that different models encoded are refused.
    """
    if isinstance(sets, str | os.PathLike) or not sets:
        raise WdsgenError(
            f"merge takes a list of sets and then the new set's folder, not {redact(repr(sets))}."
        )
    destination = Confined(dest, storage_options)
    opened = [OpenedSet(url, storage_options) for url in sets]
    for one in opened:
        if one.root.name_within(destination) is not None:
            raise WdsgenError(
                f"{one.root} is one of the sets to merge, and lies within DEST. Give a new folder."
            )
    settings = unlimited(**options)
    source, listing = set_source([list(one.tables().values()) for one in opened], settings)
    source.union.refuses_repeats = True
    return run_conversion(source, listing, destination, settings, progress, "merge")
