"""`export`: a set as the files that other trainers read."""

import os
import pkgutil
from contextlib import closing
from dataclasses import replace

from wdsgen.editing.opened import OpenedSet
from wdsgen.exporting.destination import Destination
from wdsgen.exporting.layout import Layout
from wdsgen.jobs.report import Progress, Report
from wdsgen.read.columns import Where
from wdsgen.runtime.arguments import check_choice, counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url

_LAYOUTS = {
    "folder": "wdsgen.exporting.folder:Folder",
    "imagefolder": "wdsgen.exporting.imagefolder:ImageFolder",
    "musubi": "wdsgen.exporting.musubi.layout:Musubi",
}


def export(
    url: Url,
    dest: Url,
    *,
    to: str = "folder",
    where: Where | str | None = None,
    split: str | None = None,
    version: int | None = None,
    overwrite: bool = False,
    storage_options: Options = None,
    progress: Progress | None = None,
) -> Report:
    """Write a set's samples as the files that another trainer reads.

    A second export to the same folder writes only the difference, and deletes only files that it wrote.

    Args:
        dest: A local folder.
        to: "folder" for kohya, ai-toolkit and OneTrainer, "imagefolder" for `datasets` and diffusers'
            examples, or "musubi" for musubi-tuner's cache.
        where: Selects samples, as in 'aesthetic > 5'.
        split: Only this split.
        version: By default, the newest.
        overwrite: Replace files that are in the way, and exported files that have been edited since.

    Returns:
        A report whose `changes` count files.
    """
    kind = pkgutil.resolve_name(_LAYOUTS[check_choice("to", to, list(_LAYOUTS))])
    opened, root = OpenedSet(url, storage_options, version), Confined(dest)
    _check_place(root, opened.root)
    tables = {name: table for name, table in opened.tables(split, where).items() if len(table)}
    if not tables:
        raise WdsgenError(f"No sample of {opened.root} is selected, so nothing was exported. Widen --where.")
    layout: Layout = kind(tables, os.path.abspath(root.url))
    total = sum(map(len, layout.tables.values()))
    with closing(Destination(root, overwrite)) as destination:
        layout.memory = destination.memory
        for files in layout.files(destination.stem):
            destination.write(files)
            del files  # their bytes, before the next are read
            if progress:
                progress(layout.done, total)
        destination.delete_others()
    if count := destination.changes["in the way"]:
        raise WdsgenError(
            f"{root} has {counted(count, 'file')} in the way, such as {destination.in_the_way[0]!r}: edited "
            "since the last export, or not from an export. The rest is written. Move them, or pass "
            "--overwrite to replace them."
        )
    opened.counts = layout.counts
    return replace(
        opened.report("export", opened.manifest, dict(destination.changes)),
        dest=str(root),
        samples={name: len(table) for name, table in layout.tables.items()},
        shards=0,
        size=destination.size,
        notes=layout.notes,
    )


def _check_place(root: Confined, of_set: Confined) -> None:
    if not root.is_local:
        raise WdsgenError(f"{root} is not on this machine, and trainers read local files. Give a folder.")
    own = os.path.realpath(of_set.url)
    if of_set.is_local and os.path.commonpath([own, os.path.realpath(root.url)]) == own:
        raise WdsgenError(f"{root} is in the set's own folder. Export to a folder outside it.")
