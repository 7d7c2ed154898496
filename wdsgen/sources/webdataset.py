"""Tars that another tool wrote."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from wdsgen.shards.fields import CAPTION, LOSS_MASK, Kind, meaning
from wdsgen.shards.tar import TarRecord
from wdsgen.sources.base import Lead, Piece, Reading, Sample, Source
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import IMAGE_SUFFIXES
from wdsgen.sources.splits import splits_of
from wdsgen.sources.tar_samples import SUFFIXES, Usual, peek, records_of, require_adjacent, stored_format
from wdsgen.sources.text import decode_text


class Webdataset(Source):
    kind = "webdataset"
    looks_for = "*.tar or *.tgz files"

    def __init__(self, listing: Listing, options: Any, reading: Reading) -> None:
        super().__init__(listing, options, reading)
        splits = splits_of(entry.name for entry in listing.ending(*SUFFIXES))
        self._usual = {
            split: peek([self.root / name for name in splits if splits[name] == split], reading.limits)
            for split in dict.fromkeys(splits.values())
        }
        names = {key: name for usual in reversed(self._usual.values()) for key, name in usual.names.items()}
        self.optional = [name for name in (CAPTION, LOSS_MASK) if meaning(name)[0] in names]
        self.image_format = stored_format(names.get("image", "jpg"))
        self.basis = [sorted(usual.keys) for usual in self._usual.values()]

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        # The archive that a folder of photographs was unpacked from often still lies in it.
        return len(listing.ending(*SUFFIXES)) > len(listing.ending(*IMAGE_SUFFIXES))

    def pieces(self, listing: Listing, grain: int) -> Iterator[Piece]:
        tars = listing.ending(*SUFFIXES)
        self.counts["other files ignored"] += len(listing.files) - len(tars)
        splits = splits_of(entry.name for entry in tars)
        for name, size, stamp in tars:
            yield Piece(name, size, size // self._usual[splits[name]].size + 1, 0, stamp, splits[name])

    def read(self, piece: Piece) -> Iterator[Lead]:
        location, usual, is_checked = self.root / piece.name, self._usual[piece.split], False
        for record in records_of(location, self.reading.limits):
            if not is_checked and not usual.fits(record):
                require_adjacent(location, self.reading.limits)
                is_checked = True
            yield Lead(f"{piece.name}, {record.key}", partial(_sample, record, usual, self.reading))


def _sample(record: TarRecord, usual: Usual, reading: Reading) -> Sample:
    usual.check(record)
    members = {
        name: decode_text(data, reading)
        if meaning(name)[1] is Kind.TEXT and not name.endswith(".gz")
        else data
        for name, data in record.members.items()
    }
    return {**members, "__key__": record.key, "__notes__": ["hidden files ignored"] * record.ignored}
