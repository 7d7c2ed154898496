"""A change to a set, and the version that it makes of whichever version is the newest when it commits."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np

from wdsgen.codecs.optional import may_be_absent
from wdsgen.format.fragments import ColumnGroup, Fragment, FragmentList
from wdsgen.format.manifest import FORMAT_VERSION, Manifest, Split, read_lists
from wdsgen.format.order import keeping_places, planned_as
from wdsgen.format.patches import with_patch, without_fields
from wdsgen.format.paths import DATA, RETIRED, private_folder, shard_name
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.producers import Producer
from wdsgen.format.sidefiles import SideFile
from wdsgen.runtime.errors import ConflictError, WdsgenError
from wdsgen.storage.location import Location

Edit = Callable[[Fragment], Fragment | None]
"""Gives a fragment's next state, or None to drop it. It raises a `ConflictError` if it no longer applies."""

_LIST_FRAGMENTS = 256
_LIST_SHARDS = 4096
"""A list that has this many fragments or shards is full, so an append rewrites little."""


@dataclass
class SplitChange:
    folder: str
    """Where its files are written. The commit deletes all in there that the version does not name."""
    is_whole: bool = False
    """It writes the split from nothing."""
    new: list[Fragment] = field(default_factory=list)
    edits: dict[str, Edit] = field(default_factory=dict)
    """The edit of each fragment that changes, by the fragment's id."""
    added: dict[str, list[str]] = field(default_factory=dict)
    """New entries for `Split.added`."""
    is_planned_anew: bool = False
    """Its samples get another order or quite another size, so `Split.planned_as` no longer holds."""


@dataclass
class Change:
    command: str
    splits: dict[str, SplitChange]
    agreed: dict[str, Any] = field(default_factory=dict)
    """Values of the manifest that the set must either lack or have already."""
    replaced: dict[str, Any] = field(default_factory=dict)
    """Values of the manifest to set, whatever they were."""
    class_count: int | None = None
    removed: SideFile | None = None
    """A further entry for `Manifest.removed`."""
    overwrites: bool = False
    """It drops the splits that the set had when the change began, and deletes the earlier versions."""
    prunes: bool = False
    """It deletes the earlier versions."""
    is_exclusive: bool = False
    """It conflicts with any other change."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The counts that `history` shows."""
    producers: dict[str, Producer] = field(default_factory=dict)
    """Further entries for `Manifest.producers`."""
    writes: Collection[str] = ()
    """The names of the values that it gives to samples of the set."""
    moves_rows: bool = False
    """It deletes samples and writes them anew."""
    names_rows: bool = False
    """It is about certain samples, and would miss them if another change had moved them."""
    restores: Manifest | None = None
    """An earlier version that the new one equals."""
    erasure: str | None = None
    """The folder in which it has prepared an erasure."""
    then: Sequence["Change"] = ()
    """Further changes in the same version, each made from the result of those before it."""

    @property
    def steps(self) -> list["Change"]:
        return [self, *self.then]

    @property
    def only_adds(self) -> bool:
        """Whether it leaves the set's samples and its list of removals alone."""
        return not any(
            step.restores or "removed" in step.replaced or any(one.edits for one in step.splits.values())
            for step in self.steps
        )

    @property
    def folders(self) -> list[str]:
        return list(dict.fromkeys(one.folder for step in self.steps for one in step.splits.values()))


def whole_split_folder(base: Manifest, split: str) -> str:
    """The folder of every writer that sets out from `base` to write this split from nothing.

    Only one of them can commit. So the winner may delete the rest, and a rerun finds what it left.
    """
    return f"{DATA}/{split}.{base.written.get(split, 0)}"


