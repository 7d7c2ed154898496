"""Finding the samples in other tools' tars, for converting them and for indexing them."""

import math
import zlib
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from io import BufferedIOBase
from itertools import islice
from typing import NamedTuple

from wdsgen.codecs.fields import CAPTION, LOSS_MASK, Field, parse_field_name
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.optional import comes_in_numbers, targets
from wdsgen.codecs.video.controls import control_of, is_pages
from wdsgen.format.tar import NotAdjacentError, TarRecord, decompressed, read_records
from wdsgen.inputs.vocabulary import TAR_SUFFIXES
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError
from wdsgen.sources.webdataset.names import field_stems, misread_member, regrouped
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location

SUFFIXES = TAR_SUFFIXES

_OPTIONAL = {parse_field_name(name)[0] for name in (CAPTION, LOSS_MASK)}
_PEEKED_RECORDS = 256
_PEEKED_BYTES = 8 << 20
_KEPT_BYTES = 1024
_TRIAL_BYTES = 1 << 18


class InferredSchema(NamedTuple):
    """What the samples at the start of some of a split's tars are like."""

    keys: frozenset[str]
    """The batch keys that most have, without those that a sample may lack. "image" may be a video too."""
    names: dict[str, str]
    """For every batch key that was met, the commonest member name."""
    size: int
    """The average size of a sample in its tar, in bytes."""
    field_stems: frozenset[str] = frozenset()
    """The words that name a field, as "depth" does in a.depth.png, and are no part of a sample's name."""
    dotted_name: str | None = None
    """A file whose name has dots that were not taken to start a field, if there is one."""
    expansion: int = 1
    """About how many times larger such samples are than when they are compressed."""

    @property
    def optional(self) -> list[str]:
        return [self.names[key] for key in sorted(_OPTIONAL & self.names.keys())]

    def fits(self, record: TarRecord) -> bool:
        return _needed(record) == self.keys

    def check(self, record: TarRecord) -> None:
        """Refuse a sample whose fields are not the usual ones, such as a stray README."""
        if record.fault:
            raise WdsgenError(record.fault)
        if member := misread_member(record, self.field_stems):
            raise WdsgenError(
                f"WebDataset ends a sample's name at its first dot, and so misreads {record.key}.{member}; "
                "`wdsgen convert` reads such names"
            )
        if not self.fits(record):
            target = min(targets(self.names), default="")
            stored = {control_of(key) or key: key for key in self.names if not is_pages(key)}
            keys = (stored.get(key, target) for key in sorted(self.keys or self.names))
            usual = ", ".join(self.names[key] for key in keys)
            raise WdsgenError(f"it has {', '.join(record.members)} where other samples have {usual}")


def stored_format(name: str) -> str:
    """The format of an image member, such as "png" for image.png."""
    return name.removesuffix(".gz").split(".")[-1].replace("jpeg", "jpg")


def records_in(stream: BufferedIOBase, location: Location, limits: Limits) -> Iterator[TarRecord]:
    """The records of an uncompressed tar. An error about damage gives the cause alone."""
    try:
        yield from read_records(stream, str(location), limits)
    except NotAdjacentError as error:
        # The samples before it may lack members too, so it must not be skipped.
        raise StorageError(
            f"{error} `wdsgen convert --from folder` reads one tar of images as it is."
        ) from None
    except DamagedError as error:
        cause = str(error).removeprefix(str(location)).removesuffix(". Restore the file.")
        raise DamagedError(cause[2:] if cause.startswith(":") else f"it{cause}") from None


def records_of(location: Location, limits: Limits) -> Generator[TarRecord, None, None]:
    with open_stream(location) as stream:
        yield from records_in(decompressed(stream), location, limits)


def require_adjacent(location: Location, limits: Limits) -> None:
    """Read the whole tar, and raise if a member that a sample lacks turns up further on."""
    try:
        for _ in records_of(location, limits):
            pass
    except DamagedError:
        pass  # reported when the reading gets there


def peek(tars: Sequence[Location], limits: Limits, *, regroup: bool = False) -> InferredSchema:
    """Infer the schema from the first samples of the first, middle and last tar.

    With `regroup`, it is that of the samples that `regrouped` makes of the records.
    """
    records, size, start = _first_records(tars, limits)
    stems = field_stems(records)
    dotted = (f"{one.key}.{member}" for one in records if (member := misread_member(one, stems)))
    dotted_name = next(dotted, None)
    if regroup:
        records = [sample for record in records for sample in regrouped(record, stems)]
    kinds = Counter(map(_needed, records))
    names = Counter(name for record in records for name in record.members)
    keys = max(kinds, key=lambda kind: (kinds[kind], len(kind)), default=frozenset())
    commonest = {parse_field_name(name)[0]: name for name, _ in reversed(names.most_common())}
    # By a power of two, so that another build of zlib seldom gives another answer.
    expansion = 1 << round(math.log2(max(len(start) / len(zlib.compress(start)), 1)))
    size = size // max(len(records), 1) or 1 << 20
    return InferredSchema(keys, commonest, size, stems, dotted_name, expansion)


def _first_records(tars: Sequence[Location], limits: Limits) -> tuple[list[TarRecord], int, bytearray]:
    """Records with only the start of each member, the bytes that they take, and the first of those bytes.

    Other tars stand in for damaged ones.
    """
    found: list[TarRecord] = []
    size, start = 0, bytearray()
    telling = dict.fromkeys((0, len(tars) // 2, len(tars) - 1))
    for number in [*telling, *(number for number in range(len(tars)) if number not in telling)]:
        if found and number not in telling:
            break
        with suppress(DamagedError), closing(records_of(tars[number], limits)) as records:
            for record in islice(records, _PEEKED_RECORDS):
                found.append(TarRecord(record.key, record.offset, _first_bytes(record)))
                size += sum(map(len, record.raw))
                for piece in record.raw:
                    start += piece[: _TRIAL_BYTES - len(start)]
                if record.offset > _PEEKED_BYTES:
                    break
    return found, size, start


def _first_bytes(record: TarRecord) -> dict[str, bytes]:
    """Enough of each member to tell a blank caption from a full one, and a video's container."""
    return {name: bytes(data[:_KEPT_BYTES]) for name, data in record.members.items()}


def _needed(record: TarRecord) -> frozenset[str]:
    return _needed_among(tuple(record.members))


@lru_cache(256)
def _needed_among(members: tuple[str, ...]) -> frozenset[str]:
    fields = {field.key: field for field in map(Field, members)}
    keys = {key for key, field in fields.items() if not comes_in_numbers(field, fields)} - _OPTIONAL
    keys = {control_of(key) or key for key in keys}
    own = targets(keys)
    return frozenset(keys - own | {"image"} if len(own) == 1 else keys)
