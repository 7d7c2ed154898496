"""What a sample is known by when its source changes: its name or its content, and never its row."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from wdsgen.codecs.caption_lists import CAPTIONS, listed_captions
from wdsgen.codecs.fields import ROWS, TENSOR, parse_field_name
from wdsgen.codecs.metadata import META, SCORE
from wdsgen.codecs.optional import targets
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.variants import is_variant
from wdsgen.codecs.video.spans import without_span
from wdsgen.conversion.hashes import CONTENT, SUBJECT, value_hash
from wdsgen.format.producers import BY, GIVEN
from wdsgen.format.removed import IDENTITY, veiled, veiled_key
from wdsgen.format.stacked import stacked_values
from wdsgen.read.table import Table
from wdsgen.sources.sets.union import WRITERS_ORIGIN
from wdsgen.storage.large import LargeBytes
from wdsgen.write.sample import Sample

_COUNTED = re.compile(r", (line|row|item|entry|image) \d+(,|$)")
_COPY = re.compile(r", copy \d+$")
_SPELLED = (str, int, np.integer)


def name_in(origin: str) -> str | None:
    """The file or key that an origin names. None if it only counts lines or rows."""
    return None if _COUNTED.search(origin) or WRITERS_ORIGIN.fullmatch(origin) else _COPY.sub("", origin)


def file_in(origin: str) -> str | None:
    """As `name_in`, but equal for all spans of one video, which must not be dealt to different splits."""
    whole = without_span(origin)
    return name_in(whole) or (whole if whole != origin else None)


def subject_key(keys: Collection[str]) -> str | None:
    """The batch key of what such samples are about: their picture, else their latents, else their text."""
    return next((key for key in (*sorted(targets(keys)), "latents", "caption", "text") if key in keys), None)


def plain_hash(value: Any) -> int:
    """For bytes, text and whole numbers, it is also the checksum of a member that holds the value."""
    if isinstance(value, _SPELLED):
        return xxh3_64_intdigest(str(value).encode("utf-8", "backslashreplace"))
    if isinstance(value, npy.Buffer):
        return xxh3_64_intdigest(value)
    return value.checksum if isinstance(value, LargeBytes) else value_hash("", value)


def add_identity(sample: Sample, keeps_authors: bool = False) -> None:
    """Give a source's sample the columns by which an update knows it and tells what the source changed.

    Args:
        keeps_authors: A hand value in a set that is the source stays one.
    """
    fields = sample.fields
    names, subject = _hashed_names(tuple([name for name in fields if fields[name] is not None]))
    columns = {column: plain_hash(fields[name]) for name, column in names.items()}
    if isinstance(meta := fields.get("json"), dict) and CAPTIONS in meta:
        columns[GIVEN + CAPTIONS] = plain_hash(listed_captions(meta))
    if ROWS in fields:
        rows = stacked_values(fields)[1]
        stored = sample.row_columns or [sample.columns] * len(rows)
        sample.columns = {}
        sample.row_columns = [
            _as_source(own, None, keeps_authors) | columns | {SUBJECT: plain_hash(rows[i, ...])}
            for i, own in enumerate(stored)
        ]
        return
    if sample.columns:
        columns = (
            _as_source(sample.columns, subject and parse_field_name(subject)[0], keeps_authors) | columns
        )
    sample.columns = columns
    if SUBJECT not in sample.columns:
        value = fields[subject] if subject else fields
        sample.columns[SUBJECT] = columns[names[subject]] if subject in names else plain_hash(value)


def _as_source(columns: Any, subject: str | None, keeps_authors: bool) -> dict[str, Any]:
    """Without another set's record of its source and edits, as all its values are this set's source's."""
    dropped = (GIVEN,) if keeps_authors else (BY, GIVEN)
    own = {name: value for name, value in columns.items() if not name.startswith(dropped)}
    if f"{BY}{subject}" in columns:
        own.pop(SUBJECT, None)
    return own


@lru_cache(64)
def _hashed_names(names: tuple[str, ...]) -> tuple[dict[str, str], str | None]:
    """The `GIVEN` column of each field that a person may replace, and the name of the subject's field."""
    parsed = {name: parse_field_name(name) for name in names}
    keys = {key: name for name, (key, _) in parsed.items()}
    columns = {
        name: GIVEN + key
        for name, (key, codec) in parsed.items()
        if codec is not TENSOR and key not in ("meta", "rows", "group") and not is_variant(key)
    }
    return columns, keys.get(subject_key(keys) or "")


def given_number(columns: Mapping[str, Any], name: str) -> int | None:
    """What a `GIVEN` column would hold for a source's score or other number, out of its sample's columns."""
    value = next((columns[one] for one in (SCORE + name, name, META + name) if one in columns), np.nan)
    return None if np.isnan(value) else int(np.float64(value).view(np.uint64))


def veiled_identity(known: Mapping[str, Any]) -> dict[str, Any]:
    """A row of `IDENTITY` with hashes in place of its texts. The origin has two: its own, and its name's."""
    origin = f"{veiled(known['origin'])} {veiled(name_in(known['origin']) or '')}"
    return {**known, "key": veiled_key(known["key"]), "origin": origin}


def identities(table: Table, rows: np.ndarray) -> pa.Table:
    """What these stored rows are known by."""
    subjects = table.marks.numbers(SUBJECT)[rows]
    # Format 2 has no such column. Where a subject was stored as it came, its checksum is the same number.
    if not subjects.all() and (key := subject_key(table.schema.fields)) and not table.schema.is_stacked:
        subjects[subjects == 0] = table.reader.checksums(rows[subjects == 0], key)
    texts = [table.catalog.arrow(name).take(rows) for name in ("key", "origin")]
    return pa.table(
        [*texts, table.marks.numbers(CONTENT)[rows], subjects, [table.name] * len(rows)], schema=IDENTITY
    )
