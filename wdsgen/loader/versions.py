"""Keeping the ranks of a job on one version of each set, though they open it a moment apart."""

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from wdsgen.format.paths import version_name
from wdsgen.format.versions import read_manifest, require_kept
from wdsgen.plan.hashing import derive
from wdsgen.read.table import Table
from wdsgen.runtime.errors import MissingError, warn
from wdsgen.runtime.ranks import shared_store

_RECENT_SECONDS = 600
"""Ranks are taken to open a set within this time of each other."""

_openings: Counter[str] = Counter()
"""How many Loaders this process has opened on each split. Ranks match their Loaders by this count."""


def at_version(table: Table, version: int) -> Table:
    """The table of the same split and `where`, at another version of the set."""
    if version == table.manifest.version:
        return table
    return Table(
        table.root,
        read_manifest(table.root, version),
        table.name,
        table.cache,
        table.select,
        table.schema.resolution,
    )


@contextmanager
def naming_lost_versions(tables: Sequence[Table]) -> Iterator[None]:
    """Where a file is missing because its version has been deleted, say that."""
    try:
        yield
    # Not `except MissingError`: if Python exits in mid-epoch, this module's globals may be gone by now.
    except Exception as error:
        if isinstance(error, MissingError):
            for table in tables:
                require_kept(table.root, table.manifest)
        raise


class VersionAgreement:
    """Brings one Loader to the versions that the other ranks have opened.

    Args:
        is_settled: For each set, whether its version is fixed already, as by `Dataset(version=...)`.
    """

    def __init__(self, is_settled: Sequence[bool]) -> None:
        self._is_settled = list(is_settled)

    def settled(self) -> "VersionAgreement":
        return VersionAgreement([True] * len(self._is_settled))

    def agree(self, tables: Sequence[Table]) -> list[Table] | None:
        """Take the versions of whichever rank came first. Returns the new tables, or None if none changed."""
        if all(self._is_settled) or (store := shared_store()) is None:
            return None
        agreed = []
        for table, is_settled in zip(tables, self._is_settled, strict=True):
            version = table.manifest.version
            if not is_settled:
                name = f"{derive(ascii(str(table.root)), table.name):x}"
                _openings[name] += 1
                key = f"wdsgen/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_openings[name]}"
                version = int(store.compare_set(key, "", str(version)))
            if version != table.manifest.version:
                warn(
                    f"This rank opened version {table.manifest.version} of {table.root}, and another rank "
                    f"version {version}. All of them train on version {version}."
                )
            agreed.append(at_version(table, version))
        self._is_settled = [True] * len(tables)
        return None if agreed == list(tables) else agreed

    def warn_if_unsettled(self, tables: Sequence[Table]) -> None:
        """Without torch.distributed, ranks cannot compare versions, so warn if a version is very new."""
        for table, is_settled in zip(tables, self._is_settled, strict=True):
            manifest = table.manifest
            if is_settled or table.split.changed == manifest.written[table.name]:
                continue
            committed = (table.root / version_name(table.split.changed)).modified()
            if committed is None or time.time() - committed < _RECENT_SECONDS:
                warn(
                    f"{table.root} has just changed, to version {manifest.version}, so other ranks may have "
                    "opened an earlier one. Initialise torch.distributed, through which they agree, "
                    "or give all ranks the same Dataset(url, version=...)."
                )
        self._is_settled = [True] * len(tables)
