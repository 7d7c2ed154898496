"""`add`: new fields and scores for the samples that a set has."""

import os
import pickle
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from wdsgen.codecs.optional import targets
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.column_groups import Additions
from wdsgen.editing.add.cutting import function_jobs, table_jobs
from wdsgen.editing.add.tables import read_value_table
from wdsgen.editing.add.values import check_names
from wdsgen.editing.add.worker import Adder, AddJob, Function
from wdsgen.editing.matching import match
from wdsgen.editing.opened import OpenedSet
from wdsgen.format.change import Change
from wdsgen.format.paths import WORK, private_folder
from wdsgen.format.publish import remove_files
from wdsgen.jobs.pools import open_executor
from wdsgen.jobs.receipts import digest, finished_jobs, folders_of, receipt_shards
from wdsgen.jobs.report import Progress, Report
from wdsgen.jobs.runner import receipts_of
from wdsgen.read.columns import Where
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import Size, check_choice, check_int, counted
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import WdsgenError, announce, warn
from wdsgen.runtime.identity import callable_name, callable_revision
from wdsgen.stages.base import embedding_keys
from wdsgen.stages.decode.stage import decode
from wdsgen.storage.location import Location, Options, Url


def add(
    url: Url,
    values: Url | Function,
    *,
    on: Literal["key", "origin"] = "key",
    fields: Iterable[str] | None = None,
    where: Where | str | None = None,
    split: str | None = None,
    size: int | Size | None = None,
    frames: int | Iterable[int] | None = None,
    fps: float | None = None,
    batch_size: int = 32,
    workers: int | None = None,
    ray: str | None = None,
    ray_gpus: int | None = None,
    encoding: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
) -> Report:
    """Make a version in which samples have further values, or other ones. It writes only the new bytes.

    >>> add("set", lambda batch: {"brightness": batch["image"].float().mean((1, 2, 3))}, fields=["image"])

    A number becomes a score, which is a column of the index. Anything else becomes a field. A sample that is
    given None, or an empty cell, keeps what it had. After an interruption, the same call goes on.

    Args:
        values: A parquet, CSV or JSON Lines table with a row for each sample. Or a function that takes a
            batch as `decode` makes it, and returns a dict of names with one value for each sample.
        on: The table's column that names the sample.
        fields: The batch keys that the function needs, or the table's columns to add. By default, all.
        where: Selects the samples, as for `Dataset`, or in the words of `--where`.
        split: By default, all.
        size: Crop the function's pictures to this. Without it, a batch has pictures of one size, as stored.
        frames, fps: Give the function videos as clips, as `decode` does. Otherwise it gets their bytes.
        batch_size: The most samples that the function gets at once.
        workers: Run the function in so many processes, each with a GPU of its own where there are any.
        ray: The address of a Ray cluster to run it on.
        ray_gpus: How many GPUs to ask it for. By default, those that it has now.
        encoding: Of a table of text, such as cp1252.
    """
    settings = Settings(workers=workers, ray=ray, ray_gpus=ray_gpus, encoding=encoding)
    fields = None if fields is None else [fields] if isinstance(fields, str) else list(fields)
    run = _Run(
        OpenedSet(url, storage_options), split, where, settings, progress or (lambda done, total: None)
    )
    if callable(values):
        if (settings.workers or 1) > 1 and ray is None:
            _require_importable(values)
        return run.call(
            values, fields, {"size": size, "frames": frames, "fps": fps}, check_int("batch_size", batch_size)
        )
    if not isinstance(values, str | os.PathLike):
        raise WdsgenError(
            f"add takes a table's path or a function of batches, not a {type(values).__name__}."
        )
    return run.join(Location(values, storage_options), check_choice("on", on, ("key", "origin")), fields)


class _Run:
    def __init__(
        self,
        opened: OpenedSet,
        split: str | None,
        where: Where | str | None,
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._opened, self._settings, self._progress = opened, settings, progress
        self._tables, self._folder = opened.tables(split, where), private_folder()
        self._additions = {name: Additions(table, self._folder) for name, table in self._tables.items()}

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
                self._additions[name].add_scores(score, matches[name].rows, values[matches[name].entries])
            jobs += table_jobs(table, matches[name], given.fields)
        # A table does not say what its values came from. Most describe the picture.
        inputs = {
            name: sorted(targets(one.schema.fields) or {"latents"} & one.schema.fields.keys())
            for name, one in self._tables.items()
        }
        basis = digest(str(location), location.entry(), on, columns, self._settings.encoding)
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
        basis = digest(callable_name(function), callable_revision(function), fields, options, batch_size)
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
        receipts = opened.root / WORK / f"add-{basis[:16]}"
        earlier = receipt_shards(receipts, [job.fingerprint for job in jobs], "")
        marks = [f"{folder}/resumed" for folder in folders_of(earlier)]
        for mark in marks:  # or `compact --prune` could take old work for abandoned
            (opened.root / mark).write(b"")
        kept = finished_jobs(opened.root, earlier)
        if kept:
            announce(
                f"Going on from an earlier run, whose {counted(len(kept), 'finished part')} {receipts} lists."
            )
        self._run(jobs, kept, Adder(opened.tables(), function, decoding, self._folder, receipts))

        splits = {
            name: one.change(inputs[name]) for name, one in self._additions.items() if one.has_value.any()
        }
        changed = sum(int(one.has_value.sum()) for one in self._additions.values())
        opened.counts["samples given no value"] = sum(map(len, self._tables.values())) - changed
        manifest = opened.manifest
        if splits:
            names = list(dict.fromkeys(name for one in splits.values() for name in one.added))
            counts = [one.class_count for one in self._additions.values() if one.class_count is not None]
            summary = {"fields": names, "changed": changed}
            manifest = opened.commit(
                Change("add", splits, class_count=max(counts, default=None), summary=summary)
            )
            self._warn_of_embeddings()
        receipts.remove_tree()
        remove_files(opened.root, marks)
        return replace(opened.report("add", manifest, {"changed": changed}), reused=len(kept))

    def _run(self, jobs: list[AddJob], kept: Collection[str], adder: Adder) -> None:
        workers = self._settings.workers
        ray = self._settings.ray if len(kept) < len(jobs) else None
        # By default the function runs here, where it may be a lambda and its model is loaded already.
        tasks = len(jobs) if workers or ray else 1
        runs_models = bool(ray) or (bool(workers) and _has_gpu())
        with open_executor(
            adder, tasks, workers=workers, ray=ray, ray_gpus=self._settings.ray_gpus, runs_models=runs_models
        ) as executor:
            jobs = [job._replace(threads=min(executor.cores, cpu_count())) for job in jobs]
            receipts = receipts_of(executor, jobs, kept, adder.receipts, self._progress)
            for job, receipt in zip(jobs, receipts, strict=True):
                self._additions[job.split].add(job.fragment, receipt)
                self._opened.counts.update(receipt.counts)

    def _warn_of_embeddings(self) -> None:
        for name, one in self._additions.items():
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
    """Its fields, without those that an earlier `add` gave to only some of the selected samples."""
    partial = table.split.partial_keys.intersection(table.split.added)
    return [key for key in table.schema.fields if key not in partial or table.index.has(key).all()]


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0
