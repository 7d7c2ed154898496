"""Sorting a split's samples by a column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsgen.browser.samples import CAPTION_LENGTH, TEXTS, Samples
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import ordered_map

_RANGES, _TRIED_TEXTS = 8, 2048


def sortable(samples: Samples) -> list[str]:
    names = [name for name in samples.columns if name not in ("position", "shard")]
    return sorted([*names, CAPTION_LENGTH] if samples.has_captions else names)


def order_by(samples: Samples, name: str, descending: bool) -> np.ndarray:
    """The samples' numbers. Equal values stay in the order of the source, and missing values come last.

    Args:
        name: A column, or "" for the order of the source.
    """
    source = samples.keep("order", lambda: _ascending(np.asarray(samples.table.index.column("position"))))
    if not name:
        return source[::-1] if descending else source
    if name not in sortable(samples):
        raise WdsgenError(f"These samples have no column {name!r:.100} to sort by. Choose another.")

    def by_column() -> np.ndarray:
        if name in TEXTS:
            return _by_text(samples, name, source, descending)
        values = np.asarray(samples.numbers(name))[source]
        if descending:
            values = -values if values.dtype.kind == "f" else ~values
        return source[_ascending(np.unique(values, return_inverse=True)[1])]

    return samples.keep(("order", name, descending), by_column)


def _ascending(ranks: np.ndarray) -> np.ndarray:
    """A stable argsort of numbers below 2³². numpy sorts values ten times as fast as it finds their order."""
    return np.sort(ranks.astype(np.uint64) << 32 | np.arange(len(ranks), dtype=np.uint64)).astype(np.int32)


def _by_text(samples: Samples, name: str, source: np.ndarray, descending: bool) -> np.ndarray:
    """The texts are dealt into ranges, so that only those that are being sorted are in memory."""
    step = max(len(samples) // _TRIED_TEXTS, 1)
    tried = pa.concat_arrays(list(samples.texts(name, np.arange(len(samples)) % step == 0))).sort()
    edges = [tried[number * len(tried) // _RANGES] for number in range(1, _RANGES)]
    is_beyond, order = (pc.less, "descending") if descending else (pc.greater_equal, "ascending")
    ranges = samples.of_texts(
        name, lambda texts: np.sum([np.asarray(is_beyond(texts, edge)) for edge in edges], 0, np.uint8)
    )
    places = np.empty_like(source)
    places[source] = np.arange(len(source))

    def in_order(number: int) -> np.ndarray:
        is_own = ranges == number
        numbers = np.flatnonzero(is_own).astype(np.int32)
        by_source = _ascending(places[numbers])
        own = (
            pa.chunked_array(samples.texts(name, is_own), pa.string()).cast(pa.large_string()).take(by_source)
        )
        return numbers[by_source][np.asarray(pc.array_sort_indices(own, order=order))]

    threads = 1 if name == "caption" else 2  # each reads the whole column, which for captions may be large
    return np.concatenate(list(ordered_map(in_order, range(_RANGES), threads=threads, ahead=threads)))
