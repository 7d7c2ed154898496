"""What `merge` and `compact` share: sets as the source of a conversion."""

from collections.abc import Sequence
from typing import Any

from wdsgen.codecs.limits import LARGEST_RECORD
from wdsgen.conversion.settings import Settings
from wdsgen.inputs.listing import Listing
from wdsgen.read.table import Table
from wdsgen.sources.sets.source import WdsgenSet


def unlimited(**options: Any) -> Settings:
    """Settings that refuse and change no sample, since a set has accepted each one before."""
    return Settings(
        max_pixels=1 << 40,
        max_line_size=LARGEST_RECORD,
        max_array_size=LARGEST_RECORD,
        keep_metadata=True,
        **options,
    )


def set_source(sets: Sequence[Sequence[Table]], settings: Settings) -> tuple[WdsgenSet, Listing]:
    """`sets` has the tables to read of each set."""
    root = sets[0][0].root
    listing = Listing(root.url, root.options)
    return WdsgenSet(listing, WdsgenSet.Options(), settings.reading, sets), listing
