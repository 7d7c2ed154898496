"""The one way in which samples get values, whoever makes them: run jobs, mark what follows, stage it."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.variants import is_caption_variant
from wdsgen.conversion.identity import subject_key
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.column_groups import NewGroups
from wdsgen.editing.add.marking import mark
from wdsgen.editing.add.values import check_names
from wdsgen.editing.add.worker import Adding, AddJob, Maker
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import Choice
from wdsgen.format.change import Change, SplitChange
from wdsgen.format.paths import WORK, private_folder
from wdsgen.format.producers import MODEL, Producer
from wdsgen.jobs.pools import Placement
from wdsgen.jobs.report import Progress
from wdsgen.jobs.runner import Part, Runner
from wdsgen.read.table import Table


class Addition:
    """New values for the selected samples of some splits.

    Attributes:
        groups: By split, what has been collected so far.
    """

    def __init__(self, opened: OpenedSet, tables: Mapping[str, Table], progress: Progress | None) -> None:
        self._opened, self.tables, self._progress = opened, tables, progress
        self.folder = private_folder()
        self.groups = {name: NewGroups(table, self.folder) for name, table in tables.items()}

    @property
    def names(self) -> list[str]:
        """The names of the values so far."""
        return list(dict.fromkeys(name for one in self.groups.values() for name in one.written))

    def run(
        self,
        maker: Maker,
        jobs: Sequence[AddJob],
        basis: str | None,
        placement: Placement,
        *,
        part: Part | None = None,
        dtype: str | None = None,
        ask: Callable[[Adding], Any] | None = None,
    ) -> Any:
        """Collect the jobs' values.

        Args:
            basis: A hash of all that decides the values, by which a rerun finds its work. None keeps no work.
            ask: Is called in a worker first. Its answer is returned.
        """
        opened = self._opened
        adding = Adding(opened.tables(), maker, self.folder, dtype)
        with Runner(adding, opened.root, placement, most_jobs=len(jobs) if ask else None) as runner:
            answer = runner.ask(ask) if ask else None
            receipts = runner.run(jobs, basis and f"{WORK}/add-{basis[:16]}", self._progress, part)
            for job, receipt in zip(jobs, receipts, strict=True):
                self.groups[job.split].add(job.fragment, receipt)
                opened.counts.update(receipt.counts)
        opened.runners.append(runner)
        return answer

    def stage(
        self,
        makers: Mapping[str, Producer],
        due: Mapping[str, Mapping[str, np.ndarray]] | None = None,
        replaced: Mapping[str, Any] | None = None,
        *,
        is_new: bool = False,
    ) -> int:
        """Add the values to the next version. Returns how many samples got one.

        Args:
            makers: The producers of the values, by key. With none, they are a person's.
            due: By split and by a producer's key, the rows that it was run for. By default, all.
            replaced: Values of the manifest to set too.
            is_new: The set is to record the producers, as it does without `due`.
        """
        splits, changed, names = {}, 0, self.names
        reads = {key for one in makers.values() for key in one.inputs}
        by_models = any(one.kind == MODEL for one in makers.values())
        earlier = self._opened.manifest.producers
        others = [
            earlier[key] for key in makers if key in earlier and earlier[key].identity != makers[key].identity
        ]
        dropped = {name for one in others if by_models for name in one.outputs}
        for split, groups in self.groups.items():
            table, written = groups.table, groups.written
            if not by_models:
                check_names(table, groups.scores, groups.checksums.keys() - {"meta"})
            changed += int(np.logical_or.reduce(list(written.values())).sum())
            added = {name: _inputs(table, name, groups.scores, makers) for name in written}
            if by_models:  # its fields are no addition to a set that was encoded as it was written
                stored = {key for key in table.schema.member_names if key not in table.split.added}
                added = {
                    key: added.get(key, [])
                    for key in groups.keys
                    if key not in stored and not is_caption_variant(key)
                }
            mark(groups, makers, due[split] if due else {})
            if edits := groups.edits(reads, dropped):
                splits[split] = SplitChange(self.folder, edits=edits, added=added)
        if splits:
            counts = [one.class_count for one in self.groups.values() if one.class_count is not None]
            change = Change(
                "add", splits, replaced=dict(replaced or {}), class_count=max(counts, default=None)
            )
            change.writes, change.names_rows = names, True
            if is_new or not due:
                change.producers = {key: self._widened(key, one) for key, one in makers.items()}
            self._opened.draft.add(change)
        return changed

    def _widened(self, key: str, producer: Producer) -> Producer:
        """The same producer, run again on other samples, is from then on for those of both runs."""
        earlier = self._opened.manifest.producers.get(key)
        if not earlier or earlier.identity != producer.identity:
            return producer
        scope = {}
        for split in dict.fromkeys([*earlier.scope, *producer.scope]):
            conditions = [one.condition(split) for one in (earlier, producer)]
            texts = list(dict.fromkeys(text for text in conditions if text is not None))
            scope[split] = " or ".join(f"({text})" for text in texts) if all(texts) else ""
        return replace(producer, scope=scope)


def _inputs(table: Table, name: str, scores: Collection[str], makers: Mapping[str, Producer]) -> list[str]:
    """For `Split.added`. A person's score is taken to describe the picture."""
    for producer in makers.values():
        if name in producer.outputs:
            return producer.inputs
    subject = subject_key(table.schema.fields)
    return table.split.added.get(name, [subject] if name in scores and subject else [])


def scope_of(choice: Choice) -> dict[str, str]:
    """A producer's scope. A set cannot keep a function, so samples that come later are not in its scope."""
    return {} if callable(choice.where) else {choice.split or "*": choice.where or ""}


def placement_of(settings: Settings) -> Placement:
    """By default the work runs here, where a function may be a lambda and its model is loaded already."""
    if not (settings.workers or settings.ray):
        return Placement(least_size=sys.maxsize)
    import torch

    return settings.placement(runs_models=bool(settings.ray) or torch.cuda.device_count() > 0)
