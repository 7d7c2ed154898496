"""`add`: new fields and scores for the samples that a set has."""

import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wdsgen.codecs.optional import targets
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.column_groups import NewGroups
from wdsgen.editing.add.cutting import function_jobs, table_jobs
from wdsgen.editing.add.tables import read_value_table
from wdsgen.editing.add.values import check_names
from wdsgen.editing.add.worker import Adding, AddJob, Function
from wdsgen.editing.matching import match
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import ADD, AddOptions, Choice
from wdsgen.format.change import Change
from wdsgen.format.paths import WORK, private_folder
from wdsgen.jobs.pools import Placement
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, Report
from wdsgen.jobs.runner import Runner
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.identity import callable_identity, callable_name
from wdsgen.runtime.options import take, takes
from wdsgen.stages.base import embedding_keys
from wdsgen.stages.decode.stage import decode
from wdsgen.storage.location import Location, Options, Url


@takes(ADD)
def add(
    url: Url,
    values: Url | Function,
    *,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Make a version in which samples have further values, or other ones. It writes only the new bytes.

    >>> add("set", lambda batch: {"brightness": batch["image"].float().mean((1, 2, 3))}, fields=["image"])

    A number becomes a score, which is a column of the index. Anything else becomes a field. A sample that is
    given None, or an empty cell, keeps what it had. After an interruption, the same call goes on.

    Args:
        values: A parquet, CSV or JSON Lines table with a row for each sample. Or a function that takes a
            batch as `decode` makes it, and returns a dict of names with one value for each sample.
    """
    choice, own = take(Choice, options), take(AddOptions, options)
    settings = Settings(workers=own.workers, **options)
    addition = _Addition(OpenedSet(url, storage_options), choice, settings, progress)
    if callable(values):
        if (settings.workers or 1) > 1 and settings.ray is None:
            _require_importable(values)
        decoding = {"size": own.size, "frames": own.frames, "fps": own.fps}
        return addition.call(values, own.fields, decoding, own.batch_size)
    if not isinstance(values, str | os.PathLike):
        raise WdsgenError(
            f"add takes a table's path or a function of batches, not a {type(values).__name__}."
        )
    return addition.join(Location(values, storage_options), own.on, own.fields)


class _Addition:
    def __init__(
        self, opened: OpenedSet, choice: Choice, settings: Settings, progress: Progress | None
    ) -> None:
        self._opened, self._settings, self._progress = opened, settings, progress
        self._tables, self._folder = opened.tables(choice.split, choice.where), private_folder()
        self._groups = {name: NewGroups(table, self._folder) for name, table in self._tables.items()}

    def join(self, location: Location, on: str, columns: Sequence[str] | None) -> Report:
        opened, jobs = self._opened, list[AddJob]()
        given = read_value_table(
            location, on, columns, self._settings.reading, opened.counts, self._tables.values()
        )
        matches, opened.counts["unmatched rows"] = match(self._tables, on, given.names, str(location))
        scores = {name: column.to_numpy() for name, column in given.scores.items()}
        for name, table in self._tables.items():
            check_names(table, scores, ())
            for score, values in scores.items():
                self._groups[name].add_scores(score, matches[name].rows, values[matches[name].entries])
            jobs += table_jobs(table, matches[name], given.fields)
        # A table does not say what its values came from. Most describe the picture.
        inputs = {
            name: sorted(targets(one.schema.fields) or {"latents"} & one.schema.fields.keys())
            for name, one in self._tables.items()
        }
        basis = digest(location.address, location.entry(), on, columns, self._settings.encoding)
        return self._finish(jobs, None, {}, inputs, basis)

    def call(
        self, function: Function, fields: Sequence[str] | None, options: dict[str, Any], batch_size: int
    ) -> Report:
        """`options` are for `decode`."""
        decoding, inputs, jobs = {}, {}, list[AddJob]()
        for name, table in self._tables.items():
            usual = map(decode(**options).options.batch_key, _usual_keys(table))
            decoder = decode(fields=usual if fields is None else fields, **options)
            keys = decoder.batch_keys(table)
            decoding[name] = decoder.bound([table], sorted(keys)).options
            stored = (
                key for key, field in table.schema.fields.items() if decoding[name].wants_field(field.name)
            )
            inputs[name] = sorted({*stored, *keys} - {"video"})
            jobs += function_jobs(table, decoding[name], keys, batch_size, self._opened.counts)
        basis = digest(callable_identity(function), fields, options, batch_size)
        return self._finish(jobs, function, decoding, inputs, basis)

    def _finish(
        self,
        jobs: list[AddJob],
        function: Function | None,
        decoding: Mapping[str, Any],
        inputs: Mapping[str, list[str]],
        basis: str,
    ) -> Report:
        opened = self._opened
        adding = Adding(opened.tables(), function, decoding, self._folder)
        with Runner(adding, opened.root, self._placement()) as runner:
            receipts = runner.run(jobs, f"{WORK}/add-{basis[:16]}", self._progress)
            for job, receipt in zip(jobs, receipts, strict=True):
                self._groups[job.split].add(job.fragment, receipt)
                opened.counts.update(receipt.counts)
        splits = {name: one.change(inputs[name]) for name, one in self._groups.items() if one.has_value.any()}
        changed = sum(int(one.has_value.sum()) for one in self._groups.values())
        opened.counts["samples given no value"] = sum(map(len, self._tables.values())) - changed
        manifest = opened.manifest
        if splits:
            names = list(dict.fromkeys(name for one in splits.values() for name in one.added))
            counts = [one.class_count for one in self._groups.values() if one.class_count is not None]
            summary = {"fields": names, "changed": changed}
            manifest = opened.commit(
                Change("add", splits, class_count=max(counts, default=None), summary=summary)
            )
            self._warn_of_embeddings()
        runner.clean_up()
        return replace(opened.report("add", manifest, {"changed": changed}), reused=runner.reused)

    def _placement(self) -> Placement:
        settings = self._settings
        if settings.workers or settings.ray:
            return settings.placement(runs_models=bool(settings.ray) or _has_gpu())
        # By default the function runs here, where it may be a lambda and its model is loaded already.
        return Placement(least_size=sys.maxsize)

    def _warn_of_embeddings(self) -> None:
        for name, one in self._groups.items():
            cached = [key for key in embedding_keys(self._tables[name].schema.fields) if key not in one.keys]
            if cached and "caption" in one.keys:
                warn(
                    f"The captions of {self._tables[name]} have changed, and its cached "
                    f"{' and '.join(cached)} are still those of the old ones. "
                    "Run `wdsgen encode` on this set to embed them."
                )


def _require_importable(function: Function) -> None:
    try:
        is_importable = b"__main__" not in pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        is_importable = False
    if not is_importable:
        raise WdsgenError(
            f"Worker processes cannot import {callable_name(function)}. "
            "Define it at the top of a module other than the main script, or leave out workers."
        )


def _usual_keys(table: Table) -> list[str]:
    """The table's fields, without those that an earlier `add` gave to only some of the selected samples."""
    partial = table.split.partial_keys.intersection(table.split.added)
    return [key for key in table.schema.fields if key not in partial or table.index.has(key).all()]


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0
