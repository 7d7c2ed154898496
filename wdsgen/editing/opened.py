"""A set as a change finds it, and the report of what the change made of it."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.conversion.identity import identities
from wdsgen.format.change import Change
from wdsgen.format.commit import commit
from wdsgen.format.draft import Draft
from wdsgen.format.locations import Access
from wdsgen.format.manifest import Manifest
from wdsgen.format.removed import write_removed
from wdsgen.format.sidefiles import SideFile
from wdsgen.format.versions import read_manifest
from wdsgen.jobs.report import Report, report_of, with_pending
from wdsgen.jobs.runner import Runner
from wdsgen.read.columns import Where, selection
from wdsgen.read.expression import parse_where
from wdsgen.read.table import Table
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Location, Options, Url


class OpenedSet:
    """One version of a set, by default the newest, which a change starts from.

    Attributes:
        draft: The next version.
        counts: Goes into the report.
        runners: Those whose work is in the draft. Their receipts are deleted after the commit.
        access: In what order the change reads samples.
    """

    def __init__(self, url: Url | Location, storage_options: Options, version: int | None = None) -> None:
        self._started = time.monotonic()
        self.root = Confined(url, storage_options)
        self.draft = Draft(self.root, read_manifest(self.root, version))
        self.counts: Counter[str] = Counter()
        self.runners: list[Runner] = []
        self.access = Access()

    @classmethod
    def of_draft(cls, draft: Draft) -> "OpenedSet":
        opened = cls(draft.root, None, draft.base.version)
        opened.draft = draft
        return opened

    @property
    def manifest(self) -> Manifest:
        """The set with the draft's changes so far."""
        return self.draft.manifest

    def tables(self, split: str | None = None, where: Where | str | None = None) -> dict[str, Table]:
        """That split, or all, with the samples that pass `where`."""
        select = selection(parse_where(where) if isinstance(where, str) else where)
        names = self.manifest.splits if split is None else [split]
        tables = {name: Table(self.root, self.manifest, name, select=select) for name in names}
        for table in tables.values():
            table.expect(self.access)
        return tables

    def list_removed(self, rows: Mapping[Table, np.ndarray], folder: str) -> SideFile | None:
        """Write the list that keeps an update from bringing these rows back, if the set has a source."""
        has_source = "fingerprint" in self.manifest.provenance or self.manifest.foreign
        if not has_source or not any(map(len, rows.values())):
            return None
        return write_removed(self.root, folder, pa.concat_tables(identities(*one) for one in rows.items()))

    def commit(self, change: Change) -> Manifest:
        return commit(self.root, self.draft.base, change)

    def finish(
        self, command: str, changes: Mapping[str, int], summary: Mapping[str, Any] | None = None
    ) -> Report:
        """Commit the draft, and tell what is pending now. `summary` is what else `history` should show."""
        manifest = self.draft.commit(command, {**(summary or {}), **changes})
        for runner in self.runners:
            runner.clean_up()
        report = self.report(command, manifest, changes)
        return with_pending(
            replace(report, reused=sum(one.reused for one in self.runners)), self.root, manifest
        )

    def dry_report(self, command: str, changes: Mapping[str, int]) -> Report:
        return replace(self.report(command, self.draft.base, changes), version=None)

    def report(self, command: str, manifest: Manifest, changes: Mapping[str, int]) -> Report:
        counts, seconds = dict(sorted((+self.counts).items())), round(time.monotonic() - self._started, 2)
        return report_of(command, self.root, manifest, counts=counts, seconds=seconds, changes=dict(changes))
