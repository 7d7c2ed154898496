"""A SRC that names some tars of a set, and not the set's folder."""

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.vocabulary import MEDIA_SUFFIXES, TAR_SUFFIXES
from wdsgen.read.owners import Owner, Owners, SplitTars
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError


def owners_of(listing: Listing) -> dict[str, Owner | None]:
    """By name, the owner of each listed tar. It is empty unless a set has one of them."""
    tars = listing.ending(*TAR_SUFFIXES)
    if listing.sets or len(tars) <= len(listing.ending(*MEDIA_SUFFIXES)):
        return {}
    owners = Owners()
    found = {entry.name: owners.of(listing.root / entry.name) for entry in tars}
    return found if any(found.values()) else {}


def chosen_tables(listing: Listing, owners: dict[str, Owner | None]) -> list[list[Table]]:
    """For each set, its splits with the samples of the listed tars."""
    numbers: dict[SplitTars, set[int]] = {}
    for name, owner in owners.items():
        if owner is None:
            known = next(filter(None, owners.values())).split.root
            raise WdsgenError(
                f"{listing.root / name} is not in the index of {known}, as other tars of SRC are. "
                "Add it with `wdsgen index`, or convert it separately."
            )
        numbers.setdefault(owner.split, set()).add(owner.number)
    sets: dict[str, list[Table]] = {}
    for split, chosen in numbers.items():
        if len(table := split.table if split.are_all(chosen) else split.samples_in(chosen)):
            sets.setdefault(split.root.url, []).append(table)
    if not sets:
        raise WdsgenError(f"Every sample of those tars in {listing.root} has been removed. Name other tars.")
    return list(sets.values())
