"""`--update`: bringing a set in line with its source, in one version.

Three tests, each dearer than the last, keep work from being done twice. A chunk whose hash the set has is not
read. A sample whose content the set has is not written. A model does not run on an input that it has seen.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from wdsgen import __version__
from wdsgen.conversion.cutting import cut_jobs
from wdsgen.conversion.hashes import CHUNK, CHUNK_SAMPLES, CONTENT
from wdsgen.conversion.model_source import ModelSource, input_column
from wdsgen.conversion.update.reuse import Reuse, StoredRow
from wdsgen.conversion.update.worker import Found, Hashing, HashJob
from wdsgen.conversion.workspace import Workspace
from wdsgen.conversion.writing import Conversion, Selection, Written
from wdsgen.format.change import Change, Edit, SplitChange, adding_groups
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest, differing_models
from wdsgen.format.null import read_null, same_null
from wdsgen.format.publish import publish
from wdsgen.format.removed import read_removed, sample_hash
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress
from wdsgen.jobs.runner import WORTH_WORKERS, Runner
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError, announce
from wdsgen.write.destination import Destination
from wdsgen.write.index_writer import write_columns

_WORTH_A_VERSION = 1000
"""With fewer touched files than this and no other change, reading them again next time is cheap enough."""


class _StoredSplit:
    """One split of the set, and what the update finds out about its rows."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.chunks, self.chunk_samples = self.hashes(CHUNK), self.hashes(CHUNK_SAMPLES).astype(np.int32)
        self.is_restamped = np.zeros(table.split.rows, bool)
        self.is_doubtful = np.zeros(table.split.rows, bool)
        """The rows that came from the source, and are not known to be unchanged."""
        live = table.selected_rows()
        self.is_doubtful[live] = True
        if not self.chunks[live].all():  # of format 1, or else from a Writer, whose samples are left alone
            is_written = np.array([origin.startswith("sample ") for origin in table.catalog.column("origin")])
            self.is_doubtful &= (self.chunks != 0) | ~is_written
        self.from_source = int(self.is_doubtful.sum())

    def hashes(self, name: str) -> np.ndarray:
        """With 0 where a row has none."""
        return self.table.catalog.arrow(name).cast(pa.uint64()).fill_null(0).to_numpy().copy()

    @cached_property
    def contents(self) -> np.ndarray:
        return self.hashes(CONTENT)

    @cached_property
    def doubtful_keys(self) -> dict[str, int]:
        rows = np.flatnonzero(self.is_doubtful)
        return dict(zip(self.table.catalog.arrow("key").take(rows).to_pylist(), rows.tolist(), strict=True))

    def edits(self, folder: str) -> dict[str, Edit]:
        """Delete the rows that are still in doubt, and record the new chunk hashes of those that stay."""
        root, starts = self.table.root, self.table.catalog.starts
        edits: dict[str, Edit] = {}
        for fragment, start, stop in zip(self.table.fragments, starts, starts[1:], strict=False):
            own, groups = slice(start, stop), []
            if self.is_restamped[own].any():
                columns = {
                    CHUNK: pa.array(self.chunks[own]),
                    CHUNK_SAMPLES: pa.array(self.chunk_samples[own]),
                }
                groups.append(write_columns(root, folder, columns))
            rows = np.flatnonzero(self.is_doubtful[own])
            if groups or len(rows):
                edits[fragment.id] = partial(self._edit, adding_groups(root, fragment, groups), rows, folder)
        return edits

    def _edit(self, restamp: Edit, rows: np.ndarray, folder: str, fragment: Fragment) -> Fragment | None:
        restamped = restamp(fragment)
        return restamped.without(rows, self.table.root, folder) if restamped and len(rows) else restamped


