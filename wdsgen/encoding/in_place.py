"""Running models on the samples that a set has, and adding their output to it."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.variants import split_tags
from wdsgen.conversion.bases import Bases, Earlier
from wdsgen.conversion.model_source import StoredOutputs, input_column, with_tiling
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.writing import plain_values
from wdsgen.editing.add.addition import Addition, scope_of
from wdsgen.editing.add.cutting import row_jobs
from wdsgen.editing.add.worker import Adding, AddJob, Values
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import Choice
from wdsgen.editing.rewriting import set_source
from wdsgen.encoding.options import OWN_VAE, EncodeOptions
from wdsgen.encoding.source import TOO_SHORT, Encoded
from wdsgen.format.null import read_null, write_null
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.producers import CLIP_DURATION, MODEL, ROLE_KEYS, Producer, model_producer
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress
from wdsgen.jobs.samples import LazySample, Position, Skip, load_or_skip
from wdsgen.read.pending import due, has_value, require_current
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import SetInfo
from wdsgen.write.sample import Sample

_JOB_SAMPLES = 256
_READ_AT_ONCE = 8
_ROWS_FOR_ESTIMATE = 128

Due = Mapping[str, Mapping[str, np.ndarray]]
"""By split and by role: for each row, whether that model must run on it."""


class ModelValues(NamedTuple):
    encoded: Encoded
    due: Due
    on_error: str
    shows_pictures: bool

    def values(
        self, table: Table, job: AddJob, cores: int, counts: Counter[str], is_probe: bool = False
    ) -> Values:
        rows, encoded = job.rows.tolist(), self.encoded
        roles = [{role for role, is_due in self.due[table.name].items() if is_due[row]} for row in rows]
        given: dict[int, tuple[str, set[str], dict[str, int]]] = {}

        def stored(position: Position, sample: Sample) -> StoredOutputs:
            running = roles[position.row]
            hashes = {
                input_column(role): one
                for role, one in encoded.input_hashes(sample).items()
                if role in running
            }
            given[position.row] = (sample.key or "", set(sample.fields), hashes)
            latents = {name: one for name, one in sample.fields.items() if _plain_key(name) == "latents"}
            return StoredOutputs(
                {role: latents if role == "vae" else {} for role in encoded.models.keys() - running}
            )

        samples = encoded.encode(self.samples(table, rows, roles), stored, is_probe=is_probe)
        for lazy, sample in load_or_skip(samples, lambda lazy, sample: sample, self.on_error):
            if isinstance(sample, Skip):
                counts["unusable samples left pending"] += 1
                continue
            key, inputs, hashes = given.pop(lazy.position.row)
            running = roles[lazy.position.row]
            fields = {name: one for name, one in sample.fields.items() if _is_output(name, inputs, running)}
            columns = hashes | {name: one for name, one in sample.columns.items() if name == CLIP_DURATION}
            yield rows[lazy.position.row], key, Sample(fields, columns=columns, notes=sample.notes)

    def samples(self, table: Table, rows: list[int], roles: list[set[str]]) -> Iterator[LazySample]:
        for first in range(0, len(rows), _READ_AT_ONCE):
            some = rows[first : first + _READ_AT_ONCE]
            running = set().union(*roles[first : first + _READ_AT_ONCE])
            raws = table.reader.read_raw(np.array(some), self._inputs(table, running), sparing=True)
            for number, raw in enumerate(raws, first):
                key = raw.pop("__key__")
                unwanted = ("latents", "latents_std") if "vae" in roles[number] else ()
                fields = {name: value for name, value in raw.items() if _plain_key(name) not in unwanted}
                origin = table.catalog.cell("origin", rows[number])
                load = partial(self._loaded, Sample(fields, key=key), roles[number])
                yield LazySample(origin, load, Position(0, number))

    def _loaded(self, sample: Sample, roles: set[str]) -> Sample:
        """A video that fills no clip stays in the set without latents, and a Loader leaves it out."""
        if "vae" not in roles or not self.encoded.is_too_short(sample):
            return sample
        roles.remove("vae")
        fields = {
            name: value for name, value in sample.fields.items() if _plain_key(name) in ("caption", "meta")
        }
        return Sample(fields, key=sample.key, columns={CLIP_DURATION: 0.0}, notes=[TOO_SHORT])

    def _inputs(self, table: Table, running: Collection[str]) -> list[str]:
        if set(running) == {"text_encoder"} and not self.shows_pictures:
            return ["caption", "meta"]
        made = {key for one in table.marks.producers.values() for key in one.outputs} - {"latents", "caption"}
        keys = {key: split_tags(key)[0] for key in table.schema.member_names}
        return [
            key
            for key, plain in keys.items()
            if plain not in {*made, "loss_mask", "rows", "group"} and not key.startswith("caption@")
        ]


def _plain_key(name: str) -> str:
    return split_tags(parse_field_name(name)[0])[0]


def _is_output(name: str, inputs: Collection[str], running: Collection[str]) -> bool:
    """The captions are stored again beside their text, so that each variant has its own."""
    key = _plain_key(name)
    if key == "caption":
        return "text_encoder" in running
    return name not in inputs and key != "meta" and (key not in SIZE_KEYS or "vae" in running)


class InPlace:
    """Some models, ready to run on a set's samples."""

    def __init__(self, opened: OpenedSet, options: EncodeOptions, settings: Settings) -> None:
        self._opened, self._options, self._settings = opened, options, settings
        manifest = opened.manifest
        source, _ = set_source([list(opened.tables().values())], settings)
        source.optional = (
            ["caption.txt"] if any("caption" in one.schema.fields for one in source.union.tables) else []
        )
        self._encoded = encoded = Encoded(source, options, settings, is_in_place=True)
        earlier = Earlier(manifest.models, manifest.provenance)
        self.bases = Bases(
            {"dtype": settings.dtype}, (), plain_values(encoded.models), encoded.identities, (), earlier
        )
        self.estimated_size = 0
        """After a dry run: about how many bytes the set would gain."""
        encoded.use_bases(self.bases)
        encoded.remember(manifest, read_null(opened.root, manifest))

    def update(self, due: Due, progress: Progress | None) -> int:
        """Make the pending values. Returns for how many samples."""
        opened = self._opened
        roles = {role for own in due.values() for role, is_due in own.items() if is_due.any()}
        if others := sorted(self._encoded.models.keys() - self.bases.kept):
            raise WdsgenError(
                f"The {others[0].replace('_', ' ')} is not the one that made the other samples' values in "
                f"{opened.root}. Give that one, or encode the set again with this one."
            )
        if not roles:
            return 0
        addition, _ = self._run(due, progress, is_new=False)
        makers = {
            key: producer
            for table in addition.tables.values()
            for key, producer in table.marks.producers.items()
            if producer.kind == MODEL and producer.name in roles
        }
        models = with_tiling(opened.manifest.models, opened.counts)
        replaced = {} if models == opened.manifest.models else {"models": models}
        return addition.stage(makers, {split: _by_key(own) for split, own in due.items()}, replaced)

    def add(self, choice: Choice, progress: Progress | None) -> int:
        """Give the chosen samples the models' values that they lack. Returns how many lacked any."""
        opened, tables = self._opened, self._opened.tables(choice.split, choice.where)
        self._require_room(tables, choice)
        due = {
            name: {role: self._lacking(table, role) for role in self._encoded.models}
            for name, table in tables.items()
        }
        count = sum(int(np.logical_or.reduce(list(own.values())).sum()) for own in due.values())
        if self._settings.dry_run and count:
            self.estimated_size = count * (self._encoded.measured(self._some(due)) or 0)
        if self._settings.dry_run or not count:
            return count
        addition, info = self._run(due, progress, is_new=True)
        if not (names := addition.names):
            raise WdsgenError(f"{opened.root} has no usable sample. Run without --on-error skip to see why.")
        models = opened.manifest.models | {
            role: plain_values(info.models[role]) for role in self._encoded.models
        }
        options = {
            name: value
            for name, value in self._encoded.option_values().items()
            if name in vars(self._options) and not (name in ("last_frame", "spatial") and value is None)
        }
        options = with_short_paths(
            plain_values(options | {"dtype": self._settings.dtype, OWN_VAE: OWN_VAE in info.provenance})
        )
        makers: dict[str, Producer] = {}
        for role in self._encoded.models:
            producer = model_producer(role, models[role], next(iter(tables.values())).split.fields)
            outputs = [*producer.outputs, *(key for key in names if key in SIZE_KEYS and role == "vae")]
            identity = models[role]["basis"][0]
            makers[ROLE_KEYS[role]] = replace(
                producer,
                outputs=list(dict.fromkeys(outputs)),
                identity=identity,
                options=options,
                scope=scope_of(choice),
            )
        values: dict[str, Any] = {
            "models": with_tiling(models, opened.counts),
            "latent_scale": info.latent_scale,
            "latent_shift": info.latent_shift,
        }
        values["null"] = write_null(opened.root, addition.folder, info.null)
        return addition.stage(
            makers, {split: _by_key(own) for split, own in due.items()}, values, is_new=True
        )

    def _require_room(self, tables: Mapping[str, Table], choice: Choice) -> None:
        manifest, options, root = self._opened.manifest, self._options, self._opened.root
        if options.lower or options.replace:
            raise WdsgenError("--lower and --replace would rewrite the set's own captions. Give a DEST.")
        for role in self._encoded.models:
            key, words = ROLE_KEYS[role], role.replace("_", " ")
            is_new = role not in self.bases.kept
            if is_new and key in manifest.producers and (choice.where is not None or choice.split):
                raise WdsgenError(
                    f"{root} has {key} from another {words}, or with other options, and all its samples must "
                    "agree. Leave out --where and --split to replace them all."
                )
            for table in tables.values():
                if is_new and key in table.schema.fields and key not in table.split.added:
                    raise WdsgenError(f"The tars of {table} hold {key} already. Give a DEST to replace it.")
                if role == "vae" and is_new and "image_width" in table.catalog.names:
                    raise WdsgenError(f"encode has cropped the pictures of {table}. Give a DEST.")
                require_current(table, model_producer(role, {}, table.split.fields).inputs)

    def _lacking(self, table: Table, role: str) -> np.ndarray:
        key, is_due = ROLE_KEYS[role], np.zeros(table.split.rows, bool)
        is_current = role in self.bases.kept and key in table.marks.producers and key in table.schema.fields
        is_lacking = is_current and ~(has_value(table, key) | table.index.lacks_clip(key))
        is_due[table.selected_rows()] = is_lacking | due(table, key) if is_current else True
        return is_due

    def _some(self, due: Due) -> Iterator[tuple[LazySample, bool]]:
        """A random choice of the samples that are due, and for each whether an estimate prepares it."""
        tables, roles = self._opened.tables(), set(self._encoded.models)
        rows = {name: np.flatnonzero(np.logical_or.reduce(list(own.values()))) for name, own in due.items()}
        share = min(_ROWS_FOR_ESTIMATE / sum(map(len, rows.values())), 1)
        values = ModelValues(self._encoded, due, "skip", self._options.shows_pictures)
        for name, own in rows.items():
            chosen = np.random.default_rng(0).choice(own, math.ceil(len(own) * share), replace=False).tolist()
            for number, lazy in enumerate(values.samples(tables[name], chosen, [set(roles) for _ in chosen])):
                yield lazy, number % 8 == 0

    def _run(self, due: Due, progress: Progress | None, *, is_new: bool) -> tuple[Addition, SetInfo]:
        opened, settings, tables = self._opened, self._settings, {}
        for name, table in opened.tables().items():
            if (
                name in due
                and (is_due := table.selected(np.logical_or.reduce(list(due[name].values())))).any()
            ):
                tables[name] = table.narrowed(is_due)
        length = _JOB_SAMPLES
        if settings.part:  # so that every part has work
            length = min(-(-sum(map(len, tables.values())) // settings.part[1]), length)
        jobs = [job for table in tables.values() for job in row_jobs(table, length)]
        maker = ModelValues(self._encoded, due, settings.on_error, self._options.shows_pictures)
        basis = digest(
            json.dumps(self.bases.models), self._options.batch_size, {one: sorted(due[one]) for one in due}
        )
        addition = Addition(opened, tables, progress)
        question = partial(_probed_info, jobs[0]) if is_new else None
        placement = settings.placement(runs_models=True)
        info = addition.run(
            maker, jobs, basis, placement, part=settings.part, dtype=settings.dtype, ask=question
        )
        return addition, info


def _probed_info(job: AddJob, adding: Adding) -> SetInfo:
    """The models tell their fields only once they have run, and a resumed run may have no job left."""
    maker = adding.maker
    assert isinstance(maker, ModelValues)
    next(maker.values(adding.tables[job.split], job, 1, Counter(), is_probe=True), None)
    return maker.encoded.info()


def _by_key(due: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {ROLE_KEYS[role]: rows for role, rows in due.items()}
