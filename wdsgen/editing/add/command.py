"""`add`: new fields and scores for the samples that a set has."""

import os
import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.spatial.telling import by_key, parse_spatial
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.addition import Addition, placement_of, scope_of
from wdsgen.editing.add.cutting import function_jobs, table_jobs
from wdsgen.editing.add.function import Function, FunctionValues
from wdsgen.editing.add.tables import read_value_table
from wdsgen.editing.add.values import REPEATS, check_names
from wdsgen.editing.add.worker import AddJob, GivenValues
from wdsgen.editing.matching import match
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import ADD, AddOptions, Choice
from wdsgen.format.producers import FUNCTION, Producer
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, Report
from wdsgen.read.pending import Pending
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.identity import callable_identity, callable_name
from wdsgen.runtime.options import take, takes
from wdsgen.stages.decode.spatial import undeclared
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
    opened = OpenedSet(url, storage_options)
    addition = Addition(opened, opened.tables(choice.split, choice.where), progress)
    selected = sum(map(len, addition.tables.values()))
    makers: dict[str, Producer] = {}
    if callable(values):
        if settings.dry_run:
            return opened.dry_report("add", {"changed": selected})
        makers = _call(opened, addition, values, own, settings, choice)
    elif isinstance(values, str | os.PathLike):
        matched = _join(opened, addition, Location(values, storage_options), own, settings)
        if settings.dry_run:
            return opened.dry_report("add", {"changed": matched})
    else:
        raise WdsgenError(
            f"add takes a table's path or a function of batches, not a {type(values).__name__}."
        )
    names, changed = addition.names, addition.stage(makers)
    opened.counts["samples given no value"] = selected - changed
    return opened.finish("add", {"changed": changed}, {"fields": names})


def _join(
    opened: OpenedSet, addition: Addition, location: Location, own: AddOptions, settings: Settings
) -> int:
    """Collect a table's values. Returns how many samples it names."""
    tables, jobs = addition.tables, list[AddJob]()
    given = read_value_table(location, own.on, own.fields, settings.reading, opened.counts, tables.values())
    matches, opened.counts["unmatched rows"] = match(tables, own.on, given.names, str(location))
    fields = given.fields | {name: column for name, column in given.scores.items() if name == REPEATS}
    scores = {name: column.to_numpy() for name, column in given.scores.items() if name not in fields}
    for name, table in tables.items():
        check_names(table, scores, ())
        for score, values in scores.items():
            addition.groups[name].add_scores(score, matches[name].rows, values[matches[name].entries])
        jobs += table_jobs(table, matches[name], fields)
    if not settings.dry_run:
        basis = digest(location.address, location.entry(), own.on, own.fields, settings.encoding)
        addition.run(GivenValues(), jobs, basis, placement_of(settings))
    return sum(len(found.rows) for found in matches.values())


def _call(
    opened: OpenedSet,
    addition: Addition,
    function: Function,
    own: AddOptions,
    settings: Settings,
    choice: Choice,
) -> dict[str, Producer]:
    """Collect a function's values. Returns the producer of each."""
    options = {name: getattr(own, name) for name in ("fields", "size", "frames", "fps", "batch_size")}
    if own.audio is not None:  # or the options would differ from those stored without it
        options["audio"] = own.audio
    if own.spatial:
        options["spatial"] = parse_spatial(own.spatial)
    identity = callable_identity(function)
    inputs = run_function(opened, addition, function, options, settings)
    outputs = [name for name in addition.names if name != "meta"]
    # A value that is made from itself could not be made again, so it counts as a person's.
    outputs = [name for name in outputs if name not in (own.fields or ())]
    reads = [key for key in inputs if key not in outputs]
    producer = Producer(FUNCTION, callable_name(function), reads, [], identity, options, scope_of(choice))
    return {name: replace(producer, outputs=[name]) for name in outputs}


def run_function(
    opened: OpenedSet,
    addition: Addition,
    function: Function,
    options: Mapping[str, Any],
    settings: Settings,
    wanted: Mapping[str, Mapping[str, Collection[int]]] | None = None,
) -> list[str]:
    """Run it on the addition's samples. Returns the batch keys that it was given.

    Args:
        options: Those of `add` that decide what the function is given.
        wanted: See `FunctionValues`.
    """
    if (settings.workers or 1) > 1 and settings.ray is None:
        _require_importable(function)
    fields = options["fields"]
    decoding = {
        name: options[name] for name in ("size", "frames", "fps", "audio", "spatial") if name in options
    }
    bound, inputs, jobs = {}, set[str](), list[AddJob]()
    for name, table in addition.tables.items():
        usual = set(map(decode(**decoding).options.batch_key, _usual_keys(table)))
        if wanted is not None and (options["size"] or options["frames"]):
            # The function was accepted without these fields, which the set must have gained since.
            usual -= undeclared(table).difference(
                by_key(decoding.get("spatial", {}), table.schema.member_names)
            )
        decoder = decode(fields=usual if fields is None else fields, **decoding)
        keys = decoder.batch_keys(table)
        bound[name] = decoder.bound([table], sorted(keys)).options
        inputs.update(
            key for key, field in table.schema.fields.items() if bound[name].wants_field(field.name)
        )
        own = list(function_jobs(table, bound[name], keys, options["batch_size"], opened.counts))
        # Videos that it cannot be given have no value, and none is pending.
        passed_over = np.setdiff1d(table.selected_rows(), np.concatenate([[], *(job.rows for job in own)]))
        addition.groups[name].is_done[passed_over] = True
        jobs += own
    outputs = {name: sorted(one) for name, one in (wanted or {}).items()}
    basis = digest(callable_identity(function), sorted(options.items()), outputs)
    addition.run(FunctionValues(function, bound, wanted), jobs, basis, placement_of(settings))
    return sorted(inputs)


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


def _usual_keys(table: Table) -> Sequence[str]:
    """The table's fields, without those that some of the selected samples lack or have pending."""
    partial, pending = table.split.partial_keys.intersection(table.split.added), Pending([table]).counts
    keys = [key for key in table.schema.fields if key not in pending]
    return [key for key in keys if key not in partial or table.index.has(key).all()]
