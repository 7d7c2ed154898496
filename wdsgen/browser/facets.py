"""The histograms beside the grid. Each counts samples in bars, and selects those of the chosen bars."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.browser.crops import buckets_of
from wdsgen.browser.samples import CAPTION_LENGTH, Samples
from wdsgen.runtime.errors import WdsgenError

_SIDES = (128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_BINS = 14
_MOST_BARS = 60
_LONGEST_TAG = 60
_COUNTED_TAGS = 20_000
"""Only so many of the commonest tags of each part of the captions are added up."""
_NONE = "none"


class Bar(NamedTuple):
    value: str
    """What selects it in a URL."""
    label: str
    samples: int


class Facet(Protocol):
    title: str
    is_range: bool
    """Whether its bars are consecutive ranges of a number."""
    needs_all: bool
    """Whether a sample must be in all the chosen bars, and not in any one."""

    def bars(self, is_counted: np.ndarray) -> list[Bar]: ...

    def select(self, values: Sequence[str]) -> np.ndarray: ...


class Ranges:
    """A bar is "LOW..HIGH", which includes LOW. Either end may be left out."""

    is_range, needs_all = True, False

    def __init__(self, title: str, values: Callable[[], np.ndarray], edges: Sequence[float] = ()) -> None:
        self.title, self._values, self._edges = title, values, edges

    def bars(self, is_counted: np.ndarray) -> list[Bar]:
        values = self._values()
        is_known = ~np.isnan(values)
        if not is_known.any():
            return []
        known = values[is_known]
        least, most = known.min(), known.max()
        edges = [edge for edge in self._edges or _round_edges(known) if least < edge <= most]
        below = [int(np.count_nonzero((values < edge) & is_counted)) for edge in edges]
        counts = np.diff([0, *below, np.count_nonzero(is_counted & is_known)]).tolist()
        ends = pairwise(["", *(f"{edge:.12g}" for edge in edges), ""])
        bars = [
            Bar(f"{low}..{high}", _span(low, high, least, most), count)
            for (low, high), count in zip(ends, counts, strict=True)
        ]
        if not is_known.all():
            bars.append(Bar(_NONE, "no value", int(np.count_nonzero(is_counted & ~is_known))))
        return bars

    def select(self, values: Sequence[str]) -> np.ndarray:
        own = self._values()
        is_chosen = np.isnan(own) if _NONE in values else np.zeros(len(own), bool)
        for value in set(values) - {_NONE}:
            try:
                low, high = value.split("..")
                is_chosen |= (own >= float(low or "-inf")) & (own < float(high or "inf"))
            except ValueError:
                raise WdsgenError(
                    f"{value!r:.100} is not a range such as 256..512. Clear the filters."
                ) from None
        return is_chosen


def _span(low: str, high: str, least: float, most: float) -> str:
    if low and high:
        return f"{low} to under {high}"
    if low or high:
        return f"{low} or more" if low else f"under {high}"
    return f"{least:g}" if least == most else f"{least:g} to {most:g}"


def _round_edges(values: np.ndarray) -> list[float]:
    """Even steps of a round number. A few outliers share the end bars, so that they squeeze no others."""
    low, high = np.quantile(values[:: max(len(values) // 50_000, 1)], [0.005, 0.995]).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    if not high - low > 1e-9 * max(abs(low), abs(high)):
        return []
    power = 10.0 ** math.floor(math.log10((high - low) / _BINS))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _BINS >= high - low)
    if values.dtype.kind != "f":
        step = max(step, 1)
    return [float(f"{i * step:.12g}") for i in range(math.floor(low / step) + 1, math.floor(high / step) + 1)]


class Categories:
    """A bar for each of the commonest codes. `name` gives a code's value in a URL, and its label."""

    is_range, needs_all = False, False

    def __init__(
        self, title: str, codes: Callable[[], np.ndarray], name: Callable[[int], tuple[str, str]]
    ) -> None:
        self.title, self._codes, self._name = title, codes, name

    def bars(self, is_counted: np.ndarray) -> list[Bar]:
        counted = pc.value_counts(self._codes()[is_counted])
        codes, counts = (np.asarray(counted.field(name)) for name in ("values", "counts"))
        return [
            Bar(*self._name(int(codes[i])), int(counts[i])) for i in np.lexsort((codes, -counts))[:_MOST_BARS]
        ]

    def select(self, values: Sequence[str]) -> np.ndarray:
        codes = self._codes()
        return np.isin(
            codes, [code for code in pc.unique(codes).to_pylist() if self._name(code)[0] in values]
        )


