"""Tars that another tool wrote."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from wdsgen.codecs.fields import CAPTION, LOSS_MASK, TEXT, parse_field_name
from wdsgen.codecs.optional import targets
from wdsgen.format.tar import TarRecord, decompressed
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.roles import Role, role_by_name
from wdsgen.inputs.splits import splits_of
from wdsgen.inputs.text import ReadOptions, decode_text
from wdsgen.inputs.vocabulary import IMAGE_SUFFIXES, MEDIA_SUFFIXES, SPLITS
from wdsgen.jobs.samples import LazySample
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import InputChunk, Source, is_too_large
from wdsgen.sources.summary import examples, note_splits, note_unread
from wdsgen.sources.webdataset.names import regrouped
from wdsgen.sources.webdataset.samples import (
    SUFFIXES,
    InferredSchema,
    peek,
    records_in,
    require_adjacent,
    stored_format,
)
from wdsgen.storage.blob import open_stream
from wdsgen.write.sample import Sample


class Webdataset(Source[None]):
    kind = "webdataset"
    looks_for = "*.tar or *.tgz files"

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        splits = splits_of(entry.name for entry in listing.ending(*SUFFIXES))
        self._inferred = {
            split: peek(
                [self.root / name for name in splits if splits[name] == split], reading.limits, regroup=True
            )
            for split in dict.fromkeys(splits.values())
        }
        names = {
            key: name
            for inferred in reversed(self._inferred.values())
            for key, name in inferred.names.items()
        }
        self.optional = [name for name in (CAPTION, LOSS_MASK) if parse_field_name(name)[0] in names]
        self.image_format = stored_format(names.get("image", "jpg"))
        self.basis = [sorted(inferred.keys | inferred.field_stems) for inferred in self._inferred.values()]

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        # The archive that a folder of photographs was unpacked from often still lies in it.
        return len(listing.ending(*SUFFIXES)) > len(listing.ending(*MEDIA_SUFFIXES))

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[None]]:
        tars = listing.ending(*SUFFIXES)
        splits = splits_of(entry.name for entry in tars)
        self.note(f"The samples are the adjacent files of one name in {counted(len(tars), 'tar')}.")
        if len(listing.files) == 1 and not listing.is_folder:
            self.note("If the tar is a packed folder and no shard, pass --from folder.")
        note_splits(self, splits)
        note_unread(self, listing, splits.keys())
        if inferred := self._inferred.get("train") or next(iter(self._inferred.values()), None):
            self._note_fields(inferred)
        for name, stored, stamp in tars:
            inferred = self._inferred[splits[name]]
            size = stored if name.lower().endswith(".tar") else stored * inferred.expansion
            samples, is_coarse = size // inferred.size + 1, is_too_large(size, chunk_size)
            yield InputChunk(name, size, samples, 0, stamp, splits[name], is_coarse=is_coarse)

    def read(self, chunk: InputChunk[None]) -> Iterator[LazySample]:
        location, inferred, is_checked = self.root / chunk.name, self._inferred[chunk.split], False
        with open_stream(location) as stream:
            plain = decompressed(stream)
            for found in records_in(plain, location, self.reading.limits):
                for record in regrouped(found, inferred.field_stems):
                    if not is_checked and not inferred.fits(record):
                        require_adjacent(location, self.reading.limits)
                        is_checked = True
                    load = partial(_sample, record, inferred, self.reading, chunk.split)
                    offsets = _offsets(record, found) if plain is stream else None
                    yield LazySample(f"{chunk.name}, {record.key}", load, offsets=offsets)

    def _note_fields(self, inferred: InferredSchema) -> None:
        if inferred.dotted_name:
            self.note(f"Dots in names such as {inferred.dotted_name} are taken as part of the sample's name.")
        others = [name for name in inferred.names.values() if name.endswith(IMAGE_SUFFIXES)]
        if others and not targets(inferred.names):
            self.note(
                f"The samples have no image field: {examples(others)} are kept as plain bytes, since a dot "
                "starts a field's name. If each is a separate picture, give one tar and --from folder.",
                is_warning=True,
            )
        if targets(inferred.names) and not {"caption", "cls", "text"} & inferred.names.keys():
            example = "a.jpg" if "image" in inferred.names else "a.mp4"
            self.note(
                f"No caption was found in the tars, whose samples have {', '.join(inferred.names.values())}. "
                f"Put the caption of {example} in a.txt. For class folders or a table, unpack the tars.",
                is_warning=True,
            )


def _offsets(record: TarRecord, found: TarRecord) -> dict[str, int]:
    """Where the members of a sample that was made of `found` lie in the tar. They may have been renamed."""
    starts = {id(data): found.offset + found.starts[name] for name, data in found.members.items()}
    return {name: starts[id(data)] for name, data in record.members.items()}


def _sample(record: TarRecord, inferred: InferredSchema, reading: ReadOptions, split: str | None) -> Sample:
    if (role := role_by_name(f"{record.key}.{next(iter(record.members))}")) in (Role.MASK, Role.CONTROL):
        raise WdsgenError(f"it is one of a trainer's {role.value}; unpack the tars and convert the folder")
    inferred.check(record)
    members = {
        name: decode_text(data, reading)
        if parse_field_name(name)[1] is TEXT and not name.endswith(".gz")
        else data
        for name, data in record.members.items()
    }
    notes = ["hidden files ignored"] * record.ignored
    if split in (None, "train") and any(
        SPLITS.get(part.lower()) in ("val", "test") for part in record.key.split("/")[:-1]
    ):
        notes.append("samples from a tar's val or test folder stored as train")
    return Sample(members, record.key, notes=notes, hash_order="* __key__")
