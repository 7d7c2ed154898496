"""`--update`: bringing a set in line with its source, in one version.

Three tests, each dearer than the last, keep work from being done twice. A chunk whose hash the set has is not
read. A sample whose content the set has is not written. A model does not run on an input that it has seen.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from wdsgen import __version__
from wdsgen.conversion.cutting import cut_jobs
from wdsgen.conversion.model_source import ModelSource, input_column
from wdsgen.conversion.update.placing import Placing
from wdsgen.conversion.update.reuse import Reuse, RowPlan, StoredRow
from wdsgen.conversion.update.stored import StoredSplit
from wdsgen.conversion.update.worker import Found, Hashing, HashJob
from wdsgen.conversion.workspace import Workspace
from wdsgen.conversion.writing import OWN_NULL, Conversion, Selection, Written
from wdsgen.format.catalog import Catalog
from wdsgen.format.change import Change, SplitChange
from wdsgen.format.draft import Draft
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import differing_models
from wdsgen.format.null import read_null, same_null
from wdsgen.format.producers import MODEL
from wdsgen.format.removed import read_removed
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress
from wdsgen.jobs.runner import WORTH_WORKERS, Runner
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError, announce
from wdsgen.sources.base import SetInfo
from wdsgen.write.destination import Destination

_WORTH_A_VERSION = 1000
"""With fewer touched files than this and no other change, reading them again next time is cheap enough."""


class Update:
    """Works out what has changed as it is made, and changes no sample until `stage`.

    Attributes:
        changes: How many samples are "added", "replaced", "removed" and "unchanged".
        samples: By split, how many the set will have.
    """

    def __init__(self, conversion: Conversion, destination: Destination, progress: Progress | None) -> None:
        self._conversion, self._progress = conversion, progress
        self._root, self._base = root, base = destination.root, destination.base
        if "fingerprint" not in base.provenance:
            raise WdsgenError(
                f"{root} was not made by convert or encode, so it has no source to follow. "
                "Add to it with Writer(append=True), or pass --overwrite to replace it."
            )
        if isinstance(conversion.source, ModelSource):
            conversion.source.remember(base, read_null(root, base))
        self._stored = {name: StoredSplit(Table(root, base, name)) for name in base.splits}
        self._selection = Selection(tables={name: one.table for name, one in self._stored.items()})
        self._restores = conversion.settings.restore_removed and bool(base.removed)
        self._written: Counter[str] = Counter()
        self._model_runs: Counter[str] = Counter()
        self.changes = dict.fromkeys(("added", "replaced", "removed", "unchanged"), 0)

        name = digest(conversion.fingerprint, [split.lists for split in base.splits.values()], base.written)
        self._workspace = Workspace.named(root, f"update-{name[:16]}", {*conversion.splits, *base.splits})
        by_chunk = dict(sorted(self._compare(self._suspect_chunks())))
        names = ("split", *conversion.source.split_options)
        earlier = base.provenance.get("options", {})
        self._keeps_deal = all(earlier.get(name) == conversion.options.get(name) for name in names)
        self._placing = Placing(
            self._selection.tables,
            {name: np.flatnonzero(one.is_doubtful) for name, one in self._stored.items()},
            read_removed(root, base),
            keeps_deal=self._keeps_deal,
            restores=self._restores,
        )
        plans = self._placing.plans([one for records in by_chunk.values() for one in records if one.keys])
        for number, records in by_chunk.items():
            self._sort_out(number, records, [next(plans) if one.keys else None for one in records])
        kept = {name: len(one.table) - int(one.is_doubtful.sum()) for name, one in self._stored.items()}
        self._selection.fitting = [name for name, count in kept.items() if count]
        self.samples = dict(Counter(kept) + self._written)
        before = sum(one.from_source for one in self._stored.values())
        gone = sum(int(one.is_doubtful.sum()) for one in self._stored.values())
        self.changes |= {"removed": gone - self.changes["replaced"], "unchanged": before - gone}
        self._announce()
        self._refuse_to_shrink(before, before - gone + self._written.total())

    def stage(self, draft: Draft) -> Runner:
        """Write what has changed, and add it to the next version. Returns the runner that did the work."""
        conversion, root, base = self._conversion, self._root, self._base
        folder = next(iter(self._workspace.folders.values()))
        written = conversion.write(self._workspace, self._progress, self._selection)
        written.info = self._with_own_models(written.info)
        is_redefined = self._redefines_fields(written)

        touched = sum(int(one.is_restamped.sum()) for one in self._stored.values())
        is_moving = any(one.is_doubtful.any() or one.origins for one in self._stored.values())
        is_same = same_null(read_null(root, base), written.info.null) and self._keeps_deal
        if is_same and not (
            is_redefined or self._restores or written.fragments or is_moving or touched >= _WORTH_A_VERSION
        ):
            return written.runner

        splits = {name: SplitChange(folder, edits=one.edits(folder)) for name, one in self._stored.items()}
        for name, fragment in written.fragments.items():
            splits.setdefault(name, SplitChange(folder)).new.append(
                self._without_gaps(name, fragment, folder)
            )
            splits[name].added = {
                key: one for split in base.splits.values() for key, one in split.added.items()
            }
            splits[name].added |= base.splits[name].added if name in base.splits else {}
            splits[name].is_planned_anew = self._resizes(name, fragment)
        for name, added in written.info.added.items():
            splits.get(name, SplitChange(folder)).added.update(added)
        changed = {name: one for name, one in splits.items() if one.new or one.edits} or splits
        change = Change(f"{conversion.command} --update", changed, class_count=written.builder.class_count)
        change.replaced, change.is_exclusive = conversion.set_values(written, root, folder), is_redefined
        inherited = change.replaced.pop("producers")
        change.producers = {key: one for key, one in inherited.items() if key not in base.producers}
        change.moves_rows = bool(self.changes["replaced"])
        if base.provenance.get(OWN_NULL):
            change.replaced["provenance"][OWN_NULL] = True
        if self._restores:
            change.replaced["removed"], change.is_exclusive = [], True
        draft.add(change)
        return written.runner

    def _with_own_models(self, info: SetInfo) -> SetInfo:
        """The source's info, with what was given to the set itself: a null, and models that ran in place."""
        base = self._base
        roles = {one.name for one in base.producers.values() if one.kind == MODEL} - info.models.keys()
        info = replace(info, models={role: base.models[role] for role in sorted(roles)} | info.models)
        if "vae" in roles:
            info = replace(info, latent_scale=base.latent_scale, latent_shift=base.latent_shift)
        is_sets = "text_encoder" in roles or base.provenance.get(OWN_NULL) or not (info.null or info.models)
        return (
            replace(info, null=read_null(self._root, base)) if is_sets and not self._conversion.null else info
        )

    def _resizes(self, name: str, fragment: Fragment) -> bool:
        """Whether other options or models have more than doubled or halved the size of a split's samples."""
        split = self._base.splits.get(name)
        if not split or self._conversion.options == self._base.provenance.get("options"):
            return False
        before = split.planned_as.sample_bytes if split.planned_as else split.size / split.rows
        return not 0.5 < sum(one.size for one in fragment.shards) / fragment.rows / before < 2

    def _without_gaps(self, split: str, fragment: Fragment, folder: str) -> Fragment:
        """Delete the rows of stacked records that only keep the other rows' numbers as they were."""
        plans = [one for records in self._selection.wanted.values() for one in records.values()]
        gaps = [row.key for one in plans if one.split == split for row in one.rows if row.is_left_out]
        if not gaps:
            return fragment
        rows = np.flatnonzero(np.isin(Catalog(self._root, [fragment]).column("key"), gaps))
        return (len(rows) and fragment.without(rows, self._root, folder)) or fragment

    def _suspect_chunks(self) -> list[int]:
        """The chunks that must be read. The rows of all others are no longer in doubt."""
        stored = list(self._stored.values())
        hashes = np.concatenate([one.chunks[one.is_doubtful & ~one.is_due] for one in stored])
        sizes = np.concatenate([one.chunk_samples[one.is_doubtful & ~one.is_due] for one in stored])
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

    def _sort_out(self, number: int, records: list[Found], plans: list[Reuse | None]) -> None:
        """Decide for each record of a chunk whether its stored rows stay, or it is written."""
        count, stamp = sum(len(record.keys) or 1 for record in records), self._conversion.hashes[number]
        planned = [
            (record, plan, self._is_same(record, plan))
            for record, plan in zip(records, plans, strict=True)
            if plan
        ]
        # A group's samples must lie together, so one that is new or changed takes the rest along.
        moving = {record.group for record, _, is_same in planned if not is_same} - {None}
        for record, plan, is_same in planned:
            stored = [(row.replaces, row.source_row) for row in plan.live if row.replaces]
            if is_same and record.group not in moving:
                for (split, row), source_row in stored:
                    self._stored[split].keep(row, record.origins[source_row], stamp, count)
                continue
            inputs = record.inputs or {}
            outputs = {
                role: place for role, one in inputs.items() if (place := self._outputs.get((role, one)))
            }
            rows = tuple(self._with_places(row, plan.split) for row in plan.rows)
            self._want(number, record, plan._replace(rows=rows, outputs=outputs), count)
            self._written[plan.split] += len(plan.live)
            self._model_runs.update({role: role not in outputs for role in inputs})
            self.changes["replaced"] += len(stored)
            self.changes["added"] += len(plan.live) - len(stored)
        for record in records:
            if not record.keys:  # it is unusable, which the writing then lists
                self._want(
                    number,
                    record,
                    Reuse("", record.split, (RowPlan("", 0, None, False),), {}, None, False),
                    count,
                )

    def _with_places(self, row: RowPlan, split: str) -> RowPlan:
        if not row.replaces or row.replaces[0] != split:
            return row
        return row._replace(places=self._stored[split].places_of(row.replaces[1]))

    def _want(self, number: int, record: Found, plan: Reuse, count: int) -> None:
        self._selection.wanted.setdefault(number, {})[record.position.row] = plan
        self._selection.chunk_samples[number] = count

    def _is_same(self, record: Found, plan: Reuse) -> bool:
        for row in plan.live:
            if not row.replaces or row.replaces[0] != plan.split:
                return False
            stored, number = self._stored[plan.split], row.replaces[1]
            if stored.contents[number] != record.content or stored.is_due[number]:
                return False
        return True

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
        if left_out := self._placing.left_out:
            runs += f" {left_out:,} that were removed by hand stay out, unless you pass --restore-removed."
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
