"""Finding the samples in other tools' tars, for converting them and for indexing them."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from io import BufferedIOBase
from itertools import islice
from typing import NamedTuple

from wdsgen.codecs.fields import CAPTION, LOSS_MASK, parse_field_name
from wdsgen.codecs.limits import Limits
from wdsgen.format.tar import NotAdjacentError, TarRecord, decompressed, read_records
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location

SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")

_OPTIONAL = {parse_field_name(name)[0] for name in (CAPTION, LOSS_MASK)}
_PEEKED_RECORDS = 256
_PEEKED_BYTES = 8 << 20


class InferredSchema(NamedTuple):
    """What the samples at the start of some of a split's tars are like."""

    keys: frozenset[str]
    """The batch keys that most have, without those that a sample may lack."""
    names: dict[str, str]
    """For every batch key that was met, the commonest member name."""
    size: int
    """Of a sample in its tar."""

    @property
    def optional(self) -> list[str]:
        return [self.names[key] for key in sorted(_OPTIONAL & self.names.keys())]

    def fits(self, record: TarRecord) -> bool:
        return _needed(record) == self.keys

    def check(self, record: TarRecord) -> None:
        """Or a stray README at the start of the first tar would decide what all samples must have."""
        if not self.fits(record):
            usual = ", ".join(self.names[key] for key in sorted(self.keys or self.names))
            raise WdsgenError(f"it has {', '.join(record.members)} where other samples have {usual}")


def stored_format(name: str) -> str:
    """That of an image member, such as "png" for image.png."""
    return name.removesuffix(".gz").split(".")[-1].replace("jpeg", "jpg")


def records_in(stream: BufferedIOBase, location: Location, limits: Limits) -> Iterator[TarRecord]:
    """Damage is reported by its cause alone."""
    try:
        yield from read_records(stream, str(location), limits)
    except NotAdjacentError as error:
        # The samples before it may lack members too, so it must not be skipped.
        raise StorageError(str(error)) from None
    except DamagedError as error:
        cause = str(error).removeprefix(str(location)).removesuffix(". Restore the file.")
        raise DamagedError(cause[2:] if cause.startswith(":") else f"it{cause}") from None


def records_of(location: Location, limits: Limits) -> Generator[TarRecord, None, None]:
    with open_stream(location) as stream:
        yield from records_in(decompressed(stream), location, limits)


def require_adjacent(location: Location, limits: Limits) -> None:
    """A sample that lacks a member may have it further on, and the cure is then another."""
    try:
        for _ in records_of(location, limits):
            pass
    except DamagedError:
        pass  # reported when the reading gets there


def peek(tars: Sequence[Location], limits: Limits) -> InferredSchema:
    kinds: Counter[frozenset[str]] = Counter()
    names: Counter[str] = Counter()
    size = 0
    telling = dict.fromkeys((0, len(tars) // 2, len(tars) - 1))
    for number in [*telling, *(number for number in range(len(tars)) if number not in telling)]:
        if kinds and number not in telling:
            break
        try:
            with closing(records_of(tars[number], limits)) as records:
                for record in islice(records, _PEEKED_RECORDS):
                    kinds[_needed(record)] += 1
                    names.update(record.members.keys())
                    size += sum(map(len, record.raw))
                    if record.offset > _PEEKED_BYTES:
                        break
        except DamagedError:
            continue
    keys = max(kinds, key=lambda kind: (kinds[kind], len(kind)), default=frozenset())
    commonest = {parse_field_name(name)[0]: name for name, _ in reversed(names.most_common())}
    return InferredSchema(keys, commonest, size // max(kinds.total(), 1) or 1 << 20)


def _needed(record: TarRecord) -> frozenset[str]:
    return frozenset(parse_field_name(name)[0] for name in record.members) - _OPTIONAL
