"""What `merge` and `compact` share: sets as the source of a conversion."""

from collections.abc import Sequence
from typing import Any

from wdsgen.codecs.limits import ANY_STORED, LARGEST_RECORD
from wdsgen.conversion.settings import Settings
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.text import ReadOptions
from wdsgen.read.table import Table
from wdsgen.sources.sets.source import WdsgenSet
from wdsgen.storage.location import Location


class _AsStored(Settings):
    """Takes each sample as its set has it. The settings that sets' hashes record stay at their defaults."""

    keeps_authors = True

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(ANY_STORED)

    def option_values(self) -> dict[str, Any]:
        return super().option_values() | {"keep_metadata": False}


def unlimited(**options: Any) -> Settings:
    """Settings that refuse and change no sample, since a set has accepted each one before."""
    return _AsStored(
        max_pixels=1 << 40,
        max_array_size=LARGEST_RECORD,
        keep_metadata=True,
        **options,
    )


def set_source(sets: Sequence[Sequence[Table]], settings: Settings) -> tuple[WdsgenSet, Listing]:
    """`sets` has the tables to read of each set."""
    root = sets[0][0].root
    listing = Listing(Location(root))
    return WdsgenSet(listing, WdsgenSet.Options(), settings.reading, sets), listing
