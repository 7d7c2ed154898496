"""The fragments of every version without the erased rows: their new tars, and their new index."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from wdsgen.editing.erase.history import History, States
from wdsgen.editing.erase.tars import Cuts, rewritten
from wdsgen.format import blanking
from wdsgen.format.fragments import ColumnGroup, Fragment, Shard
from wdsgen.format.location_rows import location_dtype
from wdsgen.format.shard_file import ShardFile, own_paths
from wdsgen.format.sidefiles import SideFile, SideFileReader
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.location import Location

_THREADS = 4

Tar = tuple[str, str]
"""A tar's name and checksum. Several column groups may list one tar."""


class ErasedFragments:
    """Works out what must change, without writing. `write` then makes the new files in `folder`.

    Args:
        rows: By split and id, the rows to erase of each fragment.

    Attributes:
        rows: The rows to erase by each fragment's id, with the gaps of their stacked records.
        tars: The tars of ours that hold any.
        foreign: Where the other tool's tars lie that hold any.
        successors: By its name, the file that takes the place of each side file.
    """

    def __init__(self, history: History, folder: str, rows: Mapping[tuple[str, str], Iterable[int]]) -> None:
        self._history, self._root, self._folder = history, history.root, folder
        self._states = {name: history.fragments[split, name] for split, name in rows}
        self.rows = {name: np.array(sorted(own), np.int64) for (_, name), own in rows.items()}
        self.tars: dict[Tar, Shard] = {}
        self.foreign: dict[Tar, tuple[Shard, Location]] = {}
        self.successors: dict[str, SideFile] = {}
        self.new_tars: dict[Tar, Shard] = {}
        self._cuts: dict[Tar, Cuts] = {}
        self._checksums: dict[str, blanking.Checksums] = {name: {} for name in self.rows}
        self._groups: dict[tuple[str, ColumnGroup], ColumnGroup] = {}
        self._lists: dict[str, tuple[SideFile, tuple[str, str] | None]] = {}
        self._fragments: dict[int, Fragment] = {}
        for name, states in self._states.items():
            if _last(states).groups[0].layout.stacked:
                self._cut_stacked(name, states)
            for group in _groups_of(states):
                if group.locations and not group.layout.stacked:
                    self._cut_records(group, blanking.entries_of(self._root, group, self.rows[name]))

    def write(self, number: int) -> None:
        """`number` is that of this erasure."""
        root, folder = self._root, self._folder

        def rewrite(tar: Tar) -> Shard:
            return rewritten(root, folder, self.tars[tar], self._find(self.tars[tar]), self._cuts[tar])

        shards = ordered_map(
            rewrite, self.tars, threads=_THREADS if len(self.tars) > 1 else 0, ahead=_THREADS
        )
        self.new_tars = dict(zip(self.tars, shards, strict=True))
        for name, states in self._states.items():
            rows, last = self.rows[name], _last(states)
            listed = blanking.erased_list(root, folder, last, rows, number)
            self._lists[name] = listed, blanking.key_range_without(root, last, rows)
            if last.erased:
                self.successors[last.erased.file.name] = listed
            for group in _groups_of(states):
                checksums = self._checksums[name] if group.layout.stacked else {}
                entries = blanking.entries_of(root, group, rows)
                new = self._groups[name, group] = blanking.blanked_group(
                    root, folder, group, entries, checksums
                )
                for before, after in ((group.catalog, new.catalog), (group.locations, new.locations)):
                    if before and after and before != after:
                        self.successors[before.name] = after

    def of(self, fragment: Fragment) -> Fragment:
        """What takes the place of a fragment of the history. It is itself if the erasure leaves it alone."""
        if id(fragment) not in self._fragments:
            new, name = fragment, fragment.id
            if name in self.rows:
                groups = [self._groups[name, group] for group in fragment.groups]
                new = blanking.with_erased(self._root, fragment, groups, *self._lists[name])
            if any(_tar(shard) in self.new_tars for shard in new.shards):
                new = replace(new, groups=tuple(map(self._with_new_tars, new.groups)))
            self._fragments[id(fragment)] = new
        return self._fragments[id(fragment)]

    def _with_new_tars(self, group: ColumnGroup) -> ColumnGroup:
        return replace(group, shards=tuple(self.new_tars.get(_tar(one), one) for one in group.shards))

    def _cut_records(self, group: ColumnGroup, entries: np.ndarray) -> None:
        for location in _locations(self._root, group, entries):
            # Format 2 has an empty entry for each sample that a group has nothing for.
            if location["size"] and (cuts := self._cuts_of(group.shards[location["shard"]])):
                cuts.cut_record(group.layout, location)

    def _cut_stacked(self, name: str, states: States) -> None:
        """A record goes as a whole once no version has any other of its rows."""
        last, rows = _last(states), self.rows[name]
        group, earlier = last.groups[0], last.erased_rows(self._root)[:, 0]
        found, gaps = _locations(self._root, group, rows), []
        for start, place in zip(*np.unique(rows - found["row"], return_index=True), strict=True):
            location = found[place]
            count = _row_count(group, location)
            own = np.arange(start, start + count)
            is_used = np.any([self._history.is_live(one, own) for one in states.values()], axis=0)
            # A gap that an update has left is a copy of another row.
            gaps.append(np.setdiff1d(own[~is_used], earlier))
            is_erased = ~is_used | np.isin(own, rows)
            shard = group.shards[location["shard"]]
            if not (cuts := self._cuts_of(shard)):
                continue
            if is_erased.all():
                cuts.cut_record(group.layout, location)
                continue
            numbers = set(np.flatnonzero(is_erased).tolist())
            new = cuts.cut_rows(self._find(shard), group.layout, _locations(self._root, group, own), numbers)
            self._checksums[name] |= dict.fromkeys(own[~is_erased].tolist(), new)
        self.rows[name] = np.unique(np.concatenate([rows, *gaps]))

    def _cuts_of(self, shard: Shard) -> Cuts | None:
        """None for another tool's tar."""
        if not own_paths(shard, self._history.newest):
            self.foreign[_tar(shard)] = shard, self._find(shard)
            return None
        self.tars[_tar(shard)] = shard
        return self._cuts.setdefault(_tar(shard), Cuts())

    def _find(self, shard: Shard) -> Location:
        return ShardFile(self._root, self._history.newest, shard, None).find()