def adding_groups(
    root: Location,
    folder: str,
    before: Fragment,
    groups: Sequence[ColumnGroup],
    *,
    reads: Collection[str] = (),
    renewed: Collection[str] = (),
    dropped: Collection[str] = (),
) -> Callable[[Fragment], Fragment]:
    """The edit that adds these column groups to a fragment, and drops the earlier ones that they hide.

    A group without tars must have the fragment's current values where it has no new ones, or be a patch.

    Args:
        reads: The batch keys that the new values were made from.
        renewed: The batch keys that every sample gets anew, though deleted rows may not.
        dropped: The batch keys whose earlier values must go, as the new ones may have other shapes.
    """

    def contents(group: ColumnGroup) -> set[str]:
        return set(group.layout.plain_keys if group.locations else group.layout.columns or ())

    whole = [group for group in groups if not group.rows]
    hidden = {
        *renewed,
        *dropped,
        *(name for one in whole for name in contents(one).difference(one.layout.partial)),
    }
    used = {*reads, *(name for group in groups for name in contents(group))}

    def edit(fragment: Fragment) -> Fragment:
        first, *later = fragment.groups
        others = [group for group in later if group not in before.groups]
        if both := sorted(name for group in others for name in contents(group) & used):
            raise ConflictError(
                f"Another process wrote {both[0].rpartition(':')[2]} to {root} while this one was at work "
                "on it. The set is as that process left it. Run this change again to replace its values."
            )
        kept = [without_fields(root, folder, one, dropped) for one in later if not contents(one) <= hidden]
        for group in groups:
            kept = with_patch(root, folder, kept, group)
        return replace(fragment, groups=(first, *kept))

    return edit


def deleting_moved(root: Location, folder: str, before: Fragment, rows: np.ndarray) -> Edit:
    """The edit that deletes rows whose samples were read, as `before` has them, and written elsewhere."""

    def edit(fragment: Fragment) -> Fragment | None:
        if fragment.groups[1:] != before.groups[1:] or np.isin(rows, fragment.deleted_rows(root)).any():
            raise ConflictError(
                f"Another process removed or changed samples of {root} while this one was writing them "
                "anew. The set is as that process left it. Run this change again."
            )
        return fragment.without(rows, root, folder)

    return edit


def check_agreed(root: Location, manifest: Manifest, agreed: Mapping[str, Any]) -> None:
    for name, value in agreed.items():
        own = getattr(manifest, name)
        if name == "null" and own and _contents(own) != _contents(value):
            raise WdsgenError(f"{root} already has another null, and its splits share one. Leave null out.")
        if name == "foreign" and manifest.splits and own != value:
            kind = "the index of another tool's tars" if own else "a set that wdsgen wrote"
            raise WdsgenError(f"{root} is {kind}. Choose an empty folder.")
        if name not in ("null", "foreign") and own not in (None, value):
            raise WdsgenError(f"{root} already has other {name}, which its splits share. Leave it out.")


def check_conflicts(root: Location, base: Manifest, newest: Manifest, change: Change) -> None:
    """Raise if what was committed since `base` rules the change out."""
    if change.is_exclusive and newest.version != base.version:
        raise conflict(root, newest, "changed the set")
    if newest.erasures > base.erasures and not change.only_adds:
        raise conflict(root, newest, "erased samples")
    if change.names_rows and newest.moved > base.version:
        raise conflict(root, newest, "wrote samples anew")
    for key, producer in newest.producers.items():
        names = {*producer.inputs, *producer.outputs}
        if producer != base.producers.get(key) and names.intersection(change.writes):
            raise conflict(root, newest, f"computed {key}")
    for name, one in change.splits.items():
        is_rewritten = newest.written.get(name) != base.written.get(name)
        if one.is_whole and is_rewritten:
            raise ConflictError(
                f"{root / name} was written by another process first, as version {newest.written[name]}, "
                "and nothing of this one is kept. Give each process a split of its own, "
                "or use Writer(append=True) or Writer(rank=, world_size=)."
            )
        if not one.is_whole and name in base.splits and (is_rewritten or name not in newest.splits):
            raise conflict(root, newest, f"replaced the {name} split")
        if (
            not one.is_whole
            and base.splits
            and with_short_paths(newest.models) != with_short_paths(base.models)
        ):
            raise conflict(root, newest, "encoded the set with other models")


def conflict(root: Location, newest: Manifest, what: str) -> ConflictError:
    return ConflictError(
        f"Another process {what} while this one was at work on {root}, which is now at version "
        f"{newest.version}. The set is as that process left it. Run this change again."
    )


