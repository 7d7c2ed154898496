"""The list of all that an erasure moves and deletes after its commit."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from wdsgen.editing.erase.fragments import ErasedFragments
from wdsgen.editing.erase.history import History
from wdsgen.editing.erase.leftovers import leftovers
from wdsgen.editing.erase.manifests import ErasedManifests
from wdsgen.editing.erase.tracing import Trace
from wdsgen.format.erasures import Erasure
from wdsgen.format.films import film_contents, paths_of
from wdsgen.format.manifest import Manifest, encode_manifest
from wdsgen.format.paths import HOME, SKIPPED_LIST, version_name
from wdsgen.format.publish import files_of
from wdsgen.format.shard_file import own_paths
from wdsgen.storage.location import Location


def record_of(
    history: History,
    folder: str,
    traces: Sequence[Trace],
    fragments: ErasedFragments,
    manifests: ErasedManifests,
    versions: dict[int, Manifest],
    films: Sequence[str],
    holders: list[str],
) -> Erasure:
    """Write the new manifests, and list all that is to be moved and deleted after the commit."""
    root, newest = history.root, history.newest
    stored = {f"{HOME}/{entry.name}" for entry in (root / HOME).files()}
    stored = {path for path in stored if not path.startswith(f"{folder}/")}
    before, after = (_files(root, own.values()) for own in (history.kept, versions))
    deleted = {path for path in before - after if path in stored}
    deleted.update(path for name in films for path in paths_of(name))
    deleted.update(leftovers(root, sorted(stored - before), traces))

    contents: dict[str, bytes] = {}
    pairs = [(one, manifests.without_mentions(one)) for one in history.pruned]
    for old, new in (*pairs, *zip(history.kept.values(), versions.values(), strict=True)):
        if new != old:
            contents[version_name(new.version)] = encode_manifest(new, is_rewritten=True)
    if (
        SKIPPED_LIST in stored
        and (lines := manifests.skipped_lines(data := (root / SKIPPED_LIST).read())) != data
    ):
        contents[SKIPPED_LIST] = lines
    copies = [(f"{folder}/{path.rpartition('/')[2]}", path) for path in contents]
    for staged, path in copies:
        (root / staged).write(contents[path], staged=True)

    tars = []
    for tar, old_shard in fragments.tars.items():
        places = [path for path in own_paths(old_shard, newest) if (root / path).entry()]
        if staged_tar := fragments.new_tars[tar].staged:
            tars.append((staged_tar, places.pop()))
        deleted.update(places)

    files = {file.path: file for one in history.kept.values() for file in one.side_files()}
    for fragment in {
        id(one): one for states in history.fragments.values() for one in states.values()
    }.values():
        files.update((file.path, file) for file in fragment.side_files())
    shards = (
        *fragments.tars.values(),
        *fragments.new_tars.values(),
        *(one for one, _ in fragments.foreign.values()),
    )
    cached = [files[path].content for path in sorted(deleted & files.keys())]
    cached += [shard.content for shard in shards] + [one for name in films for one in film_contents(name)]
    return Erasure(
        folder=folder,
        rows={name: rows.tolist() for name, rows in fragments.rows.items()},
        successors={name: asdict(file) for name, file in manifests.successors.items()},
        copies=copies,
        tars=tars,
        deleted=sorted(deleted),
        contents=cached,
        holders=holders,
    )


def _files(root: Location, manifests: Iterable[Manifest]) -> set[str]:
    """Every path that these versions name. A list that they share is gone through once."""
    paths, seen = set[str](), set[int]()
    for manifest in manifests:
        lists = [one for split in manifest.splits.values() for one in split.lists if id(one) not in seen]
        seen.update(map(id, lists))
        paths |= files_of(root, manifest, lists)
    return paths
