"""What follows a commit: making the files that other readers see match the newest version.

A version is whole as soon as its manifest exists. Every step here can be cut short, repeated, or done by two
processes at once, because a tar only moves one way: from where it was staged, to its split's folder, to the
retired ones. Its name is not used again, but by an overwrite of a set on which nobody else is at work.
A revert moves tars back, and readers find them in either place.
"""

import json
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from wdsgen.format.card import write_card
from wdsgen.format.erasures import finish_erasure
from wdsgen.format.films import film_paths
from wdsgen.format.fragments import Fragment, FragmentList, Shard
from wdsgen.format.manifest import Manifest, encode_manifest, read_lists
from wdsgen.format.paths import HEAD, HOME, RETIRED, SHARD_NAME, SKIPPED_LIST, wids_name
from wdsgen.format.shard_file import own_paths
from wdsgen.format.sidefiles import SideFileReader
from wdsgen.format.versions import newest_since, read_head, read_version
from wdsgen.runtime.errors import DamagedError, MissingError
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.location import Location

REVERT = "revert"
"""The one command that brings retired tars back."""


def publish(root: Location, head: Manifest | None = None) -> Manifest:
    """Catch up with every version since `head`, the last one that was published. Returns the newest."""
    head = head or read_head(root)
    while (newest := newest_since(root, head)) is not head:
        try:
            with root.batch():
                if newest.erasure and newest.erasures > head.erasures:
                    finish_erasure(root, newest.erasures, newest.erasure, newest.foreign)
                # First what is outdated, so that other readers never meet a sample twice.
                if newest.oldest > head.oldest:
                    _prune(root, head, newest.oldest)
                _move_shards(root, head, newest)
                _write_copies(root, head, newest)
        except MissingError:
            if newest_since(root, newest).oldest == newest.oldest:
                raise
            continue  # a later version has pruned this one meanwhile
        head = newest  # and round again, as we may just have replaced the head of a faster process
    return head


def files_of(root: Location, manifest: Manifest, lists: Iterable[FragmentList] | None = None) -> set[str]:
    """Every path where a file of ours that the version names can lie. `lists` limits the fragments."""
    paths = {file.path for file in manifest.side_files()}
    for fragment in _fragments(root, _lists(manifest).values() if lists is None else lists):
        paths.update(file.path for file in fragment.side_files())
        paths.update(path for shard in fragment.shards for path in own_paths(shard, manifest))
    return paths


def remove_files(root: Location, paths: Iterable[str]) -> None:
    with root.batch():
        _for_each(root, lambda path: (root / path).remove(), sorted(paths))


def wids_list(root: Location, manifest: Manifest, split: str) -> bytes | None:
    """The split's visible tars, for wids. A split of very many fragments has no such list."""
    if split not in manifest.splits or len(manifest.splits[split].lists) > 1:
        return None

    def url(name: str) -> str:
        if manifest.shard_root and not manifest.shard_root.startswith("./"):
            return (Location(manifest.shard_root) / name).address
        return posixpath.normpath(posixpath.join("..", manifest.shard_root or "", name))

    listed = [
        {
            "url": url(shard.name),
            "nsamples": shard.records,
            "filesize": shard.size,
        }
        for fragment in manifest.splits[split].fragments(root)
        for shard in fragment.shards
        if not shard.is_hidden
    ]
    body = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": listed}
    return json.dumps(body, indent=1).encode()


