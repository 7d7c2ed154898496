"""How much larger or smaller a source's samples get as their pictures are stored, going by a few of them."""

import heapq
import math
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import islice

from wdsgen.codecs.fields import IMAGE, parse_field_name
from wdsgen.codecs.image.codec import ENCODED
from wdsgen.conversion.cutting import draw
from wdsgen.conversion.settings import Settings
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.sources.base import AnyChunk, Source
from wdsgen.write.records import Record, make_record

_SAMPLES = 32
_COARSE_CHUNKS = 4
"""Opening such a chunk can mean reading much of it, so the samples come from few."""


def measure_growth(source: Source, chunks: Sequence[AnyChunk], settings: Settings) -> float:
    """The stored bytes for each byte that the chunks list. It is 1 unless the settings resize pictures."""
    if not settings.resizes_files or source.runs_models or settings.clips:
        return 1
    with warnings.catch_warnings(action="ignore"):  # the conversion repeats them
        tried = list(_records(source, chunks, settings))
    if not any(ENCODED in record.notes for record, _ in tried):
        return 1
    stored = sum(len(record.packed()[0]) for record, _ in tried)
    if any(record.given_size for record, _ in tried):
        # The size of a shrunk picture has little to do with the size of its file.
        listed = _mean_size(chunks) * len(tried)
    else:
        listed = sum(_mean_size([chunk]) for _, chunk in tried)
    return stored / listed


def _mean_size(chunks: Sequence[AnyChunk]) -> float:
    return max(sum(chunk.size for chunk in chunks), 1) / max(sum(chunk.samples for chunk in chunks), 1)


def _records(
    source: Source, chunks: Sequence[AnyChunk], settings: Settings
) -> Iterator[tuple[Record, AnyChunk]]:
    """Some records with pictures, each with its chunk."""
    options = replace(settings.store_options(source.image_format), checks_videos=False)
    count = _COARSE_CHUNKS if any(chunk.is_coarse for chunk in chunks) else _SAMPLES
    chosen = heapq.nsmallest(count, chunks, key=lambda chunk: draw(chunk, 0))
    source = deepcopy(source)  # reading may leave counts and open files in it
    for chunk in chosen:
        for lazy in islice(source.samples([chunk]), math.ceil(_SAMPLES / len(chosen))):
            try:
                sample = lazy.load()
                has_picture = any(parse_field_name(name)[1] is IMAGE for name in sample.fields)
                if has_picture and not sample.is_left_out:
                    yield make_record(sample, "key", lazy.origin, options), chunk
            except StorageError:
                raise
            except WdsgenError:
                continue  # the conversion reports it
