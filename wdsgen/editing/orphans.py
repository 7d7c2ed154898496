"""Deleting what killed writers have left behind, and no version names."""

import time
from collections import defaultdict

from wdsgen.format.films import film_paths
from wdsgen.format.paths import DATA, HOME, VIDEOS, WORK
from wdsgen.format.publish import files_of, remove_files
from wdsgen.format.versions import find_manifest, read_version
from wdsgen.storage.location import Location

ABANDONED_SECONDS = 7 * 24 * 3600
"""A writer at work has uncommitted files too. One that has written nothing for so long counts as dead."""


def remove_orphans(root: Location) -> int:
    """Returns how many files it deleted."""
    # Listed first, so that whatever has been committed by then is in the versions read below.
    found = [f"{HOME}/{entry.name}" for entry in (root / HOME).files()]
    newest, named = find_manifest(root), set()
    for number in range(newest.oldest, newest.version + 1):
        manifest = newest if number == newest.version else read_version(root, number)
        for split in manifest.splits.values():
            # This raises for a damaged list, whose files would seem to be orphans.
            named |= film_paths(root, split.fragments(root))
        named |= files_of(root, manifest)

    by_writer = defaultdict(list)
    for path in found:
        if path.startswith((f"{DATA}/", f"{WORK}/", f"{VIDEOS}/")) and path not in named:
            by_writer[path.rpartition("/")[0]].append(path)
        elif path.endswith(".partial"):
            by_writer[path].append(path)
    limit = time.time() - ABANDONED_SECONDS
    orphans = [
        path
        for paths in by_writer.values()
        if all(((root / path).modified() or limit) < limit for path in paths)
        for path in paths
    ]
    remove_files(root, orphans)
    return len(orphans)
