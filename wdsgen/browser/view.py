"""Which samples the grid lists, and in what order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.browser.facets import Facet, Tags, facets_of
from wdsgen.browser.order import order_by
from wdsgen.browser.samples import TEXTS, Samples
from wdsgen.read.columns import Columns, TextColumn
from wdsgen.read.expression import parse_where
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import batched

_TERM = re.compile(r'(-?)(name:)?(?:["“”]([^"“”]*)["“”]?|(\S+))')
_MOST_TERMS, _LONGEST_TERM = 32, 1000
_STRETCH = 1 << 15


@dataclass
class View:
    """What the page has in its URL."""

    split: str
    version: int
    generation: int = 0
    """That of the set when the page was told of the version."""
    search: str = ""
    where: str = ""
    filters: dict[str, list[str]] = field(default_factory=dict)
    """By a histogram's name, the values of its chosen bars."""
    sort: str = ""
    """A column. By default, the order of the source."""
    descending: bool = False
    buckets: str = ""
    """As for `--aspect-buckets`."""


def listed(samples: Samples, view: View) -> np.ndarray:
    """The numbers of the samples in the view, in its order."""

    def make() -> np.ndarray:
        order = order_by(samples, view.sort, view.descending)
        is_listed = np.logical_and.reduce([_found(samples, view), *_filtered(samples, view).values()])
        return order if is_listed.all() else order[is_listed[order]]

    return samples.keep(("listed", repr(view)), make)


def first_listed(samples: Samples, view: View, keys: list[str]) -> dict[str, Any] | None:
    """Of the samples with these keys, the first that the view lists, and its place there."""
    wanted, numbers = pa.array(keys, pa.string()), listed(samples, view)
    places = np.flatnonzero(samples.of_texts("key", lambda own: pc.is_in(own, wanted))[numbers])
    return {"place": int(places[0]), "key": samples.keys_of(numbers[places[:1]])[0]} if len(places) else None


def histograms(samples: Samples, view: View, of_tags: bool) -> list[dict[str, Any]]:
    """A histogram counts the samples that pass the other filters, so several of its bars can be chosen.

    Args:
        of_tags: Give that of the tags, which takes the longest, and not all the others.
    """
    return samples.keep(("histograms", repr(view), of_tags), lambda: _histograms(samples, view, of_tags))


def _histograms(samples: Samples, view: View, of_tags: bool) -> list[dict[str, Any]]:
    found, filtered = _found(samples, view), _filtered(samples, view)

    def histogram(name: str, facet: Facet) -> dict[str, Any]:
        others = [mask for other, mask in filtered.items() if other != name or facet.needs_all]
        bars = facet.bars(np.logical_and.reduce([found, *others]))
        return {
            "name": name,
            "title": facet.title,
            "is_range": facet.is_range,
            "bars": [bar._asdict() for bar in bars],
        }

    facets = facets_of(samples, view.buckets)
    return [histogram(name, facet) for name, facet in facets.items() if isinstance(facet, Tags) == of_tags]


def _filtered(samples: Samples, view: View) -> dict[str, np.ndarray]:
    """By histogram, the samples in its chosen bars."""
    chosen = {name: values for name, values in view.filters.items() if values}
    facets = facets_of(samples, view.buckets) if chosen else {}
    # Another version or split may lack a histogram, as it does once nothing is pending.
    return {
        name: facets[name].select(values) if name in facets else np.full(len(samples), values == ["no"])
        for name, values in chosen.items()
    }


def _found(samples: Samples, view: View) -> np.ndarray:
    """Whether each sample has the words and passes the condition."""
    is_found = samples.keep(("search", view.search), lambda: _searched(samples, view.search))
    if view.where.strip():
        passes = samples.keep(("where", view.where), lambda: _passing(samples, view.where))
        return is_found & passes
    return is_found


def _passing(samples: Samples, condition: str) -> np.ndarray:
    where, stretches = parse_where(condition), _Stretches(samples)
    return np.concatenate([where(cast(Columns, stretches)) for _ in stretches])


class _Stretches:
    """The columns for one stretch of samples at a time, as a condition makes an object of each text."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._first = samples, 0
        self._numbers: dict[str, np.ndarray] = {}
        self._texts: dict[str, Iterator[list[str]]] = {}
        self._current: dict[str, np.ndarray] = {}

    def __iter__(self) -> Iterator[None]:
        for first in range(0, len(self._samples), _STRETCH):
            self._first, self._current = first, {}
            yield

    def __getitem__(self, name: str) -> np.ndarray:
        """A condition asks for the same columns in every stretch."""
        samples = self._samples
        if name not in TEXTS or name not in samples.columns or samples.columns.stored_name(name) != name:
            if name not in self._numbers:
                self._numbers[name] = samples.columns[name]
            return self._numbers[name][self._first : self._first + _STRETCH]
        if name not in self._texts:
            self._texts[name] = batched(
                chain.from_iterable(part.to_pylist() for part in samples.texts(name)), _STRETCH
            )
        if name not in self._current:
            self._current[name] = np.array(next(self._texts[name]), object).view(TextColumn)
        return self._current[name]


def _searched(samples: Samples, search: str) -> np.ndarray:
    """Every term must occur, in any letter case, and none that has a minus in front."""
    terms = [(bool(minus), bool(name), phrase or word) for minus, name, phrase, word in _TERM.findall(search)]
    if len(terms) > _MOST_TERMS or any(len(text) > _LONGEST_TERM for _, _, text in terms):
        raise WdsgenError(
            f"A search takes up to {_MOST_TERMS} words or phrases, of {_LONGEST_TERM:,} characters each."
        )
    is_found = np.ones(len(samples), bool)
    for is_excluded, is_name, text in terms:
        if text:
            is_found[is_found] = _having(samples, text, is_name, is_found) != is_excluded
    return is_found


def _having(samples: Samples, text: str, is_name: bool, among: np.ndarray) -> np.ndarray:
    """For some samples: whether the caption or the class has this text, or else the key or the origin."""

    def test(texts: pa.Array) -> pa.Array:
        return pc.match_substring(texts, text, ignore_case=True)

    classes = samples.table.manifest.classes if "cls" in samples.table.catalog.names else None
    if is_name or not (samples.has_captions or classes):
        return samples.of_texts("key", test, among) | samples.of_texts("origin", test, among)
    has_text = np.zeros(np.count_nonzero(among), bool)
    if samples.has_captions:
        has_text |= samples.of_texts("caption", test, among)
    if classes:
        has_text |= np.isin(
            np.asarray(samples.numbers("cls"))[among], np.flatnonzero(test(pa.array(classes)))
        )
    return has_text
