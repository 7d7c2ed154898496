"""Several changes that become one version, each made from the result of those before it."""

from dataclasses import replace
from typing import Any

from wdsgen.format.change import Change, apply_step
from wdsgen.format.commit import commit
from wdsgen.format.manifest import Manifest
from wdsgen.format.publish import publish
from wdsgen.storage.location import Location


class Draft:
    """A version in the making, which only this process sees until its commit.

    Attributes:
        base: The version that it started from.
        manifest: The set with the changes so far. It can be read like any version.
    """

    def __init__(self, root: Location, base: Manifest) -> None:
        self.root, self.base = root, base
        self._manifest = base
        self._steps: list[Change] = []
        self._applied = 0

    @property
    def manifest(self) -> Manifest:
        for step in self._steps[self._applied :]:
            before = self._manifest
            self._manifest = replace(
                apply_step(self.root, before, before, before, step), version=before.version
            )
        self._applied = len(self._steps)
        return self._manifest

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def add(self, change: Change) -> None:
        self._steps.append(change)

    def commit(self, command: str, summary: dict[str, Any]) -> Manifest:
        """Make the version, unless nothing has changed. Returns the newest."""
        if not self._steps:
            return publish(self.root)
        first, *later = self._steps
        return commit(self.root, self.base, replace(first, command=command, summary=summary, then=later))
