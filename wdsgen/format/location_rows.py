"""A locations file: the form of its rows, and reading some of them with a check."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.format.fragments import Layout
from wdsgen.format.sidefiles import SideFileReader
from wdsgen.storage import traffic

PAGE_ROWS = 1024
"""The rows that each of the manifest's checksums covers."""

_CHECKSUM = "location_checksum"


def location_dtype(layout: Layout) -> np.dtype:
    per_field = (len(layout.fields),)
    columns: list[tuple[Any, ...]] = [
        *[("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8")],
        *[("group", "<i8"), ("cls", "<i8"), ("text_length", "<u4")],
        *[("start", "<u4", per_field), ("bytes", "<u4", per_field)],
    ]
    if layout.has_full_index:
        columns.append(("member_checksum", "<u8", per_field))
    if layout.stacked:
        columns += [("row", "<u4"), ("row_start", "<u4"), ("row_size", "<u4"), ("row_checksum", "<u8")]
    if layout.key_size:
        columns.append(("key", f"S{layout.key_size}"))
    if layout.has_full_index:
        columns.append((_CHECKSUM, "<u8"))
    return np.dtype(columns)


def encode_rows(rows: np.ndarray, first: int) -> bytes:
    """Fills in their checksums. `first` is the number of the first in its file."""
    rows[_CHECKSUM] = _checksums(rows.tobytes(), rows.itemsize, range(first, first + len(rows)))
    return rows.tobytes()


def read_rows(file: SideFileReader, dtype: np.dtype, runs: Sequence[range]) -> bytes:
    """The rows of these runs, one after another, each checked by its own checksum."""
    size = dtype.itemsize

    def is_sound(data: bytes, runs: Sequence[range]) -> bool:
        numbers = [number for run in runs for number in run]
        is_whole = len(data) == size * len(numbers)
        return is_whole and np.frombuffer(data, dtype)[_CHECKSUM].tolist() == _checksums(data, size, numbers)

    if file.location.is_local:
        with suppress(OSError), open(file.location.url, "rb", buffering=0) as local:
            data = b"".join(os.pread(local.fileno(), len(run) * size, run.start * size) for run in runs)
            traffic.count(len(data))
            if is_sound(data, runs):
                return data
    # This way tries again, and explains a failure.
    return b"".join(
        file.read_part(run.start * size, run.stop * size, partial(is_sound, runs=[run])) for run in runs
    )


def _checksums(data: bytes, size: int, numbers: Sequence[int]) -> list[int]:
    """Seeded with the row's number, so that a row in the wrong place fails too."""
    rows = [data[at : at + size - 8] for at in range(0, len(data), size)]
    return list(map(xxh3_64_intdigest, rows, numbers))