def _prune(root: Location, head: Manifest, oldest: int) -> None:
    """Delete what only the versions before `oldest` name. A writer's uncommitted files are in no version."""
    # A file that a version has dropped never returns, so the oldest kept version names all that must stay.
    kept = read_version(root, oldest)
    seen, unwanted, lists = set(_lists(kept)), set[str](), set[str]()
    films: set[str] = set()
    for manifest in chain([head], _versions(root, range(head.oldest, oldest))):
        fresh = {name: one for name, one in _lists(manifest).items() if name not in seen}
        seen.update(fresh)
        lists.update(fresh)
        unwanted |= files_of(root, manifest, fresh.values())
        for fragment in _fragments(root, fresh.values()):
            with suppress(MissingError, DamagedError):
                films |= film_paths(root, [fragment])
    # Strictly, for if a later prune has taken these lists, they would seem to name nothing.
    for one in _lists(kept).values():
        one.read(root)
    unwanted -= files_of(root, kept)
    if (newest := newest_since(root, kept)) is not kept:  # which may have used their names again
        unwanted -= files_of(root, newest)
    # Unlike other files, a film can return, so every kept version has a say.
    for manifest in (kept, *_versions(root, range(oldest + 1, newest.version + 1))) if films else ():
        films -= film_paths(root, read_lists(_lists(manifest).values(), root))
    remove_files(root, films)
    if head.foreign or kept.foreign or newest.foreign:  # whatever an earlier version says of those tars
        unwanted = {path for path in unwanted if path.startswith(f"{HOME}/")}
    remove_files(root, unwanted - lists)
    remove_files(root, unwanted & lists)  # last, so that a prune that is cut short can be done again


def _move_shards(root: Location, head: Manifest, newest: Manifest) -> None:
    if newest.foreign:  # indexed tars are only ever read
        return
    current, published = _lists(newest), _lists(head)
    between = list(_versions(root, range(head.version + 1, newest.version)))
    dropped = {
        name: one
        for manifest in (head, *between)
        for name, one in _lists(manifest).items()
        if name not in current and not manifest.foreign
    }
    wanted = _visible(root, (one for name, one in current.items() if name not in published), strictly=True)
    in_place = _visible(root, (one for name, one in published.items() if name in dropped))
    outdated = [name for name in _visible(root, dropped.values()) if name not in wanted]
    _for_each(root, lambda name: (root / name).move_to(root / RETIRED / name), outdated)
    arriving = (shard for name, shard in wanted.items() if in_place.get(name) != shard)
    staged = [shard for shard in arriving if shard.staged in own_paths(shard, newest)]
    _for_each(root, lambda shard: (root / shard.staged).move_to(root / shard.name), staged)
    if any(one.change.get("command") == REVERT for one in (*between, newest)):
        returning = [name for name, shard in wanted.items() if in_place.get(name) != shard]
        _for_each(root, lambda name: (root / RETIRED / name).move_to(root / name), returning)


def _write_copies(root: Location, head: Manifest, newest: Manifest) -> None:
    """The files that have a fixed name. The head goes last, as the sign that all else is done."""
    for split in newest.written:
        if newest.splits.get(split) == head.splits.get(split):
            continue
        if listed := wids_list(root, newest, split):
            (root / wids_name(split)).write(listed)
        else:
            (root / wids_name(split)).remove()
    if newest.skipped and newest.skipped != head.skipped:
        (root / SKIPPED_LIST).write(SideFileReader(root, newest.skipped).read())
    elif head.provenance.get("skipped") and not newest.provenance.get("skipped"):
        (root / SKIPPED_LIST).remove()
    write_card(root, newest)
    (root / HEAD).write(encode_manifest(newest))


def _versions(root: Location, numbers: range) -> Iterator[Manifest]:
    for number in numbers:
        with suppress(MissingError, DamagedError):  # as in a damaged set that is being overwritten
            yield read_version(root, number)


def _lists(manifest: Manifest) -> dict[str, FragmentList]:
    return {
        one.file.path if one.file else name: one
        for name, split in manifest.splits.items()
        for one in split.lists
    }


def _fragments(root: Location, lists: Iterable[FragmentList]) -> Iterator[Fragment]:
    for one in lists:
        with suppress(MissingError, DamagedError):  # pruned already, or damaged and being overwritten
            yield from one.read(root)


def _visible(root: Location, lists: Iterable[FragmentList], *, strictly: bool = False) -> dict[str, Shard]:
    fragments = [item for one in lists for item in one.read(root)] if strictly else _fragments(root, lists)
    shards = (shard for one in fragments for shard in one.shards)
    return {shard.name: shard for shard in shards if SHARD_NAME.fullmatch(shard.name)}


def _for_each(root: Location, action: Callable[[Any], None], items: Sequence[Any]) -> None:
    list(ordered_map(action, items, threads=0 if root.is_local else 16, ahead=64))
