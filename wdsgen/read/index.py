"""A split's index, in two files with a row for each sample.

The catalog holds what a plan or a query needs, and is read a column at a time. The locations say where
the bytes lie, and are read a page at a time, so that a rank reads only the pages of its own samples.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.format.manifest import Split
from wdsgen.format.sidefiles import SideFileReader
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.cache import Cache
from wdsgen.storage.location import Location

PAGE_ROWS = 1024
_CACHED_BYTES = 64 << 20


def location_dtype(field_count: int, key_size: int, stacked: bool) -> np.dtype:
    own = [("row", "<u4"), ("row_start", "<u4"), ("row_size", "<u4"), ("row_checksum", "<u8")]
    return np.dtype(
        [
            *[("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8")],
            *[("group", "<i8"), ("cls", "<i8"), ("text_length", "<u4")],
            *[("start", "<u4", (field_count,)), ("bytes", "<u4", (field_count,))],
            *(own if stacked else []),
            ("key", f"S{key_size}"),
        ]
    )


class Index:
    """Reads a split's index as far as it is asked to. Safe for threads."""

    def __init__(self, root: Location, split: Split, cache: Cache | None) -> None:
        self._arguments = (root, split, cache)
        self._catalog = SideFileReader(root, split.catalog, cache)
        self._locations = SideFileReader(root, split.locations, cache)
        self._dtype = location_dtype(len(split.fields), split.key_size, bool(split.stacked))
        self._pages: OrderedDict[int, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()
        self._parquet: Any = None
        self._cells: tuple[tuple[int, str] | None, Any] = (None, None)

    def __reduce__(self) -> tuple[type["Index"], tuple[Any, ...]]:
        return Index, self._arguments

    def column_names(self) -> list[str]:
        with self._lock:
            return list(self._open().schema_arrow.names)

    def column(self, name: str) -> np.ndarray:
        """A column of the catalog. A missing score is NaN."""
        with self._lock:
            count = self._open().num_row_groups
            # A part at a time, since Arrow's allocator is slow to give back what a whole column would take.
            parts = (_as_numpy(chunk) for group in range(count) for chunk in self._part(group, name).chunks)
            return joined(parts, self._arguments[1].samples)

    def cell(self, name: str, row: int) -> Any:
        with self._lock:
            size = self._open().metadata.row_group(0).num_rows
            if self._cells[0] != (row // size, name):  # kept, or a loop over the rows would be quadratic
                self._cells = ((row // size, name), self._part(row // size, name))
            return self._cells[1][row % size].as_py()

    def locations(self, rows: np.ndarray) -> np.ndarray:
        # As opaque bytes, since numpy copies a structured row field by field.
        found = np.empty(len(rows), f"V{self._dtype.itemsize}")
        order = np.argsort(rows, kind="stable")
        pages, within = np.divmod(rows[order], PAGE_ROWS)
        numbers, firsts = np.unique(pages, return_index=True)
        edges = [*firsts.tolist(), len(rows)]
        spans = {number: slice(edges[i], edges[i + 1]) for i, number in enumerate(numbers.tolist())}
        with self._lock:
            for number, page in self._read_pages(list(spans), found.dtype):
                found[order[spans[number]]] = page[within[spans[number]]]
        return found.view(self._dtype)

    def _read_pages(self, numbers: list[int], dtype: np.dtype) -> Iterable[tuple[int, np.ndarray]]:
        runs: list[list[int]] = []
        for number in numbers:
            if number in self._pages:
                self._pages.move_to_end(number)
                yield number, self._pages[number]
            elif runs and runs[-1][-1] == number - 1 and len(runs[-1]) < 16:
                runs[-1].append(number)
            else:
                runs.append([number])

        def read(run: list[int]) -> np.ndarray:
            return np.frombuffer(self._locations.pages(run[0], run[-1] + 1), dtype)

        is_near = self._arguments[0].is_local or len(runs) < 2
        results = ordered_map(read, runs, threads=0 if is_near else 16, ahead=32)
        for run, rows in zip(runs, results, strict=True):
            for i, number in enumerate(run):
                page = self._pages[number] = rows[i * PAGE_ROWS : (i + 1) * PAGE_ROWS].copy()
                if len(self._pages) * PAGE_ROWS * dtype.itemsize > _CACHED_BYTES:
                    self._pages.popitem(last=False)
                yield number, page

    def _open(self) -> Any:
        if self._parquet is None:
            self._parquet = pq.ParquetFile(self._catalog.open(), pre_buffer=False)
        return self._parquet

    def _part(self, group: int, name: str) -> Any:
        return self._open().read_row_group(group, [name], use_threads=False)[name]


def _as_numpy(array: pa.Array) -> np.ndarray:
    if array.null_count or not (pa.types.is_integer(array.type) or pa.types.is_float64(array.type)):
        return array.to_numpy(zero_copy_only=False)
    # to_numpy() imports pandas where it is installed, which would hold up the first batch.
    return np.frombuffer(array.buffers()[1], str(array.type), array.offset + len(array))[array.offset :]


def joined(parts: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Like `np.concatenate`, holding one part at a time."""
    whole, start = np.empty(0), 0
    for part in parts:
        if not start:
            whole = np.empty(count, part.dtype)
        whole[start : start + len(part)] = part
        start += len(part)
    return whole
