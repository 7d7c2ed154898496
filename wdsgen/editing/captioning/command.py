"""`caption`: captions from a vision model for a set's pictures and videos."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from wdsgen.conversion.identity import plain_hash
from wdsgen.conversion.remembered import read_note, write_note
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.addition import Addition, placement_of, scope_of
from wdsgen.editing.add.cutting import row_jobs
from wdsgen.editing.add.worker import AddJob, Values
from wdsgen.editing.captioning.captioner import Captioner, Refusal, Subject
from wdsgen.editing.captioning.options import CaptionOptions
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import CAPTION, Choice
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.producers import BY, CAPTIONER, COMPUTED, GIVEN, Producer
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, Report
from wdsgen.read.pending import due, has_value
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import take, takes
from wdsgen.storage.location import Options, Url

_JOB_ROUNDS = 8
"""A job has this many samples for each request that may run at once. A kill loses at most a job."""


@takes(CAPTION)
def caption(
    url: Url, *, storage_options: Options = None, progress: Progress | None = None, **options: Any
) -> Report:
    """Make a version in which samples have a vision model's captions. If interrupted, the same call goes on.

    A caption from `edit` or a table is kept. A sample whose answer is cut or empty gets none.
    """
    choice, own = take(Choice, options), take(CaptionOptions, options)
    opened, captioner = OpenedSet(url, storage_options), Captioner(own)
    list(captioner.captions([]))  # which checks the address, the model's name and the key
    deciding = {
        one.name: getattr(own, one.name) for one in fields(own) if one.metadata["affects"] != "nothing"
    }
    identity, tables, inputs = digest(deciding), {}, set[str]()
    for name, table in opened.tables(choice.split, choice.where).items():
        inputs.update(captioner.inputs(table.schema.fields))
        tables[name] = table.narrowed(_is_wanted(table, own, identity))
    if Settings(**options).dry_run:
        return opened.dry_report("caption", {"changed": sum(map(len, tables.values()))})
    addition = run_captioner(opened, tables, captioner, identity, progress)
    producer = Producer(
        CAPTIONER,
        str(own.model).rpartition("/")[2],
        sorted(inputs - {"caption"}),
        ["caption"],
        identity,
        with_short_paths(deciding),
        scope_of(choice),
        replaces=own.existing != "skip",
    )
    write_note((CAPTIONER, identity), deciding)
    return opened.finish(
        "caption", {"changed": addition.stage({"caption": producer})}, {"model": producer.name}
    )


def _is_wanted(table: Table, options: CaptionOptions, identity: str) -> np.ndarray:
    marks = table.marks
    is_wanted = ~table.selected(marks.is_by_hand("caption"))
    is_models = table.selected(marks.numbers(BY + "caption") == COMPUTED)
    earlier = table.manifest.producers.get("caption")
    is_due = due(table, "caption") if earlier else np.False_
    if options.existing == "skip":
        return is_wanted & (~has_value(table, "caption") | (is_models & is_due))
    if earlier and earlier.identity == identity:  # so that a second run appends nothing
        return is_wanted & (~is_models | is_due)
    return is_wanted


def captioner_of(producer: Producer, given: Mapping[str, Any]) -> Captioner:
    """The captioner that made a set's captions. `given` has its endpoint."""
    options = read_note((CAPTIONER, producer.identity)) or producer.options
    if str(options["model"]).startswith(".../"):
        raise WdsgenError(
            f"The set keeps only the end of its captioner's name, {producer.name}. "
            "Run `wdsgen caption` again with the options that it had."
        )
    return Captioner(CaptionOptions(**options, **given))


def run_captioner(
    opened: OpenedSet,
    tables: Mapping[str, Table],
    captioner: Captioner,
    identity: str,
    progress: Progress | None,
) -> Addition:
    length = _JOB_ROUNDS * captioner.options.concurrency
    jobs = [job for table in tables.values() for job in row_jobs(table, length)]
    addition = Addition(opened, tables, progress)
    addition.run(_CaptionValues(captioner), jobs, identity, placement_of(Settings()))
    return addition


class _CaptionValues(NamedTuple):
    captioner: Captioner

    def values(self, table: Table, job: AddJob, cores: int, counts: Counter[str]) -> Values:
        keys = [key.decode() for key in table.reader.locate(job.rows, ()).keys.tolist()]
        answers = self.captioner.captions(self._subjects(table, job.rows))
        for row, key, answer in zip(job.rows.tolist(), keys, answers, strict=True):
            if isinstance(answer, Refusal):
                counts[f"samples that got no caption, since {answer.cause}"] += 1
            else:
                yield row, key, {"caption": answer}

    def _subjects(self, table: Table, rows: np.ndarray) -> Iterator[Subject]:
        wanted, name = self.captioner.inputs(table.schema.fields), table.schema.member_names.get("caption")
        states = [one for one in (BY + "caption", GIVEN + "caption") if one in table.catalog.names]
        for row, cells in zip(rows.tolist(), table.index.cells(states, rows), strict=True):
            [raw] = table.reader.read_raw(np.array([row]), wanted)
            key, origin = raw.pop("__key__"), table.catalog.cell("origin", row)
            stale = table.marks.stale("caption")
            if name in raw and cells.get(BY + "caption") == COMPUTED and stale is not None and stale[row]:
                raw[name] = _source_part(
                    bytes(raw[name]), cells.get(GIVEN + "caption"), self.captioner.options.trigger
                )
            yield Subject(key, origin, raw, table.manifest.classes)


def _source_part(caption: bytes, given: int | None, trigger: str | None) -> bytes:
    """The source's caption, out of one with an answer about an earlier picture. `given` is its hash."""
    starts = [0, len(f"{trigger}, ".encode())]
    parts = (caption[start:end] for start in starts for end in range(start, len(caption) + 1))
    return next((part for part in parts if plain_hash(part) == given), b"")