class Update:
    """Works out what has changed as it is made, and changes no sample until `run`.

    Attributes:
        changes: How many samples are "added", "replaced", "removed" and "unchanged".
        samples: By split, how many the set will have.
    """

    def __init__(self, conversion: Conversion, destination: Destination, progress: Progress | None) -> None:
        self._conversion, self._destination, self._progress = conversion, destination, progress
        self._root, self._base = root, base = destination.root, destination.base
        if "fingerprint" not in base.provenance:
            raise WdsgenError(
                f"{root} was not made by convert or encode, so it has no source to follow. "
                "Add to it with Writer(append=True), or pass --overwrite to replace it."
            )
        if isinstance(conversion.source, ModelSource):
            conversion.source.remember(base, read_null(root, base))
        self._stored = {name: _StoredSplit(Table(root, base, name)) for name in base.splits}
        self._selection = Selection(tables={name: one.table for name, one in self._stored.items()})
        self._restores = conversion.settings.restore_removed and bool(base.removed)
        self._removed = set() if self._restores else read_removed(root, base)
        self._left_out = 0
        self._written: Counter[str] = Counter()
        self._model_runs: Counter[str] = Counter()
        self.changes = dict.fromkeys(("added", "replaced", "removed", "unchanged"), 0)

        name = digest(conversion.fingerprint, [split.lists for split in base.splits.values()], base.written)
        self._workspace = Workspace.named(root, f"update-{name[:16]}", conversion.splits)
        for number, records in self._compare(self._suspect_chunks()):
            self._sort_out(number, records)
        kept = {name: len(one.table) - int(one.is_doubtful.sum()) for name, one in self._stored.items()}
        self._selection.fitting = [name for name, count in kept.items() if count]
        self.samples = dict(Counter(kept) + self._written)
        before = sum(one.from_source for one in self._stored.values())
        gone = sum(int(one.is_doubtful.sum()) for one in self._stored.values())
        self.changes |= {"removed": gone - self.changes["replaced"], "unchanged": before - gone}
        self._announce()
        self._refuse_to_shrink(before, before - gone + self._written.total())

    def run(self) -> tuple[Manifest, int]:
        """Returns the set's version afterwards, and how many shards an earlier try had finished."""
        conversion, root, base = self._conversion, self._root, self._base
        folder = next(iter(self._workspace.folders.values()))
        written = conversion.write(self._workspace, self._progress, self._selection)
        is_redefined = self._redefines_fields(written)

        touched = sum(int(one.is_restamped.sum()) for one in self._stored.values())
        is_removing = any(one.is_doubtful.any() for one in self._stored.values())
        is_same = same_null(read_null(root, base), written.info.null) and not (is_redefined or self._restores)
        if is_same and not (written.fragments or is_removing or touched >= _WORTH_A_VERSION):
            written.runner.clean_up()
            return publish(root), 0

        splits = {name: SplitChange(folder, edits=one.edits(folder)) for name, one in self._stored.items()}
        for name, fragment in written.fragments.items():
            splits.setdefault(name, SplitChange(folder)).new.append(fragment)
        for name, added in written.info.added.items():
            splits.get(name, SplitChange(folder)).added.update(added)
        changed = {name: one for name, one in splits.items() if one.new or one.edits} or splits
        change = Change(f"{conversion.command} --update", changed, class_count=written.builder.class_count)
        change.replaced, change.is_exclusive = conversion.set_values(written, root, folder), is_redefined
        if self._restores:
            change.replaced["removed"] = []
        change.summary = {name: self.changes[name] for name in ("added", "replaced", "removed")}
        manifest = self._destination.commit(change)
        written.runner.clean_up()
        return manifest, written.runner.reused_shards

    def _suspect_chunks(self) -> list[int]:
        """The chunks that must be read. The rows of all others are no longer in doubt."""
        stored = list(self._stored.values())
        hashes = np.concatenate([one.chunks[one.is_doubtful] for one in stored])
        sizes = np.concatenate([one.chunk_samples[one.is_doubtful] for one in stored])
        known, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
        current = np.array(self._conversion.hashes, np.uint64)
        is_unchanged = np.isin(current, known[counts == sizes[firsts]])
        for one in stored:
            one.is_doubtful &= ~np.isin(one.chunks, current[is_unchanged])
        return np.flatnonzero(~is_unchanged).tolist()

    def _compare(self, numbers: list[int]) -> Iterator[tuple[int, list[Found]]]:
        """Each of these chunks' records."""
        conversion, settings = self._conversion, self._conversion.settings
        cut = list(cut_jobs([conversion.chunks[number] for number in numbers], settings))
        jobs = [
            HashJob(run, digest(__version__, [conversion.hashes[numbers[i]] for i in own]))
            for run, own in cut
        ]
        is_worth_resuming = sum(job.size for job in jobs) >= WORTH_WORKERS and not settings.dry_run
        folder = f"{self._workspace.receipts}/hashes" if is_worth_resuming else None
        hashing = Hashing(conversion.source, settings, conversion.content_basis)
        placement = settings.placement(least_size=WORTH_WORKERS)._replace(ray_gpus=None)
        with Runner(hashing, self._root, placement, tolerance=settings.tolerance) as runner:
            receipts = runner.run(jobs, folder, self._progress if is_worth_resuming else None)
            for (_, own), receipt in zip(cut, receipts, strict=True):
                by_chunk: dict[int, list[Found]] = {}
                for record in map(Found.from_json, receipt.result):
                    by_chunk.setdefault(numbers[own[record.position.chunk]], []).append(record)
                yield from by_chunk.items()

    def _sort_out(self, number: int, records: list[Found]) -> None:
        """Decide for each record of a chunk whether its stored rows stay, or it is written."""
        count = sum(len(record.keys) or 1 for record in records)
        records = list(self._without_removed(records))
        rows = [self._stored_rows(record) for record in records]
        is_same = [self._is_same(record, own) for record, own in zip(records, rows, strict=True)]
        # A group's samples must lie together, so one that is new or changed takes the rest along.
        moving = {record.group for record, same in zip(records, is_same, strict=True) if not same} - {None}
        for record, own, same in zip(records, rows, is_same, strict=True):
            if same and record.group not in moving:
                stored = self._stored[record.split]
                stamp = self._conversion.hashes[number]
                stored.is_restamped[own] = (stored.chunks[own] != stamp) | (
                    stored.chunk_samples[own] != count
                )
                stored.is_doubtful[own], stored.chunks[own], stored.chunk_samples[own] = False, stamp, count
                continue
            inputs = record.inputs or {}
            outputs = {role: row for role, one in inputs.items() if (row := self._outputs.get((role, one)))}
            reuse = Reuse((record.split, own[0]) if own else None, outputs)
            self._selection.wanted.setdefault(number, {})[record.position.row] = reuse
            self._selection.chunk_samples[number] = count
            self._written[record.split] += len(record.keys)
            self._model_runs.update({role: role not in outputs for role in inputs})
            self.changes["replaced"] += len(own)
            self.changes["added"] += len(record.keys) - len(own)

    def _without_removed(self, records: list[Found]) -> Iterator[Found]:
        for record in records:
            keys = [key for key in record.keys if sample_hash(record.split, key) not in self._removed]
            self._left_out += len(record.keys) - len(keys)
            if keys or not record.keys:
                yield record._replace(keys=keys)

    def _stored_rows(self, record: Found) -> list[int]:
        known = self._stored[record.split].doubtful_keys if record.split in self._stored else {}
        return [known[key] for key in record.keys if key in known]

    def _is_same(self, record: Found, rows: list[int]) -> bool:
        if not rows or len(rows) != len(record.keys):
            return False
        return bool((self._stored[record.split].contents[rows] == record.content).all())

    @cached_property
    def _outputs(self) -> dict[tuple[str, int], StoredRow]:
        """For each model and input hash, a stored sample that has the output."""
        outputs: dict[tuple[str, int], StoredRow] = {}
        for name, stored in self._stored.items():
            table = stored.table
            rows = table.selected_rows()
            for role, about in self._base.models.items():
                # What `add` has replaced is no longer the model's output.
                if about.get("fields") and not table.split.added.keys() & set(about["fields"]):
                    hashes = stored.hashes(input_column(role))[rows].tolist()
                    outputs |= {
                        (role, one): (name, row) for one, row in zip(hashes, rows.tolist(), strict=True)
                    }
        return outputs

    def _announce(self) -> None:
        added, replaced, removed, unchanged = self.changes.values()
        runs = "".join(
            f" The {role.replace('_', ' ')} runs on {counted(int(count), 'sample')}."
            for role, count in self._model_runs.items()
        )
        if self._left_out:
            runs += (
                f" {self._left_out:,} that were removed by hand stay out, unless you pass --restore-removed."
            )
        announce(
            f"Update of {self._root}: {added:,} to add, {replaced:,} to replace, {removed:,} to remove, "
            f"{unchanged:,} unchanged.{runs}"
        )

    def _refuse_to_shrink(self, before: int, after: int) -> None:
        if 2 * after < before and not self._conversion.settings.allow_shrink:
            raise WdsgenError(
                f"{self._conversion.source.root} has {counted(after, 'sample')}, and the set has "
                f"{before:,} from it. Is a disk not mounted, or a copy not finished? "
                "If they are really gone, pass --allow-shrink."
            )

    def _redefines_fields(self, written: Written) -> bool:
        """Whether classes or models have changed, which appended samples cannot follow."""
        base, info = self._base, written.info
        known = base.classes or []
        is_relabelled = (info.classes or [])[: len(known)] != known
        is_rescaled = (info.latent_scale, info.latent_shift) != (base.latent_scale, base.latent_shift)
        is_redefined = is_relabelled or is_rescaled or bool(differing_models(base.models, info.models))
        others = sum(len(one.table) - one.from_source for one in self._stored.values())
        if is_redefined and others:
            raise WdsgenError(
                f"This update changes the classes or the models of {self._root}, and {others:,} of its "
                "samples were appended by a Writer and cannot follow. Remove them first, or make another set."
            )
        return is_redefined
