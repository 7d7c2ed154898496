"""Running each of a set's producers on the samples whose value is pending."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from wdsgen.codecs.optional import targets
from wdsgen.conversion.settings import Settings
from wdsgen.editing.add.addition import Addition
from wdsgen.editing.add.command import run_function
from wdsgen.editing.captioning.command import captioner_of, run_captioner
from wdsgen.editing.opened import OpenedSet
from wdsgen.encoding.in_place import InPlace
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.remembered import note_models, options_of, placed_for, with_remembered
from wdsgen.format.manifest import producers_of
from wdsgen.format.producers import CAPTIONER, FUNCTION, MODEL, ROLE_KEYS, SOURCE_KEYS, STALE, Producer
from wdsgen.jobs.report import Progress
from wdsgen.read.pending import due, has_value, pending_samples
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.identity import callable_identity, callable_name

Rows = dict[str, dict[str, np.ndarray]]
"""By split and by a producer's key: for each row, whether the producer is to run on it."""


@dataclass
class Given:
    """What a set cannot keep, and the user has given again."""

    models: Mapping[str, Any] = field(default_factory=dict)
    """As the options of `encode`."""
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By the name of one of its values, or by the name that the function had."""
    captioning: Mapping[str, Any] = field(default_factory=dict)
    """The endpoint, and how to call it."""


def all_producers(opened: OpenedSet) -> dict[str, Producer]:
    manifest = opened.manifest
    return {key: one for split in manifest.splits for key, one in producers_of(manifest, split).items()}


def is_named(name: str, key: str, producer: Producer) -> bool:
    return producer.kind == FUNCTION and name in (key, producer.name.rpartition(".")[2])


class PendingWork:
    """Adds to a set's next version all the pending values that it can make.

    Attributes:
        computed: How many values of samples it has made.
    """

    def __init__(
        self, opened: OpenedSet, given: Given, settings: Settings, progress: Progress | None
    ) -> None:
        self._opened, self._given, self._settings, self._progress = opened, given, settings, progress
        self.computed = 0

    def run(self, only_own_models: bool = False) -> None:
        """A producer runs after those whose values it reads.

        Args:
            only_own_models: Run only the models that ran as the set was written.
        """
        producers = {key: one for key, one in all_producers(self._opened).items() if not one.is_unknown_model}
        if only_own_models:
            producers = {key: one for key, one in producers.items() if one.kind == MODEL and not one.options}
        for key, producer in producers.items():
            siblings = {name: one for name, one in producers.items() if _run_together(one, producer)}
            if producer.kind == MODEL:
                self._run_models(siblings)
            elif producer.kind == CAPTIONER:
                self._run_captioner(producer)
            elif not producer.identity:
                self._run_function({key: producer})
            elif key == next(iter(siblings)):
                self._run_function(siblings)

    def _runnable(self, producers: Mapping[str, Producer], is_replaced: bool = False) -> Rows:
        """`is_replaced` takes every value that they have made for out of date."""
        found: Rows = {}
        for split, table in self._opened.tables().items():
            for key in producers.keys() & table.marks.producers.keys():
                if not is_replaced and pending_samples(table, key) is None:
                    continue
                if key == "latents" and not targets(table.schema.fields):
                    continue  # only the source has the pictures
                is_due = due(table, key)
                if is_replaced:
                    is_made = table.selected(table.marks.is_set(STALE + key))
                    if key not in SOURCE_KEYS:
                        is_made |= has_value(table, key)
                    is_due |= is_made & ~table.selected(table.marks.is_by_hand(key))
                for maker in table.marks.upstream(key):
                    if (waiting := pending_samples(table, maker)) is not None:
                        is_due &= ~waiting
                if is_due.any():
                    rows = found.setdefault(split, {})[key] = np.zeros(table.split.rows, bool)
                    rows[table.selected_rows()] = is_due
        return {
            split: {key: own.get(key, np.zeros_like(next(iter(own.values())))) for key in producers}
            for split, own in found.items()
        }

    def _narrowed(self, rows: Rows) -> dict[str, Table]:
        tables = self._opened.tables()
        return {
            split: tables[split].narrowed(tables[split].selected(np.logical_or.reduce(list(own.values()))))
            for split, own in rows.items()
        }

    def needs_source(self) -> bool:
        """Whether a model that ran as the set was written has changed, or must see the source's pictures."""
        producers = all_producers(self._opened)
        own = {
            key: one for key, one in producers.items() if one.kind == MODEL and one.name and not one.options
        }
        if not own:
            return False
        if any(one.selected(one.marks.unchecked_clips).any() for one in self._opened.tables().values()):
            return True
        if "text" in own and "null_text" in own["text"].outputs and self._runnable(own):
            return True
        return not self._models(own)[0].bases.kept >= {one.name for one in own.values()}

    def _run_models(self, producers: Mapping[str, Producer]) -> None:
        rows = self._runnable(producers)
        if rows or any(
            one.name in self._given.models or "model" in self._given.models for one in producers.values()
        ):
            models, options = self._models(producers)
            by_role = {
                split: {producers[key].name: one for key, one in own.items()} for split, own in rows.items()
            }
            self.computed += models.update(by_role, self._progress)
            note_models(options, self._opened.manifest)

    def _models(self, producers: Mapping[str, Producer]) -> tuple[InPlace, dict[str, Any]]:
        """These producers' models, which load only when they run, and their options."""
        opened, roles = self._opened, [one.name for one in producers.values()]
        if not (stored := options_of(next(iter(producers.values())), roles, opened.manifest)):
            raise WdsgenError(
                f"{opened.root} has its models' values from another set, and not the options that made them. "
                "Run `wdsgen encode` on it with those models and options, and with no DEST."
            )
        given = {
            name: one for name, one in self._given.models.items() if name not in ROLE_KEYS or name in roles
        }
        options = with_remembered(given, stored, opened.root, opened.manifest, roles)
        own = EncodeOptions(
            **{item.name: options[item.name] for item in fields(EncodeOptions) if item.name in options}
        )
        settings = placed_for(options, replace(self._settings, dtype=stored.get("dtype")))
        return InPlace(opened, own, settings), options

    def _run_captioner(self, producer: Producer) -> None:
        if self._given.captioning.get("endpoint") and (rows := self._runnable({"caption": producer})):
            captioner = captioner_of(producer, self._given.captioning)
            addition = run_captioner(
                self._opened, self._narrowed(rows), captioner, producer.identity, self._progress
            )
            self.computed += addition.stage({"caption": producer}, rows)

    def _run_function(self, producers: Mapping[str, Producer]) -> None:
        """A function that is not the one that made the values makes them all anew."""
        first, functions = next(iter(producers.values())), self._given.functions
        named = [
            one for name, one in functions.items() if any(is_named(name, *item) for item in producers.items())
        ]
        if not named:
            return
        identity = callable_identity(named[0])
        is_replaced = bool(first.identity) and identity != first.identity
        if not (rows := self._runnable(producers, is_replaced)):
            return
        addition = Addition(self._opened, self._narrowed(rows), self._progress)
        wanted = {
            split: {key: set(np.flatnonzero(one).tolist()) for key, one in own.items()}
            for split, own in rows.items()
        }
        options = first.options or {
            "fields": first.inputs,
            "size": None,
            "frames": None,
            "fps": None,
            "batch_size": 32,
        }
        run_function(self._opened, addition, named[0], options, self._settings, wanted)
        if is_replaced:
            producers = {
                key: replace(one, identity=identity, name=callable_name(named[0]))
                for key, one in producers.items()
            }
        self.computed += addition.stage(producers, rows, is_new=is_replaced)


def _run_together(a: Producer, b: Producer) -> bool:
    if a.kind == MODEL:
        return b.kind == MODEL and a.options == b.options
    return (a.kind, a.identity, a.options, a.inputs) == (b.kind, b.identity, b.options, b.inputs)