def _row_count(group: ColumnGroup, location: np.void) -> int:
    """How many rows a stacked record has, going by the location of any of them."""
    tensor = [one.name for one in group.layout.fields].index(group.layout.stacked or "")
    end = int(location["start"][tensor]) + int(location["bytes"][tensor])
    return (end - int(location["size"])) // int(location["row_size"])


def _tar(shard: Shard) -> Tar:
    return shard.name, shard.checksum


def _last(states: States) -> Fragment:
    return states[max(states)]


def _groups_of(states: States) -> Iterator[ColumnGroup]:
    """Each column group that the fragment has in any version, once."""
    distinct = {id(group): group for fragment in states.values() for group in fragment.groups}
    return iter(dict.fromkeys(distinct.values()))


def _locations(root: Location, group: ColumnGroup, entries: np.ndarray) -> np.ndarray:
    """The location rows of these ascending entries. Each page is read once."""
    assert group.locations
    dtype, reader = location_dtype(group.layout), SideFileReader(root, group.locations)
    pages, within = np.divmod(entries, group.locations.page_size // dtype.itemsize)
    distinct, firsts = np.unique(pages, return_index=True)
    parts = zip(distinct.tolist(), np.split(within, firsts[1:]), strict=False)
    found = [np.frombuffer(reader.pages(page, page + 1), dtype)[own] for page, own in parts]
    return np.concatenate([np.empty(0, dtype), *found])