def apply_change(
    root: Location, base: Manifest, head: Manifest, newest: Manifest, change: Change
) -> Manifest:
    """The version after `newest`, of which `head` is the last published. It writes the lists that differ."""
    for step in change.steps:
        check_conflicts(root, base, newest, step)
    manifest = _restored(newest, change.restores) if change.restores else newest
    for step in change.steps:
        manifest = apply_step(root, base, head, replace(manifest, version=newest.version), step)
    return replace(manifest, change={"command": change.command, **change.summary})


def _restored(newest: Manifest, earlier: Manifest) -> Manifest:
    """The earlier version's contents, with the counters that must never go back."""
    version = newest.version + 1
    splits = {name: replace(split, changed=version) for name, split in earlier.splits.items()}
    names = ("oldest", "written", "next_shard", "erased", "erasures", "erasure")
    counters = {name: getattr(newest, name) for name in names}
    return replace(earlier, splits=splits, moved=version, **counters)


def apply_step(root: Location, base: Manifest, head: Manifest, newest: Manifest, change: Change) -> Manifest:
    """As `apply_change`, for one step and without a look at what others have committed."""
    version, start = newest.version + 1, newest
    if change.overwrites:
        # Splits that were written since we began stay, so Writers that overwrite together all survive.
        survivors = {name: one for name, one in newest.splits.items() if newest.written[name] > base.version}
        start = replace(newest, splits=survivors) if survivors else Manifest()
    check_agreed(root, start, change.agreed)

    splits, written = dict(start.splits), dict(newest.written)
    # A name that a publisher may be about to move or delete is not used again.
    used = Counter(base.next_shard) | Counter(head.next_shard) | Counter(newest.next_shard)
    is_at_rest = base.version == head.version == newest.version
    next_shard = {} if change.overwrites and is_at_rest and not (root / RETIRED).files() else dict(used)
    is_foreign = start.foreign or change.agreed.get("foreign", False)
    for name, one in change.splits.items():
        before = splits.get(name) or Split([], version)
        if name not in splits:
            written[name] = version
        lists, new = _edited(root, newest, before.lists, one)
        if not is_foreign and _may_be_seen(_in_sight(root, lists) if one.edits else lists, new):
            new = _named(root, name, new, next_shard, used[name])
        split = Split(_extended(root, lists, new, one.folder), version, before.added | one.added)
        splits[name] = _checked(root, name, split)
        if before.lists and not one.is_planned_anew:
            splits[name] = replace(split, planned_as=planned_as(root, before, split))

    counts = [number for number in (start.class_count, change.class_count) if number is not None]
    removed: dict[str, Any] = {"removed": [*start.removed, change.removed]} if change.removed else {}
    unset = {name: value for name, value in change.agreed.items() if not getattr(start, name)}
    values = replace(start, **unset | removed | change.replaced)
    return replace(
        values,
        models=with_short_paths(values.models),
        provenance=with_short_paths(values.provenance),
        version=version,
        format_version=FORMAT_VERSION,
        oldest=version if change.overwrites or change.prunes else newest.oldest,
        producers=values.producers | change.producers,
        moved=version if change.moves_rows else newest.moved,
        splits={name: _stored(root, split, change) for name, split in splits.items() if split.lists},
        erasures=newest.erasures + bool(change.erasure),
        erasure=change.erasure or newest.erasure,
        written=written,
        next_shard=next_shard,
        class_count=max(counts, default=None),
    )


def _contents(null: Mapping[str, Any]) -> dict[str, str]:
    return {key: file.checksums for key, file in null.items()}


def _edited(
    root: Location, newest: Manifest, lists: list[FragmentList], change: SplitChange
) -> tuple[list[FragmentList], list[Fragment]]:
    """The lists after the change's edits, and its new fragments."""
    if not change.edits:
        return lists, change.new
    before = read_lists(lists, root)
    after = [change.edits[item.id](item) if item.id in change.edits else item for item in before]
    if change.edits.keys() - {item.id for item in before}:
        raise conflict(root, newest, "rewrote or removed samples that this change is about")
    edited, rest = [], iter(keeping_places(before, after, change.new))
    for one in lists:
        own = list(islice(rest, one.fragments))
        if own == list(one.read(root)):
            edited.append(one)
        elif kept := [fragment for fragment in own if fragment]:
            edited.append(FragmentList.write(kept, root, change.folder))
    return edited, list(filter(None, rest))


