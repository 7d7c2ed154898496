"""The search for duplicates, which runs beside the server because it reads every picture."""

from threading import Lock, Thread
from typing import Any

import numpy as np

from wdsgen.browser.cards import tiles
from wdsgen.browser.opened import BrowsedSet
from wdsgen.browser.samples import Samples
from wdsgen.editing.dupes.groups import DISTANCE, Duplicate, crosses_splits, find_duplicates
from wdsgen.editing.opened import OpenedSet
from wdsgen.format.manifest import Manifest
from wdsgen.inspecting.duplicates import role_in
from wdsgen.read.lineage import lineage
from wdsgen.runtime.errors import ConflictError, cause_of

_GROUPS, _COPIES = 20, 12
"""How many groups a page has, and how many samples of each."""


class _Search:
    def __init__(self, opened: OpenedSet, generation: int) -> None:
        self.version, self.generation = opened.manifest.version, generation
        self.done, self.is_wanted = 0.0, True
        self.groups: list[list[Duplicate]] | None = None
        self.error: str | None = None
        Thread(target=self._run, args=[opened], name="wdsgen-dupes", daemon=True).start()

    def _run(self, opened: OpenedSet) -> None:
        try:
            self.groups = find_duplicates(opened.tables(), DISTANCE, self._note)
        except Exception as error:  # or the page would wait for ever
            self.error = cause_of(error)

    def _note(self, done: int, total: int) -> None:
        if not self.is_wanted:
            raise ConflictError("The search has given way to that of another version")
        self.done = done / total


class Duplicates:
    """The groups that the latest search found, less the samples that have gone since. Safe for threads."""

    def __init__(self, browsed: BrowsedSet) -> None:
        self._browsed, self._lock = browsed, Lock()
        self._search: _Search | None = None

    def page(self, version: int, starts: bool, only_leaks: bool, first: int) -> dict[str, Any]:
        """Some groups as this version has them, or how far the search has come. `starts` searches it."""
        manifest = self._browsed.manifest(version)
        with self._lock:
            search = self._latest()
            if starts and (search is None or search.error or search.version != version):
                if self._search:
                    self._search.is_wanted = False
                opened = OpenedSet(self._browsed.root, None, version)
                search = self._search = _Search(opened, self._browsed.generation)
        if search is None or search.groups is None:
            return {
                "is_started": bool(search),
                "done": search and search.done,
                "error": search and search.error,
            }
        left = self._left(search, manifest)
        groups = _chosen(left, only_leaks)
        first = max(min(first, (len(groups) - 1) // _GROUPS * _GROUPS), 0)
        return {
            "is_started": True,
            "searched": search.version,
            "total": len(groups),
            "all": len(left),
            "leaks": sum(map(crosses_splits, left)),
            "copies": sum(len(group) - 1 for group in groups),
            "first": first,
            "page_size": _GROUPS,
            "groups": [self._shown(search.version, group) for group in groups[first : first + _GROUPS]],
        }

    def copies(self, searched: int, only_leaks: bool) -> dict[Samples, np.ndarray]:
        """Of each group, all but the first sample that the newest version has."""
        search = self._latest()
        if search is None or search.groups is None or search.version != searched:
            raise ConflictError("Another tab has searched another version meanwhile. Reload the page.")
        groups = _chosen(self._left(search, self._browsed.newest()), only_leaks)
        rows: dict[str, list[int]] = {}
        for sample in (sample for group in groups for sample in group[1:]):
            rows.setdefault(sample.split, []).append(sample.row)
        found = {self._browsed.samples(split, searched): own for split, own in rows.items()}
        return {samples: samples.table.numbers_of(np.array(own)) for samples, own in found.items()}

    def _latest(self) -> _Search | None:
        search = self._search
        return search if search and search.generation == self._browsed.generation else None

    def _left(self, search: _Search, manifest: Manifest) -> list[list[Duplicate]]:
        """The groups of which two samples or more are still in their splits."""
        groups, gone = search.groups or [], set[tuple[str, int]]()
        for split in {sample.split for group in groups for sample in group}:
            rows = np.array([sample.row for group in groups for sample in group if sample.split == split])
            if split in manifest.splits:
                tables = (
                    self._browsed.samples(split, one).table for one in (search.version, manifest.version)
                )
                rows = rows[lineage(*tables).gone.times(rows) > 0]
            gone.update((split, row) for row in rows.tolist())
        left = ([sample for sample in group if (sample.split, sample.row) not in gone] for group in groups)
        return [
            [sample._replace(is_exact=sample.is_exact and group[0].is_exact) for sample in group]
            for group in left
            if len(group) > 1
        ]

    def _shown(self, version: int, group: list[Duplicate]) -> dict[str, Any]:
        def tile(sample: Duplicate) -> dict[str, Any]:
            samples = self._browsed.samples(sample.split, version)
            [own] = tiles(samples, samples.table.numbers_of(np.array([sample.row])).tolist())
            return own | {"split": sample.split, "origin": sample.origin, "role": role_in(group, sample)}

        return {
            "size": len(group),
            "is_leak": crosses_splits(group),
            "tiles": list(map(tile, group[:_COPIES])),
        }


def _chosen(groups: list[list[Duplicate]], only_leaks: bool) -> list[list[Duplicate]]:
    return list(filter(crosses_splits, groups)) if only_leaks else groups
