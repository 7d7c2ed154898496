"""The search for duplicates, which runs beside the server because it reads every picture."""

from threading import Lock, Thread
from typing import Any

import numpy as np

from wdsgen.browser.cards import tiles
from wdsgen.browser.opened import BrowsedSet
from wdsgen.browser.samples import Samples
from wdsgen.editing.dupes.groups import DISTANCE, Duplicate, crosses_splits, find_duplicates
from wdsgen.editing.opened import OpenedSet
from wdsgen.inspecting.duplicates import role_in
from wdsgen.runtime.errors import ConflictError, cause_of

_GROUPS, _COPIES = 20, 12
"""How many groups a page has, and how many samples of each."""


class _Search:
    def __init__(self, opened: OpenedSet) -> None:
        self.manifest, self.done, self.is_wanted = opened.manifest, 0.0, True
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
    """The groups of one version at a time. Safe for threads."""

    def __init__(self, browsed: BrowsedSet) -> None:
        self._browsed, self._lock = browsed, Lock()
        self._search: _Search | None = None

    def page(self, version: int, starts: bool, only_leaks: bool, first: int) -> dict[str, Any]:
        """Some groups, or how far the search has come. With `starts`, it begins unless it has."""
        manifest = self._browsed.manifest(version)
        with self._lock:
            search = self._search if self._search and self._search.manifest == manifest else None
            if starts and (search is None or search.error):
                if self._search:
                    self._search.is_wanted = False
                search = self._search = _Search(OpenedSet(self._browsed.root, None, version))
        if search is None or search.groups is None:
            return {
                "is_started": bool(search),
                "done": search and search.done,
                "error": search and search.error,
            }
        groups = _chosen(search.groups, only_leaks)
        return {
            "is_started": True,
            "total": len(groups),
            "all": len(search.groups),
            "leaks": sum(map(crosses_splits, search.groups)),
            "copies": sum(len(group) - 1 for group in groups),
            "page_size": _GROUPS,
            "groups": [self._shown(version, group) for group in groups[first : first + _GROUPS]],
        }

    def copies(self, version: int, only_leaks: bool) -> dict[Samples, np.ndarray]:
        """All but the first sample of each group."""
        search = self._search
        if search is None or search.groups is None or search.manifest != self._browsed.manifest(version):
            raise ConflictError("Another tab has searched another version meanwhile. Search again.")
        rows: dict[str, list[int]] = {}
        for group in _chosen(search.groups, only_leaks):
            for sample in group[1:]:
                rows.setdefault(sample.split, []).append(sample.row)
        found = {self._browsed.samples(split, version): own for split, own in rows.items()}
        return {samples: samples.table.numbers_of(np.array(own)) for samples, own in found.items()}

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
