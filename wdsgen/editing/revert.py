"""`revert`: going back to an earlier version, as a new one."""

from dataclasses import replace
from typing import Any

from wdsgen.conversion.settings import Settings
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import EDIT
from wdsgen.format.change import Change
from wdsgen.format.publish import REVERT
from wdsgen.format.versions import read_manifest
from wdsgen.jobs.report import Report, with_pending
from wdsgen.runtime.options import takes
from wdsgen.storage.location import Options, Url


@takes(EDIT)
def revert(url: Url, version: int, *, storage_options: Options = None, **options: Any) -> Report:
    """Make a version that equals an earlier one. It writes no sample, and the versions in between stay.

    Args:
        version: The one to go back to. `history` lists them.
    """
    return revert_opened(OpenedSet(url, storage_options), version, Settings(**options).dry_run)


def revert_opened(opened: OpenedSet, version: int, dry_run: bool = False) -> Report:
    """`revert`, which conflicts with any change since `opened`."""
    newest, earlier = opened.manifest, read_manifest(opened.root, version)
    if dry_run:
        return replace(opened.report(REVERT, earlier, {}), version=None)
    if earlier.version != newest.version:
        newest = opened.commit(
            Change(REVERT, {}, restores=earlier, is_exclusive=True, summary={"to": version})
        )
    return with_pending(opened.report(REVERT, newest, {}), opened.root, newest)
