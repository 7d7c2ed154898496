"""Which version of each set a Loader reads. Ranks agree on that, though they look a moment apart."""

import os
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from wdsgen.format.paths import version_name
from wdsgen.format.versions import newest_since, require_kept
from wdsgen.plan.hashing import derive
from wdsgen.plan.ranges import Ranges
from wdsgen.read.lineage import lineage
from wdsgen.read.pending import Pending
from wdsgen.read.shared import manifest_of, once, opening_together
from wdsgen.read.table import Table
from wdsgen.runtime.errors import MissingError, WdsgenError, warn
from wdsgen.runtime.ranks import shared_store

_RECENT_SECONDS = 600
"""Ranks are taken to open a set within this time of each other."""

_openings: Counter[str] = Counter()
"""How often this process has asked about each split, for each purpose. Ranks match their questions by it."""


def at_version(table: Table, version: int) -> Table:
    """The table of the same split and `where`, at another version of the set."""
    return table if version == table.manifest.version else table.at(version)


def without_removed(table: Table, version: int) -> Table:
    """The table less the samples that this later version lacks, in place of what `table.less` lacks."""
    if version == (table.less or table.manifest.version):
        return table
    later = manifest_of(table.root, version)
    if table.less:
        is_outdated = later.erasures > table.manifest.erasures
        table = table.reopened() if is_outdated else table.at(table.manifest.version)
    table = without_erased(table, version)
    if table.name not in later.splits:
        return table.without(Ranges.below(table.split.rows), version)
    if later.splits[table.name].changed <= table.manifest.version:
        return table
    gone = once((table.shared, version), lambda: lineage(table, table.whole(version)).gone)
    return table.without(gone, version)


def without_erased(table: Table, version: int) -> Table:
    """The table less the samples that had been erased when this later version was made."""
    if version <= table.manifest.version:
        return table
    erasures = manifest_of(table.root, version).erasures
    if erasures == table.manifest.erasures:
        return table
    erased = table.whole(table.manifest.version).shared.erased_rows()
    return table.without(Ranges.each(np.sort(erased[erased[:, 1] <= erasures, 0])), table.less)


def newest_complete(table: Table, newest: int) -> Table:
    """The last version up to `newest` in which nothing is pending, less the samples removed since."""
    latest = at_version(table, newest)
    for version in range(newest, latest.manifest.oldest - 1, -1):
        if table.name not in manifest_of(table.root, version).splits:
            break
        if not Pending([found := at_version(latest, version)]).counts:
            return without_removed(found, newest)
    return latest  # whose reader refuses the pending values, with the cure


def described(table: Table) -> dict[str, Any]:
    """What a saved state keeps of a set: all that `as_described` needs, and a hash of the result."""
    description = {
        "version": table.manifest.version,
        "data": table.whole_fingerprint[:6] + table.fingerprint[:8],
    }
    if table.select:  # which cannot be asked again about a sample that is erased later
        description["sketch"] = b64encode(table.sketch).decode()
    return description | ({"less": table.less} if table.less else {})


def newest_versions(tables: Sequence[Table], has_ranks: bool, purpose: str) -> list[int]:
    """Each set's newest version, as the first rank to ask for this purpose has found it."""
    found: dict[str, int] = {}
    for table in tables:
        if table.root.url not in found:
            version = newest_since(table.root, table.manifest).version
            found[table.root.url] = _agreed(table, purpose, version) if has_ranks else version
    return [found[table.root.url] for table in tables]


def _agreed(table: Table, purpose: str, version: int) -> int:
    """Without torch.distributed, this rank's own version."""
    if (store := shared_store()) is None:
        return version
    name = f"{derive(ascii(str(table.root)), table.name, purpose):x}"
    _openings[name] += 1
    key = f"wdsgen/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}/{_openings[name]}"
    return int(store.compare_set(key, "", str(version)))


def _as_first_opened(table: Table) -> Table:
    version = _agreed(table, "open", table.manifest.version)
    if (
        version < table.manifest.version
        and manifest_of(table.root, version).erasures < table.manifest.erasures
    ):
        raise WdsgenError(
            f"Samples were erased from {table.root} while the ranks were opening it, so they would not have "
            "the same steps. Start the job again."
        )
    if version != table.manifest.version:
        warn(
            f"This rank opened version {table.manifest.version} of {table.root}, and another rank "
            f"version {version}. All of them train on version {version}."
        )
    return at_version(table, version)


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
        if all(self._is_settled) or shared_store() is None:
            return None
        with opening_together():
            pairs = zip(tables, self._is_settled, strict=True)
            agreed = [table if is_settled else _as_first_opened(table) for table, is_settled in pairs]
        self._is_settled = [True] * len(tables)
        return None if agreed == list(tables) else agreed

    def warn_if_unsettled(self, tables: Sequence[Table]) -> None:
        """Without torch.distributed, ranks cannot compare versions, so warn if a version is very new."""
        asked = set()
        for table, is_settled in zip(tables, self._is_settled, strict=True):
            manifest = table.manifest
            if is_settled or table.split.changed == manifest.written[table.name]:
                continue
            if table.shared in asked:
                continue
            asked.add(table.shared)
            committed = (table.root / version_name(table.split.changed)).modified()
            if committed is None or time.time() - committed < _RECENT_SECONDS:
                warn(
                    f"{table.root} has just changed, to version {manifest.version}, so other ranks may have "
                    "opened an earlier one. Initialise torch.distributed, through which they agree, "
                    "or give all ranks the same Dataset(url, version=...)."
                )
        self._is_settled = [True] * len(tables)
