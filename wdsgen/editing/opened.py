"""A set as a change finds it, and the report of what the change made of it."""

import time
from collections import Counter
from collections.abc import Mapping

import numpy as np

from wdsgen.format.change import Change
from wdsgen.format.commit import commit
from wdsgen.format.manifest import Manifest
from wdsgen.format.removed import write_removed
from wdsgen.format.sidefiles import SideFile
from wdsgen.format.versions import read_manifest
from wdsgen.jobs.report import Report, report_of
from wdsgen.read.columns import Where, selection
from wdsgen.read.expression import parse_where
from wdsgen.read.table import Table
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url


class OpenedSet:
    """One version of a set, by default the newest, which a change starts from.

    Attributes:
        counts: Goes into the report.
    """

    def __init__(self, url: Url, storage_options: Options, version: int | None = None) -> None:
        self._started = time.monotonic()
        self.root = Confined(url, storage_options)
        self.manifest = read_manifest(self.root, version)
        self.counts: Counter[str] = Counter()

    def tables(self, split: str | None = None, where: Where | str | None = None) -> dict[str, Table]:
        """That split, or all, with the samples that pass `where`."""
        select = selection(parse_where(where) if isinstance(where, str) else where)
        names = self.manifest.splits if split is None else [split]
        return {name: Table(self.root, self.manifest, name, select=select) for name in names}

    def list_removed(self, rows: Mapping[Table, np.ndarray], folder: str) -> SideFile | None:
        """Write the list that keeps an update from bringing these rows back, if the set has a source."""
        has_source = "fingerprint" in self.manifest.provenance or self.manifest.foreign
        if not has_source or not any(map(len, rows.values())):
            return None
        keys = {table.name: table.catalog.arrow("key").take(own).to_pylist() for table, own in rows.items()}
        return write_removed(self.root, folder, ((split, key) for split in keys for key in keys[split]))

    def commit(self, change: Change) -> Manifest:
        return commit(self.root, self.manifest, change)

    def report(self, command: str, manifest: Manifest, changes: Mapping[str, int]) -> Report:
        counts, seconds = dict(sorted((+self.counts).items())), round(time.monotonic() - self._started, 2)
        return report_of(command, self.root, manifest, counts=counts, seconds=seconds, changes=dict(changes))
