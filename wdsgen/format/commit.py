"""The one way in which a set changes: create the next version's manifest, if nobody else has."""

import random
import time
from collections.abc import Mapping, Sequence
from itertools import count

from wdsgen.format import format_1
from wdsgen.format.change import Change, apply_change, conflict
from wdsgen.format.films import films_in, paths_of, size_of
from wdsgen.format.manifest import Manifest, encode_manifest
from wdsgen.format.paths import DATA, WORK, version_name
from wdsgen.format.publish import files_of, publish, remove_files
from wdsgen.format.unique import UniqueCheck
from wdsgen.format.versions import newest_since, read_head, read_version
from wdsgen.runtime.errors import ConflictError, DamagedError, StorageError, WdsgenError
from wdsgen.storage.location import Location

_MOST_TRIES = 1000
_jitter = random.SystemRandom()


def commit(root: Location, base: Manifest, change: Change) -> Manifest:
    """Make a version of `change`, which began at `base`, and publish it.

    Where another commit gets there first, the change is applied to that version instead, or else refused with
    a `ConflictError`. Every file that it names must have been written already. After a `StorageError` the
    version may exist, and after any other `WdsgenError` it does not.
    """
    format_1.keep_manifest(root, base.format_version)
    with root.batch():
        manifest = _create_version(root, base, change)
    try:
        _remove_unnamed(root, change.folders, manifest)
        publish(root, _head(root, base))
    except WdsgenError as error:
        raise StorageError(
            f"Version {manifest.version} of {root} is committed and whole, so do not add its samples again. "
            f"The next commit will put its files in place, which failed: {error}"
        ) from None
    return manifest


def _create_version(root: Location, base: Manifest, change: Change) -> Manifest:
    newest, unique = base, UniqueCheck(root, change)
    tried: Manifest | None = None
    for tries in range(1, _MOST_TRIES + 1):
        head, newest = _head(root, base), newest_since(root, newest)
        # A request that was sent again can be refused for its own first try, before that is seen to arrive.
        if tried and newest.version >= tried.version and _is_stored(root, tried):
            return tried
        try:
            if newest.erasures > head.erasures:  # it may delete files that this change has read or written
                head = publish(root, head)
                if not change.only_adds:
                    raise conflict(root, newest, "erased samples")
                continue
            manifest = apply_change(root, base, head, newest, change)
            unique.check(manifest)
            _require_files(root, change)
        except StorageError:
            if newest_since(root, newest) is newest:
                raise
            continue  # the version that we were reading has just been pruned, or a rival has cleaned up
        except ConflictError:
            clean_up_after_rivals(root, base, change)
            if newest.erasures > base.erasures:
                _discard(root, base, change)
            raise
        if (root / version_name(manifest.version)).write_if_absent(encode_manifest(manifest)):
            return manifest
        tried = manifest
        time.sleep(_jitter.uniform(0, min(0.002 * 2 ** min(tries, 10), 1)))
    raise ConflictError(f"{root} changes too often for this commit to get its turn. Run it again.")


def _is_stored(root: Location, manifest: Manifest) -> bool:
    return (root / version_name(manifest.version)).read() == encode_manifest(manifest)


def _head(root: Location, base: Manifest) -> Manifest:
    try:
        return read_head(root)
    except DamagedError:  # and about to be replaced
        return base


def clean_up_after_rivals(root: Location, base: Manifest, change: Change) -> None:
    """Delete what a writer that lost a split to another has put in the folder that they shared."""
    newest = newest_since(root, base)
    for name, one in change.splits.items():
        if one.is_whole and newest.written.get(name) != base.written.get(name):
            versions = (read_version(root, number) for number in count(base.version + 1))
            winner = next(later for later in versions if later.written.get(name) != base.written.get(name))
            _remove_unnamed(root, [one.folder], winner)


def _discard(root: Location, base: Manifest, change: Change) -> None:
    """Delete the files of a change that an erasure has ruled out, since they may hold the erased samples."""
    newest = newest_since(root, base)
    found = {f"{folder}/{entry.name}" for folder in change.folders for entry in (root / folder).files()}
    for number in range(max(base.version, newest.oldest), newest.version + 1):
        found -= files_of(root, read_version(root, number))
    remove_files(root, found)
    for folder in change.folders:
        (root / WORK / folder.rpartition("/")[2]).remove_tree()


def clean_up_after_kill(root: Location, manifest: Manifest) -> None:
    """Delete the leftovers beside the splits that this version wrote from nothing, as its commit does."""
    for name, split in manifest.splits.items():
        folder = split.lists[0].file.path.rpartition("/")[0] if split.lists[0].file else ""
        if manifest.written[name] == manifest.version and folder.startswith(f"{DATA}/{name}."):
            _remove_unnamed(root, [folder], manifest)


def _require_files(root: Location, change: Change) -> None:
    """A version must never name a file that was deleted while its writer was at work."""
    wanted = {
        path: size
        for step in change.steps
        for one in step.splits.values()
        for fragment in one.new
        for path, size in [
            *((file.path, file.size) for file in fragment.side_files()),
            *((shard.name, shard.size) for shard in fragment.shards if shard.is_hidden),
        ]
    }
    new = [fragment for step in change.steps for one in step.splits.values() for fragment in one.new]
    _require_sizes(root, wanted)
    _require_sizes(root, {paths_of(name)[0]: size_of(name) for name in films_in(root, new)})


def _require_sizes(root: Location, wanted: Mapping[str, int]) -> None:
    folders = {path.rpartition("/")[0] for path in wanted}
    found = {f"{folder}/{entry.name}": entry.size for folder in folders for entry in (root / folder).files()}
    if lost := sorted(path for path, size in wanted.items() if found.get(path) != size):
        raise StorageError(f"{root / lost[0]} was deleted or cut before its commit. Run the change again.")


def _remove_unnamed(root: Location, folders: Sequence[str], manifest: Manifest) -> None:
    """Delete the leftovers of earlier tries, and of other writers that can no longer commit."""
    lists = [
        one
        for split in manifest.splits.values()
        if split.changed == manifest.version
        for one in split.lists
        if one.file and one.file.path.rpartition("/")[0] in folders
    ]
    try:
        for one in lists:
            one.read(root)
    except StorageError:  # pruned since. Without the lists, we cannot tell what is named
        return
    found = {f"{folder}/{entry.name}" for folder in folders for entry in (root / folder).files()}
    remove_files(root, found - files_of(root, manifest, lists))
