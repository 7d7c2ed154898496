"""Cutting the work of `add` into jobs, each within one fragment, and a job into batches of one shape."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from wdsgen.codecs.fields import ALIGNED, TENSOR
from wdsgen.codecs.tensor.codec import PADDED
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.editing.add.worker import AddJob
from wdsgen.editing.matching import Matches, by_fragment
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.samples import BYTES_IN_FLIGHT
from wdsgen.loader.schedule.shapes import TOO_SHORT, UNASKED, Shapes, wanted_shapes
from wdsgen.read.collate import DecodeOptions
from wdsgen.read.table import Table
from wdsgen.stages.batching.bucket_batch import bucket_batch

_JOBS = 32
_MOST_ROWS = 2048
"""A kill loses a job, so a fragment has `_JOBS` of them, or more if they would be longer than this."""
_TABLE_ROWS = 16384
_LEFT_OUT = {TOO_SHORT: "videos too short for --frames", UNASKED: "videos passed over for lack of --frames"}


def function_jobs(
    table: Table, decoding: DecodeOptions, keys: Collection[str], batch_size: int, counts: Counter[str]
) -> Iterator[AddJob]:
    """For the table's selected samples, less those that a Loader would leave out, which are counted.

    `keys` are the batch keys that `decoding` gives.
    """
    buckets, left_out = _buckets(table, decoding, keys)
    counts.update({_LEFT_OUT[reason]: int(np.isin(buckets, own).sum()) for reason, own in left_out.items()})
    is_kept = ~np.isin(buckets, [number for own in left_out.values() for number in own])
    rows, shapes = table.selected_rows()[is_kept], _shape_numbers(table, decoding, buckets)[is_kept]
    if VIDEO_KEYS.intersection(keys):  # whole files, and no clips
        batch_size = min(batch_size, max(BYTES_IN_FLIGHT // 4 * table.split.rows // table.split.size, 1))
    for number, own in by_fragment(table, rows).items():
        length = min(table.fragments[number].rows // _JOBS, _MOST_ROWS)
        for part in _parts(own, max(length // batch_size, 2) * batch_size):
            order = np.argsort(shapes[part], kind="stable")
            alike = np.split(rows[part][order], np.flatnonzero(np.diff(shapes[part][order])) + 1)
            batches = [
                one[first : first + batch_size] for one in alike for first in range(0, len(one), batch_size)
            ]
            yield AddJob(table.name, number, batches, _fingerprint(table, number, rows[part]))


def row_jobs(table: Table, most_rows: int) -> Iterator[AddJob]:
    """For the table's selected samples, in their order."""
    rows = table.selected_rows()
    for number, own in by_fragment(table, rows).items():
        for part in _parts(own, most_rows):
            yield AddJob(table.name, number, [rows[part]], _fingerprint(table, number, rows[part]))


def table_jobs(table: Table, matches: Matches, columns: Mapping[str, Any]) -> Iterator[AddJob]:
    """For the matched samples, with their values from a table's columns."""
    if not columns:
        return
    for number, own in by_fragment(table, matches.rows).items():
        for part in _parts(own, _TABLE_ROWS):
            rows, entries = matches.rows[part], matches.entries[part]
            given = {
                name: [column[i] for i in entries] if isinstance(column, list) else column.take(entries)
                for name, column in columns.items()
            }
            yield AddJob(table.name, number, [rows], _fingerprint(table, number, rows), given)


def _parts(whole: slice, length: int) -> Iterator[slice]:
    return (slice(first, min(first + length, whole.stop)) for first in range(whole.start, whole.stop, length))


def _fingerprint(table: Table, number: int, rows: np.ndarray) -> str:
    """It changes with the fragment's content, and not with what is appended after it."""
    groups = [(group.locations or group.catalog).checksums for group in table.fragments[number].groups]
    return digest(table.name, groups, xxh3_64_hexdigest(rows.astype("<i8").tobytes()))


def _buckets(
    table: Table, decoding: DecodeOptions, keys: Collection[str]
) -> tuple[np.ndarray, dict[str, list[int]]]:
    """Each selected sample's bucket in a Loader, and by their reason the buckets that it leaves out."""
    batching = bucket_batch(1)
    shapes = Shapes(table, batching, wanted_shapes([table], batching, decoding, keys))
    columns = np.stack([np.zeros(len(table), np.int32), *shapes.columns()], 1)
    distinct, buckets = np.unique(columns, axis=0, return_inverse=True)
    left_out: dict[str, list[int]] = {}
    for number, values in enumerate(distinct.tolist()):
        if isinstance(reason := shapes.key_of(values[1:]), str):
            left_out.setdefault(reason, []).append(number)
    return buckets.ravel(), left_out


def _shape_numbers(table: Table, decoding: DecodeOptions, buckets: np.ndarray) -> np.ndarray:
    """A number for each selected sample, which is equal for those that can share a batch."""
    keys: Collection[str] = decoding.keys or ()
    sizes = [buckets]
    if not decoding.size and any(
        table.schema.fields[key].codec is ALIGNED for key in keys if key in table.schema.fields
    ):
        sizes.append(np.arange(len(table)))  # the index has only their proportions
    elif ("image" in keys or "video" in keys) and not decoding.size:
        sizes += map(np.nan_to_num, table.index.image_sizes() or ())
    elif "loss_mask" in keys and not (decoding.size or "latents" in keys):
        sizes.append(np.arange(len(table)))
    for key in keys:
        field = table.schema.fields.get(key)
        if field and field.codec is TENSOR and not (key in PADDED and "text" in keys):
            for axis in (axis for axis, size in enumerate(field.shape or ()) if size is None):
                is_known = table.index.knows_dimension(key, axis)
                sizes.append(table.index.dimension(key, axis) if is_known else np.arange(len(table)))
    return (
        sizes[0] if len(sizes) == 1 else np.unique(np.stack(sizes, 1), axis=0, return_inverse=True)[1].ravel()
    )
