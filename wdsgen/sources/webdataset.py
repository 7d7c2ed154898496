"""Tars that another tool wrote."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from wdsgen.codecs.fields import CAPTION, LOSS_MASK, Kind, parse_field_name
from wdsgen.format.tar import TarRecord
from wdsgen.sources.base import InputChunk, LazySample, ReadOptions, Sample, Source
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import IMAGE_SUFFIXES
from wdsgen.sources.splits import splits_of
from wdsgen.sources.tar_samples import (
    SUFFIXES,
    InferredSchema,
    peek,
    records_of,
    require_adjacent,
    stored_format,
)
from wdsgen.sources.text import decode_text


class Webdataset(Source):
    kind = "webdataset"
    looks_for = "*.tar or *.tgz files"

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        splits = splits_of(entry.name for entry in listing.ending(*SUFFIXES))
        self._inferred = {
            split: peek([self.root / name for name in splits if splits[name] == split], reading.limits)
            for split in dict.fromkeys(splits.values())
        }
        names = {
            key: name
            for inferred in reversed(self._inferred.values())
            for key, name in inferred.names.items()
        }
        self.optional = [name for name in (CAPTION, LOSS_MASK) if parse_field_name(name)[0] in names]
        self.image_format = stored_format(names.get("image", "jpg"))
        self.basis = [sorted(inferred.keys) for inferred in self._inferred.values()]

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        # The archive that a folder of photographs was unpacked from often still lies in it.
        return len(listing.ending(*SUFFIXES)) > len(listing.ending(*IMAGE_SUFFIXES))

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
        tars = listing.ending(*SUFFIXES)
        self.counts["other files ignored"] += len(listing.files) - len(tars)
        splits = splits_of(entry.name for entry in tars)
        for name, size, stamp in tars:
            yield InputChunk(
                name, size, size // self._inferred[splits[name]].size + 1, 0, stamp, splits[name]
            )

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        location, inferred, is_checked = self.root / chunk.name, self._inferred[chunk.split], False
        for record in records_of(location, self.reading.limits):
            if not is_checked and not inferred.fits(record):
                require_adjacent(location, self.reading.limits)
                is_checked = True
            yield LazySample(f"{chunk.name}, {record.key}", partial(_sample, record, inferred, self.reading))


def _sample(record: TarRecord, inferred: InferredSchema, reading: ReadOptions) -> Sample:
    inferred.check(record)
    members = {
        name: decode_text(data, reading)
        if parse_field_name(name)[1] is Kind.TEXT and not name.endswith(".gz")
        else data
        for name, data in record.members.items()
    }
    return {**members, "__key__": record.key, "__notes__": ["hidden files ignored"] * record.ignored}