def _in_sight(root: Location, lists: Sequence[FragmentList]) -> list[FragmentList]:
    """Without the fragments that other readers do not see, such as those appended during a compaction."""
    fragments = [one for one in read_lists(lists, root) if not all(shard.is_hidden for shard in one.shards)]
    return [FragmentList.of(fragments, None)] if fragments else []


def _may_be_seen(lists: Sequence[FragmentList], new: Sequence[Fragment]) -> bool:
    """Beside stale tars, new ones could show other readers a sample twice, or samples with unlike fields."""
    schemas = [*(one.fields for one in lists), *(fragment.groups[0].layout.fields for fragment in new)]
    keys = {one.key for fields in schemas for one in fields}
    names = {frozenset(one.name for one in fields if not may_be_absent(one, keys)) for fields in schemas}
    return all(one.flat for one in lists) and len(names) == 1


def _named(
    root: Location, split: str, new: list[Fragment], next_shard: dict[str, int], ours: int
) -> list[Fragment]:
    """Give the staged shards their names in the split's folder, and advance `next_shard`.

    The tars with a number below `ours` are the set's own, which an overwrite replaces.
    """
    # A file of the user's may have such a name. A large commit asks once, and a small one lists nothing.
    is_large = sum(len(fragment.shards) for fragment in new) > 4
    listed = {f"{split}/{name}" for name in (root / split).children()} if is_large else set()

    def free_name() -> str:
        for number in count(next_shard.get(split, 0)):
            name = shard_name(split, number)
            if number < ours or not (name in listed if is_large else (root / name).entry()):
                break
        next_shard[split] = number + 1
        return name

    named = []
    for fragment in new:
        first, *others = fragment.groups
        shards = tuple(  # a compaction keeps some tars, which have their names
            replace(shard, name=free_name(), staged=shard.name) if shard.is_hidden else shard
            for shard in first.shards
        )
        named.append(replace(fragment, groups=(replace(first, shards=shards), *others)))
    return named


def _extended(
    root: Location, lists: list[FragmentList], new: list[Fragment], folder: str
) -> list[FragmentList]:
    if new and lists and lists[-1].fragments < _LIST_FRAGMENTS and lists[-1].shards < _LIST_SHARDS:
        lists, new = lists[:-1], [*lists[-1].read(root), *new]
    parts = [new[first : first + _LIST_FRAGMENTS] for first in range(0, len(new), _LIST_FRAGMENTS)]
    try:
        return [*lists, *(FragmentList.write(part, root, folder) for part in parts)]
    except WdsgenError as error:
        raise _unlike(root, error) from None


def _checked(root: Location, name: str, split: Split) -> Split:
    """Refuse a split whose samples differ in their fields, other than those that `add` made."""
    try:
        fields = {one.key: one for one in split.fields}
    except WdsgenError as error:
        raise _unlike(root, error) from None
    for key in sorted(split.partial_keys - split.added.keys()):
        if not (fields[key].has_stand_in or may_be_absent(fields[key], fields)):
            raise _unlike(
                root, WdsgenError(f"only some samples of the {name} split would have {fields[key].name}")
            )
    return split


def _unlike(root: Location, error: WdsgenError) -> WdsgenError:
    if type(error) is not WdsgenError:  # a fault of the storage
        return error
    return WdsgenError(f"The new samples do not fit the others in {root}: {error}. The set is as it was.")


def _stored(root: Location, split: Split, change: Change) -> Split:
    """The split, with a file for each of its lists that has none yet."""
    folder = next(iter(change.folders), private_folder())
    lists = [one if one.file else FragmentList.write(one.read(root), root, folder) for one in split.lists]
    return replace(split, lists=lists)
