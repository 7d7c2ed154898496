"""All the versions that a set keeps, with each list and fragment read once."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from wdsgen.format.fragments import Fragment, FragmentList
from wdsgen.format.manifest import Manifest
from wdsgen.format.sidefiles import SideFile
from wdsgen.format.versions import read_version
from wdsgen.read.table import Table
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.location import Location

States = dict[int, Fragment]
"""One fragment as each version has it, by the version's number."""


class History:
    """A set's versions up to `newest`.

    Attributes:
        pruned: The manifests of the versions whose files are gone.
        kept: The others, by their numbers in ascending order.
    """

    def __init__(self, root: Location, newest: Manifest) -> None:
        self.root, self.newest = root, newest
        numbers, threads = range(1, newest.version), 0 if root.is_local else 16
        earlier = list(ordered_map(lambda one: read_version(root, one), numbers, threads=threads, ahead=32))
        self._lists: dict[SideFile | str, FragmentList] = {}
        self._deleted: dict[tuple[object, ...], np.ndarray] = {}
        self.pruned = earlier[: newest.oldest - 1]
        self.kept = {one.version: self._sharing_lists(one) for one in (*earlier[newest.oldest - 1 :], newest)}

    @cached_property
    def fragments(self) -> dict[tuple[str, str], States]:
        """By split and id."""
        found: dict[tuple[str, str], States] = {}
        for version, manifest in self.kept.items():
            for name, split in manifest.splits.items():
                for fragment in split.fragments(self.root):
                    found.setdefault((name, fragment.id), {})[version] = fragment
        return found

    def table(self, version: int, split: str) -> Table:
        return Table(self.root, self.kept[version], split)

    def alone(self, version: int, split: str, fragment: Fragment) -> Table:
        """A table of just one fragment of that version, whose rows are the fragment's."""
        manifest = self.kept[version]
        own = replace(manifest.splits[split], lists=[FragmentList.of([fragment], None)])
        return Table(self.root, replace(manifest, splits={split: own}), split)

    def is_live(self, fragment: Fragment, rows: np.ndarray) -> np.ndarray:
        name = fragment.deleted, fragment.erased
        if name not in self._deleted:
            self._deleted[name] = fragment.deleted_rows(self.root)
        return ~np.isin(rows, self._deleted[name])

    def _sharing_lists(self, manifest: Manifest) -> Manifest:
        splits = {
            name: replace(split, lists=[self._lists.setdefault(one.file or name, one) for one in split.lists])
            for name, split in manifest.splits.items()
        }
        return replace(manifest, splits=splits)