class Tags:
    """The parts of a caption between commas, as `shuffle_tags` takes them."""

    title, is_range, needs_all = "Tags", False, True

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def bars(self, is_counted: np.ndarray) -> list[Bar]:
        counts = Counter[str]()
        for captions in self._samples.texts("caption", is_counted):
            owners, tags = _tags_of(captions)
            is_tag = np.asarray(pc.less_equal(pc.utf8_length(tags), _LONGEST_TAG))
            coded = tags.filter(pa.array(is_tag)).dictionary_encode()
            pairs = np.sort(np.asarray(coded.indices).astype(np.int64) << 32 | owners[is_tag])
            own = np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] >> 32)  # a caption may repeat a tag
            commonest = np.argsort(-own, kind="stable")[:_COUNTED_TAGS]
            counts.update(
                dict(zip(coded.dictionary.take(commonest).to_pylist(), own[commonest].tolist(), strict=True))
            )
        del counts[""]
        return [Bar(tag, tag, count) for tag, count in counts.most_common(_MOST_BARS) if count > 1]

    def select(self, values: Sequence[str]) -> np.ndarray:
        return np.logical_and.reduce([self._having(tag) for tag in values])

    def _having(self, tag: str) -> np.ndarray:
        def test(captions: pa.Array) -> np.ndarray:
            likely = np.flatnonzero(pc.match_substring(captions, tag))
            owners, tags = _tags_of(captions.take(likely))
            has_tag = np.zeros(len(captions), bool)
            has_tag[likely[owners[np.asarray(pc.equal(tags, tag))]]] = True
            return has_tag

        return self._samples.keep(("tag", tag), lambda: self._samples.of_texts("caption", test))


def _tags_of(captions: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """For every tag: the place of its caption, and its text."""
    lists = pc.split_pattern(captions, ",")
    return np.asarray(pc.list_parent_indices(lists)), pc.utf8_trim_whitespace(pc.list_flatten(lists))


def facets_of(samples: Samples, buckets: str) -> dict[str, Facet]:
    """The histograms that these samples have, by their names in a URL. Each reads its column when used."""
    stored, facets = samples.table.catalog.names, dict[str, Facet]()

    def column(name: str) -> Callable[[], np.ndarray]:
        return lambda: np.asarray(samples.numbers(name))

    if samples.pending():
        facets["pending"] = Categories(
            "Computed values",
            lambda: samples.is_pending().astype(np.int8),
            lambda code: ("yes", "pending") if code else ("no", "up to date"),
        )
    if "width" in stored:
        facets["size"] = Ranges(
            "Shorter side", lambda: np.minimum(column("width")(), column("height")()), _SIDES
        )
    if "width" in stored or "latents" in samples.table.schema.fields:
        facets["bucket"] = Categories("Bucket", lambda: _bucket_codes(samples, buckets), _bucket_name)
    if "duration" in stored:
        facets["duration"] = Ranges("Seconds", column("duration"))
    if "cls" in stored:
        facets["class"] = Categories(
            "Class",
            lambda: np.nan_to_num(column("cls")(), nan=-1).astype(np.int64),
            lambda code: (str(code), class_name(samples, code)),
        )
    for name in samples.scores:
        facets[f"score:{name}"] = Ranges(name, column(f"score:{name}"))
    if "repeats" in stored:
        facets["repeats"] = Categories(
            "Repeats",
            lambda: samples.repeats().astype(np.int64),
            lambda code: (str(code), f"{code}×"),
        )
    if samples.has_captions:
        facets["length"] = Ranges("Caption length", column(CAPTION_LENGTH))
        facets["tag"] = Tags(samples)
    return facets


def class_name(samples: Samples, number: int) -> str:
    classes = samples.table.manifest.classes or ()
    if number < 0:
        return "no class"
    return classes[number] if number < len(classes) else f"class {number}"


def _bucket_codes(samples: Samples, chosen: str) -> np.ndarray:
    """The width in the upper half, the height below it, and in the last bit whether they count cells."""
    buckets = buckets_of(samples, chosen)
    if buckets is None:
        return np.zeros(len(samples), np.int64)
    widths, heights = buckets.sizes.T.astype(np.int64)
    return widths << 32 | heights << 1 | buckets.is_grid


def _bucket_name(code: int) -> tuple[str, str]:
    width, height = code >> 32, (code & 0xFFFFFFFF) >> 1
    if not width:
        return _NONE, "no bucket"
    return f"{width}x{height}", f"{width}×{height}{' cells' if code & 1 else ''}"
